// The commands. The server changes the saved form of the workflow, with the code that the command line uses.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { el, nextFrame } from "./dom.js";

const EXACT_HINT = "Sets the new Accelerate nodes to exact, which skips no steps.";
const SERVER_AWAY = "ComfyUI does not answer, so your workflow was not changed. Start ComfyUI again, and then repeat this command.";
const NOT_LOADED = "ComfyUI has not loaded Blockstride. Restart it, and look for Blockstride in its log.";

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

function tell(how, title, { changed = [], left = [], advice, cached, error }, added) {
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
    if (how === "accelerate" && tracker.activeState === made) tracker.undo();
    else if (how !== "remove") run("remove", title, added);
    else if (tracker.activeState === made) tracker.undo();
    else tell(how, title, { error: "The workflow has changed since, so nothing was undone." });
  };
  const dialog = el(
    "dialog.dialog",
    { "aria-label": title, onclose: () => dialog.remove(), onkeydown: (event) => event.stopPropagation() },
    el("h2", {}, title),
    el("div.lists", {}, list("Changed", changed), list("Left alone", left)),
    error ? el("p.error", {}, error) : advice && el("p", {}, advice),
    el(
      "div.controls",
      {},
      cached && button("Keep the exact picture", () => run("exact", title, added), { title: EXACT_HINT }),
      changed.length && button("Undo", undo),
      button("Close", null, { autofocus: "" }),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
}

async function ask(route, body) {
  const response = await api.fetchApi(route, { method: "POST", body }).catch(() => null);
  if (!response || response.status > 500) throw new Error(SERVER_AWAY);
  if ([404, 405].includes(response.status)) throw new Error(NOT_LOADED);
  if (response.status === 413) throw new Error("The workflow is larger than ComfyUI's --max-upload-size allows.");
  if (!response.ok && response.status !== 400) throw new Error("The command failed. ComfyUI's log has the cause.");
  return response.json();
}

/** With `only`, the command acts on the nodes of those ids, which an earlier one has added. */
async function run(how, title, only) {
  try {
    const open = active();
    const body = saved();
    const query = only ? `?${new URLSearchParams({ only })}` : "";
    const answer = await ask(`/blockstride/edit/${how}${query}`, body);
    if (open !== active() || body !== saved()) throw new Error("The workflow changed meanwhile. Try again.");
    if (answer.changed?.length) await replace(answer.workflow);
    tell(how, title, answer, only ?? answer.added);
  } catch (error) {
    tell(how, title, { error: error.message });
  }
}

const command = (id, how, label, icon) => ({ id: `Blockstride.${id}`, label, icon, function: () => run(how, label) });

export const commands = [
  command("Accelerate", "accelerate", "Accelerate this workflow", "pi pi-bolt"),
  command("Remove", "remove", "Remove the acceleration", "pi pi-eraser"),
];
