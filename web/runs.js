// The head of a panel: which run it shows, and how that fits the workflow as it is now.

import { el, fill } from "./dom.js";
import { total } from "./gains.js";

const FITS = {
  seed: "From the last run, which had another seed.",
  changed: "From an earlier run. The workflow has changed since.",
};
const UNFINISHED = "The last run did not finish.";

/** Returns the entries of each sampler or decode, with a label that tells it from the others. */
function byNode(entries) {
  const groups = new Map();
  for (const entry of entries) groups.set(entry.for_node, [...(groups.get(entry.for_node) ?? []), entry]);
  const titles = [...groups.values()].map(([first]) => first.for_title ?? "Run");
  return [...groups].map(([node, runs], index) => {
    const title = titles[index];
    const isUnique = titles.indexOf(title) === titles.lastIndexOf(title);
    return { label: isUnique ? title : `${title} #${node}`, runs };
  });
}

function noteOn(hasRuns, { fit, unfinished }) {
  if (unfinished) return hasRuns ? `${UNFINISHED} This is the last one that did.` : UNFINISHED;
  return hasRuns && FITS[fit];
}

/**
 * Returns a function that shows a node's entries. If several samplers share the node, each has a button, and the last is
 * shown first. A stale report is dimmed, unless the panel has something current to show in its place. A report is drawn
 * only once, so that what the user has picked in it stays when the note above it changes.
 */
export function showing(panel, head, show, keepsStale) {
  let lastGiven;
  let lastDrawn;
  let groupCount;
  let chosen;
  show();

  function draw(entries, state) {
    const groups = byNode(entries);
    const runs = groups[chosen]?.runs ?? [];
    const button = ({ label }, index) => {
      const onclick = () => {
        chosen = index;
        draw(entries, state);
      };
      return el("button", { type: "button", "aria-pressed": index === chosen, title: label, onclick }, label);
    };
    const isHidden = !keepsStale && state.fit === "changed";
    const note = noteOn(entries.length > 0 && !isHidden, state);
    fill(
      head,
      total(entries) && el("p.headline", {}, total(entries)),
      groups.length > 1 && el("div.controls.runs", {}, groups.map(button)),
      runs.length > 1 && el("p.detail", {}, `This is the last of ${runs.length} runs for ${groups[chosen].label}.`),
      note && el("p.detail", {}, note),
    );
    const drawn = JSON.stringify([runs.at(-1), keepsStale || state.fit]);
    if (drawn !== lastDrawn) show(runs.at(-1), state.fit);
    lastDrawn = drawn;
  }

  return (entries, state) => {
    const given = JSON.stringify([entries, state]);
    if (given === lastGiven) return;
    lastGiven = given;
    const count = byNode(entries).length;
    if (count !== groupCount) chosen = count - 1;
    groupCount = count;
    panel.classList.toggle("blockstride-stale", keepsStale && entries.length > 0 && state.fit === "changed");
    draw(entries, state);
  };
}
