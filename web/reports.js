// Brings each node's reports to its panel: live from the server, and otherwise from ComfyUI's history.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { inBrief } from "./gains.js";

const PAUSE_MS = 300;
const NOTE_MS = 20_000;
const CURRENT = { fit: "same", unfinished: false };
/** For each node with a panel, a function that takes its reports, one for each run, and how they fit the workflow. */
export const shows = new WeakMap();
const live = new Map(); // the running prompt's messages, by node
const root = () => app.rootGraph ?? app.graph;

/** A node in a subgraph is named by its path, as in "57:12". */
function* panels(graph = root(), prefix = "") {
  for (const node of graph.nodes) {
    if (shows.has(node)) yield [`${prefix}${node.id}`, node];
    if (node.subgraph) yield* panels(node.subgraph, `${prefix}${node.id}:`);
  }
}

function liveFor(path) {
  const messages = live.get(path)?.filter(({ workflow }) => !workflow || workflow === root().id) ?? [];
  return messages.map(({ entry }) => entry);
}

const isSame = (first, second) => JSON.stringify(first) === JSON.stringify(second);

let asked = 0;
async function recall() {
  const turn = asked;
  if (panels().next().done) return;
  const body = JSON.stringify(root().serialize());
  const answer = await api
    .fetchApi("/blockstride/reports", { method: "POST", body })
    .then((response) => response.json())
    .catch(() => null); // the server is away, and ComfyUI says so itself
  if (turn !== asked || !answer?.outputs) return;
  const state = { fit: answer.fit, unfinished: answer.unfinished };
  const found = new Map(); // a subgraph that is used twice has one panel for both
  for (const [path, node] of panels()) {
    const [now, output] = [liveFor(path), answer.outputs[path]];
    if (now.length) found.set(node, [now, CURRENT]);
    else if (output || !found.has(node)) found.set(node, [output?.blockstride ?? [], state]);
    // Its picture must be of the same run as its words.
    if (!now.length && output?.images && !isSame(output.images, app.nodeOutputs[path]?.images)) {
      api.dispatchCustomEvent("executed", { node: path, output });
      node.setDirtyCanvas(true, true);
    }
  }
  for (const [node, reports] of found) shows.get(node)(...reports);
}

let timer;
export function refresh() {
  asked++; // an answer on its way may be about another workflow
  clearTimeout(timer);
  timer = setTimeout(recall, PAUSE_MS);
}

let announcements = [];
/** A panel can't be seen from outside its subgraph, so Accelerate's words come as a message, in place of the last one. */
function announceHiddenPanels() {
  const { toast } = app.extensionManager;
  const hidden = [...panels()].filter(
    ([path, node]) => node.comfyClass === "BlockstrideAccelerate" && node.graph !== app.canvas.graph && liveFor(path).length,
  );
  if (!hidden.length) return;
  for (const message of announcements) toast.remove(message);
  announcements = hidden.map(([path, node]) => ({
    severity: "info",
    summary: node.title,
    detail: inBrief(liveFor(path)),
    life: NOTE_MS,
  }));
  for (const message of announcements) toast.add(message);
}

export function listen() {
  api.addEventListener("blockstride", ({ detail }) => {
    if (!live.has(detail.node)) live.set(detail.node, []);
    live.get(detail.node)[detail.run] = detail;
    const [entries, node] = [liveFor(detail.node), new Map(panels()).get(detail.node)];
    if (!entries.length || !node) return;
    shows.get(node)(entries, CURRENT);
  });
  api.addEventListener("execution_success", announceHiddenPanels);
  const forget = () => {
    live.clear();
    refresh();
  };
  api.addEventListener("execution_start", () => live.clear());
  api.addEventListener("executing", ({ detail }) => detail == null && forget()); // by now the history has the run
  api.addEventListener("reconnected", forget);
  api.addEventListener("graphChanged", refresh);
}
