// Parallel Config's panel: the devices, the layout, and what each rank is doing.

import { api } from "../../scripts/api.js";
import { before, capital, el, fill, gigabytes, key, notices, percent } from "./dom.js";

// Outermost first, as ranks are numbered.
const AXES = { cfg: "CFG", data: "data", pipeline: "pipeline", ring: "Ring", ulysses: "Ulysses", tensor: "tensor" };
const INPUTS = ["devices", "speeds", "bands", ...Object.keys(AXES)];
const PAUSE_MS = 1500;

/** Null if a link gives one of them, since only a run tells its value. */
function queryOf(node) {
  if (node.inputs.some(({ name, link }) => INPUTS.includes(name) && link != null)) return null;
  const widgets = node.widgets.filter(({ name }) => INPUTS.includes(name));
  return String(new URLSearchParams(widgets.map(({ name, value }) => [name, String(value ?? "").slice(0, 1001)])));
}

function card(layout, place, state) {
  const [computing, waiting] = [layout.compute_seconds?.[place], layout.wait_seconds?.[place]];
  const name = el("div.name", {}, el("b", {}, layout.devices[place]), el(`span.state.${state.split(" ")[0]}`, {}, state));
  if (!(computing + waiting > 0)) return el("div.rank", {}, name);
  const share = percent(computing / (computing + waiting));
  const title = `Computed for ${computing.toFixed(2)} s and waited for ${waiting.toFixed(2)} s. It holds ${gigabytes(
    layout.weight_bytes[place],
  )} of weights.`;
  const meter = el("div.meter.waiting", {}, el("div.skipped", { style: `width: ${share}` }));
  const figures = el("div.detail", {}, `${share} · ${gigabytes(layout.memory_bytes[place])}`);
  return el("div.rank", { title }, name, meter, figures);
}

/** A frame for each axis, around the ranks that it joins. */
function diagram(layout, running) {
  const spare = [...running];
  let parts = layout.devices.map((device, place) => {
    const at = spare.findIndex((rank) => rank.device === device);
    return card(layout, place, at < 0 ? "not started" : spare.splice(at, 1)[0].state);
  });
  const used = Object.keys(AXES).filter((axis) => layout[axis] > 1);
  for (const axis of used.reverse()) {
    const [size, inner] = [layout[axis], parts];
    const title = `${axis === "pipeline" && layout.bands > 1 ? "PipeFusion" : AXES[axis]} ${size}`;
    parts = Array.from({ length: inner.length / size }, (_, at) =>
      el("fieldset.axis", {}, el("legend", {}, title), el("div.row", {}, inner.slice(at * size, (at + 1) * size))),
    );
  }
  return el("div.row", {}, parts);
}

function found(devices) {
  const named = ({ device, name, memory }) => (name ? `${device} (${name}, ${gigabytes(memory)})` : device);
  return el("p.detail", {}, devices.length ? `Found ${devices.map(named).join(", ")}` : "Found no GPU");
}

export function ranks(body, node) {
  let machine, report, asked = 0;

  /** A report describes the inputs that it was made with. For others, the server says what it would do. */
  function draw() {
    const query = queryOf(node);
    if (!machine) return;
    const unknown = { summary: "linked inputs decide the layout", notices: [], devices: [] };
    const layout = report?.query === query && !machine.error ? report : query === null ? unknown : machine;
    if (layout.error) return fill(body, el("p.error", { role: "alert" }, layout.error), found(machine.found));
    fill(
      body,
      el("p.headline", {}, capital(layout.summary)),
      notices(layout.notices),
      diagram(layout, machine.ranks),
      layout.compute_seconds && el("div.legend", {}, key("skipped", "computing"), key("waiting", "waiting")),
      layout.reason && el("p", {}, layout.reason),
      found(machine.found),
    );
  }

  let timer, last;
  async function refresh() {
    const turn = ++asked;
    clearTimeout(timer);
    const answer = await api
      .fetchApi(`/blockstride/layout?${queryOf(node) ?? ""}`)
      .then((response) => response.json())
      .catch(() => null); // the server is away, and ComfyUI says so itself
    if (turn !== asked) return;
    machine = answer ?? machine;
    draw();
    if (answer && (queued || answer.ranks.some(({ state }) => /starting|working/.test(state)))) later(PAUSE_MS);
  }

  let queued = false;
  function later(milliseconds = 50) {
    clearTimeout(timer);
    timer = setTimeout(() => body.isConnected && refresh(), milliseconds);
  }
  function onStatus({ detail }) {
    queued = detail?.exec_info?.queue_remaining > 0;
    later();
  }
  function onChange() {
    if (last !== (last = queryOf(node))) later();
  }

  const listeners = Object.entries({ status: onStatus, graphChanged: onChange });
  const shown = new ResizeObserver(() => later()); // as when its subgraph is opened
  for (const widget of node.widgets) before(widget, "callback", () => later());
  before(node, "onAdded", () => {
    for (const pair of listeners) api.addEventListener(...pair);
    shown.observe(body);
  });
  before(node, "onRemoved", () => {
    for (const pair of listeners) api.removeEventListener(...pair);
    shown.disconnect();
  });

  return (entry, fit) => {
    report = entry && fit !== "changed" ? { devices: [], ...entry, query: queryOf(node) } : null;
    if (entry?.steps_done) draw();
    else later();
  };
}
