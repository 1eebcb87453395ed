// Prints how long a short request and an abort take during a long prefill. Arguments: a checkout, and a model.
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { pathToFileURL } from "node:url";

const [LONG, SHORT, ANSWER] = [12_000, 20, 32];
const [root = "", model = ""] = process.argv.slice(2);
const { loadPolicy }: typeof import("../../lib/index.js") = await import(
  pathToFileURL(join(root, "dist/lib/index.js")).href
);
await using policy = await loadPolicy(model, { device: "cpu" });

let first = 0;
function sample(length: number, maxTokens: number, signal?: AbortSignal) {
  // Each prompt starts differently, so none is cached.
  const start = first++;
  return policy.sample([Array.from({ length }, (_, at) => `w${start + at}`).join(" ")], { maxTokens, signal });
}

async function secondsOf(work: Promise<unknown>): Promise<number> {
  const began = performance.now();
  await work;
  return (performance.now() - began) / 1000;
}

await sample(SHORT, 1);
const prefill = await secondsOf(sample(LONG, 1));

// Late chunks are the slowest, since they attend to the most keys.
const stop = new AbortController();
const long = sample(LONG, 1, stop.signal).catch(() => {});
await sleep(500 * prefill);
const short = await secondsOf(sample(SHORT, ANSWER));
stop.abort();
await long;

const aborted = sample(LONG, 1, AbortSignal.timeout(Math.round(500 * prefill))).catch(() => {});
await aborted;
const abort = await secondsOf(sample(1, 1));
console.log(JSON.stringify({ prefill, short, abort }));
