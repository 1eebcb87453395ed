// Counts launches, waits and graphs in the simulator's trace of a dry run.
import { mkdtempSync } from "node:fs";
import { join } from "node:path";
import { CohortError } from "../../lib/common/errors.js";
import { at } from "../../lib/common/values.js";
import { grpoOf } from "../dry-runs/cases.js";
import { filesIn, takeSteps } from "../dry-runs/run.js";

/** A line of the trace. */
type Call = { what: string; detail: string };

const isKernel = ({ what }: Call) => what === "kernel launches" || what === "kernels captured";
const named = (name: string) => (call: Call) => isKernel(call) && call.detail.includes(`::${name}<`);
const is = (what: string) => (call: Call) => call.what === what;
const count = (calls: Call[], matches: (call: Call) => boolean) => calls.filter(matches).length;
const placesOf = (calls: Call[], matches: (call: Call) => boolean) =>
  calls.flatMap((call, i) => (matches(call) ? i : []));

async function traceOf(scratch: string, completionTokens: number, options: object): Promise<Call[]> {
  const folder = mkdtempSync(join(scratch, "trace-"));
  const run = {
    ...grpoOf(256, 256, completionTokens, "", options),
    shape: "qwen3-1.7b",
    card: "H100",
    gpus: 1,
  } as const;
  const { text, isDone } = await takeSteps(run, 3, folder, join(folder, "output"), folder, { GPUSIM_TRACE: folder });
  if (!isDone) throw new CohortError("RUN_FAILED", text);
  return filesIn(folder, ".tsv")
    .flatMap((trace) => trace.split("\n"))
    .map((line) => line.split("\t"))
    .map(([what = "", , detail = ""]) => ({ what, detail }));
}

/** Of the first two steps of GRPO at Qwen3-1.7B's shape, with 32 × 8 rows and prompts of 256 tokens. */
export async function countLaunches(scratch: string, completionTokens: number, options: object = {}) {
  const all = await traceOf(scratch, completionTokens, options);
  // The self-check comes first, and has no draw of so many rows.
  const draws = placesOf(all, (call) => named("draw")(call) && call.detail.startsWith("256 blocks"));
  const [firstStep, secondStep] = [at(draws, 0), at(draws, completionTokens)];
  const lastToken = at(draws, 2 * completionTokens - 1);
  const optimizer = all.slice(0, at(draws, 2 * completionTokens)).findLastIndex(named("adamw"));

  const graph = all.slice(firstStep, secondStep).filter(is("kernels captured"));
  const layers = placesOf(graph, named("transformHeads"));
  const perLayer = at(layers, 1) - at(layers, 0);
  // From the third token on, when the group's rows have their own pages.
  const decoding = all.slice(at(draws, completionTokens + 2), lastToken);
  const perToken = (matches: (call: Call) => boolean) => count(decoding, matches) / (completionTokens - 3);
  return {
    perLayer,
    besideLayers: graph.length - layers.length * perLayer + perToken(isKernel),
    waitsPerToken: perToken(is("host waits")),
    update: count(all.slice(lastToken + 1, optimizer + 1), isKernel),
    laterGraphs: count(all.slice(secondStep), is("graph captures")),
  };
}
