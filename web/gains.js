// Accelerate's panel, which says what was gained and what to do next, and the panel that shows only a node's words.

import { capital, el, fill, notices, seconds } from "./dom.js";
import { charts } from "./timeline.js";

const LEAST_GAIN = 1.05;
const LEAST_SECONDS = 0.05;

const sum = (entries, key) => entries.reduce((total, entry) => total + (entry[key] ?? 0), 0);

/** Returns a sentence about all of a node's finished runs, or nothing if there is only one. */
export function total(entries) {
  const timed = entries.filter((entry) => entry.sampling_seconds != null && !entry.steps_done);
  if (timed.length < 2) return "";
  const own = sum(timed, "sampling_seconds");
  const plain = sum(timed, "plain_seconds");
  const gain = plain > LEAST_GAIN * own ? ` in place of about ${seconds(plain)}` : "";
  return `In all, sampling took ${seconds(own)}${gain}.`;
}

/** Returns what a user should know who can't see the panel. */
export function inBrief(entries) {
  const last = entries.at(-1);
  const gain = total(entries) || `${capital(last.summary)}. ${last.reason ?? ""}`;
  return [gain, last.next_step, ...last.notices].filter(Boolean).join(" ");
}

function besides({ loading_seconds: loading, ranks_start_seconds: start }) {
  const parts = [
    loading >= LEAST_SECONDS && `loading took ${seconds(loading)}`,
    start >= LEAST_SECONDS && `starting the GPUs took ${seconds(start)}`,
  ].filter(Boolean);
  return parts.length > 0 && el("p.detail", {}, `Besides that, ${parts.join(", and ")}.`);
}

export function gains(body) {
  return (entry) => {
    if (!entry) return fill(body, el("p.empty", {}, "Run the workflow to see what is gained."));
    const timeline = entry.steps && charts(entry);
    if (entry.steps_done) return fill(body, el("p.headline", {}, `At step ${entry.steps_done}`), timeline);
    fill(
      body,
      el("p.headline", {}, `${capital(entry.summary)}.`),
      el("p", {}, [entry.reason, entry.next_step].filter(Boolean).join(" ")),
      entry.queue && el("p", {}, entry.queue.summary),
      notices(entry.notices),
      timeline,
      besides(entry),
    );
  };
}

export function words(body) {
  return (entry) =>
    entry
      ? fill(body, el("p.headline", {}, capital(entry.summary)), notices(entry.notices))
      : fill(body, el("p.empty", {}, "Run the workflow to see what this node did."));
}
