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

function restorePicture(path, node, output) {
  if (isSame(output.images, app.nodeOutputs[path]?.images)) return;
  api.dispatchCustomEvent("executed", { node: path, output });
  // Newer frontends heed that event only for the running prompt, and watch this object instead.
  if (!isSame(output.images, app.nodeOutputs[path]?.images)) app.nodeOutputs[path] = output;
  node.setDirtyCanvas(true, true);
}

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
    if (!now.length && output?.images) restorePicture(path, node, output);
  }
  for (const [node, reports] of found) shows.get(node)(...reports);
}

let timer;
export function refresh() {
  asked++; // an answer on its way may be about another workflow
  clearTimeout(timer);
  timer = setTimeout(recall, PAUSE_MS);
}

/** Shows a message for a while, and returns a function that takes it away earlier. */
function announce(title, text) {
  const { toast } = app.extensionManager;
  if (toast.dismiss) {
    const id = toast.info(title, { description: text, duration: NOTE_MS });
    return () => toast.dismiss(id);
  }
  const message = { severity: "info", summary: title, detail: text, life: NOTE_MS };
  toast.add(message);
  return () => toast.remove(message);
}

/** Returns what must not stay hidden: all that Accelerate says, and the other nodes' notices. */
function newsOf(node, entries) {
  if (entries.length && node.comfyClass === "BlockstrideAccelerate") return inBrief(entries);
  return [...new Set(entries.flatMap((entry) => entry.notices))].join(" ");
}

let dismissals = [];
/** A panel can't be seen from outside its subgraph, so its news comes as a message, in place of the last prompt's. */
function announceHiddenPanels() {
  const hidden = [...panels()].filter(([, node]) => node.graph !== app.canvas.graph);
  const news = hidden.map(([path, node]) => [node.title, newsOf(node, liveFor(path))]).filter(([, text]) => text);
  if (!news.length) return;
  for (const dismiss of dismissals) dismiss();
  dismissals = news.map(([title, text]) => announce(title, text));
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
