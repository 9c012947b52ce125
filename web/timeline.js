// The caches' panel: which blocks ran in which step, what was measured, and what that saved.

import { capital, el, fill, key, notices, percent } from "./dom.js";

const WHOLE = [[0, 0]];

/** Auto Cache skips whole calls, so it is drawn as a model of one block. */
function read(entry) {
  const done = entry.steps_done ?? entry.steps;
  if (!entry.skips_by_step) {
    const skipped = new Set(entry.skipped_steps);
    const skips = Array.from({ length: done }, (_, step) => (skipped.has(step) ? WHOLE : []));
    return { skips, depth: 1, values: entry.errors, saved: 1 - 1 / entry.speedup, measure: "forecast error" };
  }
  const saved = entry.blocks ? entry.skipped_blocks / entry.blocks : 0;
  const skips = entry.skips_by_step.slice(0, done);
  return { skips, depth: Math.max(entry.depth, 1), values: entry.changes, saved, measure: "change" };
}

function chart(name, label, steps, height, ...marks) {
  const size = { viewBox: `0 0 ${steps} ${height}`, preserveAspectRatio: "none" };
  return el(`svg.${name}`, { ...size, role: "img", "aria-label": label }, ...marks);
}

const bar = (step, top, height) => `M${step + 0.07} ${top}h0.86v${height}h-0.86z`;
const bars = (kind, shapes) => el(`path.${kind}`, { d: shapes.join("") });

function blocks(steps, { skips, depth }) {
  const all = Array.from({ length: steps }, (_, step) => bar(step, 0, depth));
  const skipped = skips.flatMap((runs, step) => runs.map(([first, last]) => bar(step, first, last - first + 1)));
  const marks = [bars("ahead", all), bars("computed", all.slice(0, skips.length)), bars("skipped", skipped)];
  return chart("blocks", "Steps from left to right, and blocks from top to bottom", steps, depth, ...marks);
}

function measures(steps, { skips, values, measure }, threshold) {
  const sorted = values.filter((value) => value !== null).sort((a, b) => a - b);
  const usual = sorted[Math.floor(0.9 * (sorted.length - 1))] ?? 0; // one wild step must not flatten the rest
  const top = 1.25 * Math.max(usual, threshold ?? 0) || 1;
  const shapes = (skipped) =>
    skips.flatMap((runs, step) => {
      const height = Math.min(Math.max(values[step] / top, 0.03), 1);
      return values[step] !== null && runs.length > 0 === skipped ? [bar(step, 1 - height, height)] : [];
    });
  const y = 1 - threshold / top;
  const line = threshold > 0 && el("line.threshold", { x1: 0, x2: steps, y1: y, y2: y });
  const marks = [bars("computed", shapes(false)), bars("skipped", shapes(true)), line];
  return chart("measures", `The ${measure} in each step`, steps, 1, ...marks);
}

function about(step, { skips, depth, values, measure }) {
  const count = skips[step].reduce((sum, [first, last]) => sum + last - first + 1, 0);
  const what = !count ? "computed" : depth > 1 ? `${count} of ${depth} blocks skipped` : "forecast";
  return `Step ${step + 1}: ${what}${values[step] === null ? "" : `, ${measure} ${values[step].toPrecision(2)}`}`;
}

/** The charts and their caption. */
export function charts(entry) {
  const run = read(entry);
  const label = `Below: ${run.measure}${entry.threshold > 0 ? `, dashed at ${entry.threshold}` : ""}`;
  const legend = [key("computed", "computed"), key("skipped", "skipped"), el("span", {}, label)];
  const caption = el("div.legend", {}, legend);
  const onpointermove = ({ clientX, currentTarget }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    const step = Math.floor(((clientX - left) / width) * entry.steps);
    fill(caption, run.skips[step] ? about(step, run) : legend);
  };
  const both = [blocks(entry.steps, run), measures(entry.steps, run, entry.threshold)];
  return [el("div.charts", { onpointermove, onpointerleave: () => fill(caption, legend) }, both), caption];
}

export function timeline(body) {
  return (entry) => {
    if (!entry) return fill(body, el("p.empty", {}, "Run the workflow to see which steps are skipped."));
    const words = [...notices([...entry.notices, entry.advice])];
    if (!entry.steps) return fill(body, el("p.headline", {}, capital(entry.summary)), words);
    const progress = entry.steps_done ? `, at step ${entry.steps_done} of ${entry.steps}` : "";
    const headline = el("p.headline", {}, `${percent(read(entry).saved)} of the work saved${progress}`);
    fill(body, headline, words, charts(entry), el("p.detail", {}, capital(entry.summary)));
  };
}
