// Registers the commands, and gives each node its panel.

import { app } from "../../scripts/app.js";
import { commands } from "./accelerate.js";
import { comparison } from "./compare.js";
import { before, el, nextFrame } from "./dom.js";
import { gains, words } from "./gains.js";
import { cardsView, watchQueue } from "./queue.js";
import { ranks } from "./ranks.js";
import { listen, refresh, shows } from "./reports.js";
import { showing } from "./runs.js";
import { timeline } from "./timeline.js";

// The frontend's own line of text would not do for these, since newer frontends remove it when the prompt ends.
const WORDS = [120, words];
// For each node: its panel's least height, and a function that fills an element and returns what shows a report.
const PANELS = {
  BlockstrideAccelerate: [230, gains],
  BlockstrideAutoCache: [210, timeline],
  BlockstrideDBCache: [210, timeline],
  BlockstrideDBPrune: [210, timeline],
  BlockstrideParallelConfig: [190, ranks],
  BlockstrideCompare: [320, comparison],
  BlockstrideAttentionBackend: WORDS,
  BlockstrideBake: WORDS,
  BlockstrideCalibrateAttention: WORDS,
  BlockstrideCompile: WORDS,
  BlockstrideControlNet: WORDS,
  BlockstrideFastAttention: WORDS,
  BlockstrideRunPipeline: WORDS,
  BlockstrideTextEncoder: WORDS,
  BlockstrideTuneCache: WORDS,
  BlockstrideUpscale: WORDS,
  BlockstrideUpscaleModel: WORDS,
  BlockstrideVAE: WORDS,
  BlockstrideVAEDecode: WORDS,
};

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
    listen();
    watchQueue();
  },

  nodeCreated(node) {
    const [height, build] = PANELS[node.comfyClass] ?? [];
    if (!build) return;
    const [head, body] = [el("div.head"), el("div.body")];
    const cards = build === gains && cardsView(node);
    const panel = el("div.panel", { style: `min-height: ${height - 20}px` }, el("div.page", {}, cards, head, body));
    // It comes last and is saved nowhere, since workflows hold widget values by position.
    // The properties panel would draw it too, and leave it with that panel's width.
    const options = { serialize: false, hideOnZoom: false, hideInPanel: true, getMinHeight: () => height };
    node.addDOMWidget("blockstride", "blockstride", panel, options).serialize = false;
    node.setSize([Math.max(node.size[0], 340), node.computeSize()[1]]);
    shows.set(node, showing(panel, head, build(body, node), build !== ranks));
    for (const widget of node.widgets) before(widget, "callback", refresh);
    before(node, "onAdded", () => nextFrame().then(() => mount(node, panel)));
  },

  afterConfigureGraph: refresh,
});
