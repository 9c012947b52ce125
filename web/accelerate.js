// The commands. The server changes the saved form of the workflow, with the code that the command line uses.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { el, nextFrame } from "./dom.js";

const saved = () => JSON.stringify((app.rootGraph ?? app.graph).serialize());
const active = () => app.extensionManager.workflow.activeWorkflow;

/** Loads a workflow in place of the open one, as one step of its history. */
async function replace(workflow) {
  const tracker = active().changeTracker;
  (tracker.captureCanvasState ?? tracker.checkState).call(tracker);
  tracker.beforeChange();
  try {
    await tracker.updateState([workflow], tracker.undoQueue);
    await nextFrame(); // when switches take their types
    tracker.activeState = JSON.parse(saved()); // what the frontend fills in is no second change
    tracker.redoQueue.length = 0;
  } finally {
    tracker.afterChange();
  }
}

function tell(how, title, { changed = [], left = [], advice, cached, error }) {
  const list = (heading, items) =>
    items.length ? [el("h3", {}, heading), el("ul", {}, items.map((item) => el("li", {}, item)))] : [];
  const button = (label, action, more) => {
    const onclick = () => {
      dialog.close();
      action?.();
    };
    return el("button", { type: "button", onclick, ...more }, label);
  };
  // Keys reach the canvas behind the dialog, so by now an undo might take back something else.
  const made = active().changeTracker.activeState;
  const undo = () => {
    const tracker = active().changeTracker;
    (tracker.captureCanvasState ?? tracker.checkState).call(tracker);
    if (tracker.activeState === made) tracker.undo();
    else if (how === "remove") tell(how, title, { error: "The workflow has changed since, so nothing was undone." });
    else run("remove", title);
  };
  const dialog = el(
    "dialog.dialog",
    { "aria-label": title, onclose: () => dialog.remove(), onkeydown: (event) => event.stopPropagation() },
    el("h2", {}, title),
    el("div.lists", {}, list("Changed", changed), list("Left alone", left)),
    error ? el("p.error", {}, error) : el("p", {}, advice || (changed.length ? "" : "Nothing was changed.")),
    el(
      "div.controls",
      {},
      cached && button("Leave the cache out", () => run("exact", title)),
      changed.length && button("Undo", undo),
      button("Close", null, { autofocus: "" }),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
}

async function run(how, title) {
  try {
    const [open, body] = [active(), saved()];
    const response = await api.fetchApi(`/blockstride/edit/${how}`, { method: "POST", body });
    if (!response.ok && response.status !== 400) throw new Error(`ComfyUI answered with status ${response.status}.`);
    const answer = await response.json();
    if (open !== active() || body !== saved()) throw new Error("The workflow changed meanwhile. Try again.");
    if (answer.changed?.length) await replace(answer.workflow);
    tell(how, title, answer);
  } catch (error) {
    tell(how, title, { error: error.message });
  }
}

const command = (id, how, label, icon) => ({ id: `Blockstride.${id}`, label, icon, function: () => run(how, label) });

export const commands = [
  command("Accelerate", "accelerate", "Accelerate this workflow", "pi pi-bolt"),
  command("Remove", "remove", "Remove the acceleration", "pi pi-eraser"),
];
