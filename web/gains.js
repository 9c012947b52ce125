// Accelerate's panel, which says what was chosen and what it gained, and the panel that shows only a node's words.

import { capital, el, fill, notices } from "./dom.js";
import { charts } from "./timeline.js";

const seconds = (count) => `${count.toFixed(count < 10 ? 1 : 0)} s`;

function times({ sampling_seconds: own, plain_seconds: plain, loading_seconds: loading, ranks_start_seconds: start }) {
  const gain = plain > 1.05 * own ? `, against about ${seconds(plain)} without Accelerate (an estimate)` : "";
  const apart = [loading >= 0.05 && `loading took ${seconds(loading)}`, start >= 0.05 && `starting the GPUs took ${seconds(start)}`];
  const besides = apart.filter(Boolean).join(", and ");
  return [`Sampled in ${seconds(own)}${gain}`, besides && `Besides that, ${besides}.`];
}

export function gains(body) {
  return (entry) => {
    if (!entry) return fill(body, el("p.empty", {}, "Run the workflow to see what is chosen, and what it gains."));
    const timed = entry.sampling_seconds != null && !entry.steps_done;
    const [headline, besides] = timed ? times(entry) : [entry.steps_done && `At step ${entry.steps_done}`];
    fill(
      body,
      headline && el("p.headline", {}, headline),
      !entry.steps_done && el("p", {}, `${capital(entry.summary)}.`),
      entry.queue && el("p", {}, entry.queue.summary),
      entry.next_step && el("p", {}, entry.next_step),
      notices(entry.notices),
      entry.steps && charts(entry),
      besides && el("p.detail", {}, besides),
    );
  };
}

export function words(body) {
  return (entry) =>
    entry
      ? fill(body, el("p.headline", {}, capital(entry.summary)), notices(entry.notices))
      : fill(body, el("p.empty", {}, "Run the workflow to see what this node did."));
}
