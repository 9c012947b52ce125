// The part of Accelerate's panel that shows which card has which prompt, while the queue runs.

import { api } from "../../scripts/api.js";
import { before, el, fill, percent } from "./dom.js";

const POLL_MS = 500;
const STATES = {
  starting: "starting",
  checking: "checking its results",
  idle: "idle",
  working: "another client's prompt",
};
const views = new Set();
let timer;
let isQueued = false;

function title({ device, name }) {
  const [kind, index] = device.split(":");
  return kind === "cpu" ? "CPU" : `GPU ${index}${name ? ` (${name})` : ""}`;
}

function describe(card) {
  if (card.state !== "working" || !card.prompt_id) return STATES[card.state];
  const place = card.position ? `prompt ${card.position} in the queue` : "the current prompt";
  return card.node ? `${place}: ${card.node}` : place;
}

function row(card) {
  const name = el("div.name", {}, el("b", {}, title(card)), el("span.doing", {}, describe(card)));
  const meter = el("div.meter.track", {}, el("div.skipped", { style: `width: ${percent(card.progress ?? 0)}` }));
  return el("div.card", { title: card.prompt_id ?? "" }, name, meter);
}

function draw(cards) {
  for (const view of views) fill(view, cards.map(row));
}

async function poll() {
  const isShown = [...views].some((view) => view.isConnected);
  const query = new URLSearchParams({ client_id: api.clientId ?? "" });
  const answer = isShown
    ? await api
        .fetchApi(`/blockstride/queue?${query}`)
        .then((response) => response.json())
        .catch(() => null) // the server is away, and ComfyUI says so itself
    : null;
  draw(isQueued && answer ? answer.cards : []);
  timer = isQueued ? setTimeout(poll, POLL_MS) : null;
}

export function watchQueue() {
  api.addEventListener("status", ({ detail }) => {
    const remaining = detail?.exec_info?.queue_remaining ?? 0;
    isQueued = remaining > 1 || (isQueued && remaining > 0);
    if (isQueued) timer ??= setTimeout(poll);
  });
}

/** Returns an element that shows the cards for as long as the node is on a canvas. */
export function cardsView(node) {
  const view = el("div.cards");
  before(node, "onAdded", () => views.add(view));
  before(node, "onRemoved", () => views.delete(view));
  return view;
}
