// How fast the log grows, from the heads that this page has seen.

import { h } from "./dom.js";

const WINDOW_MS = 60_000;
const STEPS = 20;
const samples = [];

export function noteHead(head, atMs) {
  if (head < samples.at(-1)?.head) samples.length = 0; // a failover or a restore
  samples.push({ head, atMs });
  while (samples[1]?.atMs < atMs - WINDOW_MS) samples.shift();
}

export function perMinute() {
  const [first, last] = [samples[0], samples.at(-1)];
  const elapsedMs = last ? last.atMs - first.atMs : 0;
  return elapsedMs < 3000 ? null : Math.round(((last.head - first.head) / elapsedMs) * 60_000);
}

export function sparkline() {
  if (perMinute() === null) return null;
  const endMs = samples.at(-1).atMs;
  const heads = Array.from({ length: STEPS + 1 }, (_, step) => {
    const atMs = endMs - WINDOW_MS * (1 - step / STEPS);
    return (samples.findLast((sample) => sample.atMs <= atMs) ?? samples[0]).head;
  });
  const counts = heads.slice(1).map((head, step) => head - heads[step]);
  const peak = Math.max(...counts, 1);
  const bars = counts.map((count, step) => `M${step * 5 + 2} 29v-${((count / peak) * 27).toFixed(1)}`);
  return h("svg.spark", { viewBox: `0 0 ${STEPS * 5} 31`, "aria-hidden": "true" },
    h("path", { d: bars.join("") }));
}
