// Brings each node's reports to its panel: live from the server, and otherwise from ComfyUI's history.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { capital } from "./dom.js";

const PAUSE_MS = 300;
const NOTE_MS = 10_000;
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
  const found = new Map(); // a subgraph that is used twice has one panel for both
  for (const [path, node] of panels()) {
    const [now, output] = [liveFor(path), answer.outputs[path]];
    if (now.length) found.set(node, [now, "same"]);
    else if (output || !found.has(node)) found.set(node, [output?.blockstride ?? [], answer.fit]);
    if (output?.images && !app.nodeOutputs[path]) {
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

export function listen() {
  api.addEventListener("blockstride", ({ detail }) => {
    if (!live.has(detail.node)) live.set(detail.node, []);
    live.get(detail.node)[detail.run] = detail;
    const [entries, node] = [liveFor(detail.node), new Map(panels()).get(detail.node)];
    if (!entries.length || !node) return;
    shows.get(node)(entries, "same");
    // Only the classic renderer shows the server's text on a subgraph's node.
    if (detail.outside && node.graph !== app.canvas.graph && LiteGraph.vueNodesMode) {
      const text = capital(detail.outside);
      app.extensionManager.toast.add({ severity: "info", summary: node.title, detail: text, life: NOTE_MS });
    }
  });
  const forget = () => {
    live.clear();
    refresh();
  };
  api.addEventListener("execution_start", () => live.clear());
  api.addEventListener("executing", ({ detail }) => detail == null && forget()); // by now the history has the run
  api.addEventListener("reconnected", forget);
  api.addEventListener("graphChanged", refresh);
}
