// Compare's panel: a wipe between two results, and their difference, frame by frame.

import { api } from "../../scripts/api.js";
import { capital, el, fill } from "./dom.js";

const FRAME_MS = 125;
const address = (filename) => api.apiURL(`/view?${new URLSearchParams({ filename, type: "temp" })}`);

function viewer(entry) {
  const { shown } = entry;
  const names = ["accelerated", "plain", "difference"];
  const pictures = names.map((name) => el(`img.${name}`, { alt: name, draggable: false }));
  const oninput = () => stage.style.setProperty("--wipe", `${wipe.value}%`);
  const wipe = el("input.wipe", { type: "range", step: 0.5, value: 50, "aria-label": "Wipe", oninput });
  const tags = [el("span.tag.left", {}, "plain"), el("span.tag.right", {}, "accelerated")];
  const stage = el("div.stage", {}, pictures, el("div.edge"), tags, wipe);

  const detail = el("p.detail");
  const frames = el("input", { type: "range", max: shown.length - 1, value: 0, "aria-label": "Frame", oninput: turn });
  function turn() {
    const { frame, ...files } = shown[frames.value];
    names.forEach((name, at) => (pictures[at].src = address(files[name])));
    const scores = `${entry.psnr_by_frame[frame].toFixed(1)} dB, SSIM ${entry.ssim_by_frame[frame].toFixed(4)}`;
    const worst = `The worst is ${entry.worst_frame + 1}.`;
    fill(detail, `Frame ${frame + 1} of ${entry.psnr_by_frame.length}: ${scores}. ${worst}`);
  }

  function toggle(label, action) {
    const onclick = () => {
      button.ariaPressed = String(button.ariaPressed !== "true");
      action(button.ariaPressed === "true", button);
    };
    const button = el("button", { type: "button", "aria-pressed": false, onclick }, label);
    return button;
  }
  let timer;
  function play(on, button) {
    clearInterval(timer);
    const next = () => {
      if (!button.isConnected) return button.click();
      frames.value = (Number(frames.value) + 1) % shown.length;
      turn();
    };
    if (on) timer = setInterval(next, FRAME_MS);
  }

  turn();
  const difference = toggle(`Difference ×${entry.gain}`, (on) => stage.classList.toggle("blockstride-mapped", on));
  const several = shown.length > 1;
  return [stage, el("div.controls", {}, difference, several && [toggle("Play", play), frames]), several && detail];
}

export function comparison(body) {
  return (entry) =>
    entry
      ? fill(body, el("p.headline", {}, capital(entry.summary)), viewer(entry))
      : fill(body, el("p.empty", {}, "Run the workflow to compare the two results."));
}
