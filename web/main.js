// Registers the commands, and gives each node its panel and its reports.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { commands } from "./accelerate.js";
import { comparison } from "./compare.js";
import { before, el, nextFrame } from "./dom.js";
import { ranks } from "./ranks.js";
import { timeline } from "./timeline.js";

// For each node: its panel's least height, and a function that fills an element and returns what shows a report.
const PANELS = {
  BlockstrideAutoCache: [210, timeline],
  BlockstrideDBCache: [210, timeline],
  BlockstrideDBPrune: [210, timeline],
  BlockstrideParallelConfig: [190, ranks],
  BlockstrideCompare: [320, comparison],
};
const MOST_KEPT = 200;
const shows = new WeakMap();
const latest = new Map(); // an undo or a change of tabs makes all nodes anew
const root = () => app.rootGraph ?? app.graph;

/** A node in a subgraph is named by its path, as in "57:12". */
function deliver({ node: path, workflow, entry }) {
  if (workflow && workflow !== root().id) return;
  const node = path.split(":").reduce((outer, id) => outer?.subgraph?.getNodeById(id), { subgraph: root() });
  shows.get(node)?.(entry);
}

/** After an undo, the Vue renderer goes on showing the panel of the earlier node with this id. */
function mount(node, panel) {
  const shown = document.querySelector(`.lg-node[data-node-id="${CSS.escape(node.id)}"] .blockstride-panel`);
  if (shown && shown !== panel && app.canvas.graph.getNodeById(node.id) === node) shown.replaceWith(panel);
}

app.registerExtension({
  name: "Blockstride",
  commands,
  menuCommands: [{ path: ["Edit"], commands: commands.map(({ id }) => id) }],
  getCanvasMenuItems: () => [null, ...commands.map((one) => ({ content: one.label, callback: one.function }))],

  setup() {
    document.head.append(el("link", { rel: "stylesheet", href: new URL("style.css", import.meta.url) }));
    api.addEventListener("blockstride", ({ detail }) => {
      const name = `${detail.workflow} ${detail.node}`;
      latest.delete(name);
      if (detail.workflow) latest.set(name, detail);
      if (latest.size > MOST_KEPT) latest.delete(latest.keys().next().value);
      deliver(detail);
    });
  },

  nodeCreated(node) {
    const [height, build] = PANELS[node.comfyClass] ?? [];
    if (!build) return;
    const body = el("div.body");
    const panel = el("div.panel", { style: `min-height: ${height - 20}px` }, body);
    // It comes last and is saved nowhere, since workflows hold widget values by position.
    const options = { serialize: false, hideOnZoom: false, getMinHeight: () => height };
    node.addDOMWidget("blockstride", "blockstride", panel, options).serialize = false;
    node.setSize([Math.max(node.size[0], 340), node.computeSize()[1]]);
    shows.set(node, build(body, node));
    before(node, "onAdded", () => nextFrame().then(() => mount(node, panel)));
  },

  afterConfigureGraph: () => latest.forEach(deliver),
});
