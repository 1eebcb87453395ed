// `npm run bench:dry-runs`: takes steps at real sizes on a simulated GPU that allocates but does not compute.
// It shows what fits, and nothing about speed or values.
import { mkdtempSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { z } from "zod";
import { CohortError } from "../../lib/common/errors.js";
import { CUDA_CONTEXT_BYTES } from "../../lib/policy/hardware.js";
import { flagParser, runBenchmark, wholeNumber, writeResult } from "../shared/command.js";
import { markdownTable } from "../shared/table.js";
import { CARDS, CASES, type Case } from "./cases.js";
import { filesIn, heldOf, requireSimulator, takeSteps } from "./run.js";

const report = z.object({ "peak MiB": z.number().default(0) });
const planned = z.object({
  plan: z.object({ zeroStage: z.number(), recompute: z.boolean(), passTokens: z.number() }),
  estimated_peak: z.number(),
});
const TOLERANCE = 0.1;

/** Of the run that is expected to need most. The estimate is in MiB, without the context, as the peak is. */
function plannedIn(output: string) {
  const runs = filesIn(output, "memory.json").map((text) => planned.parse(JSON.parse(text)));
  const [largest] = runs.sort((a, b) => b.estimated_peak - a.estimated_peak);
  if (!largest) return { plan: "", estimate: 0 };
  const { zeroStage, recompute, passTokens } = largest.plan;
  return {
    plan: `stage ${zeroStage}${recompute ? ", recomputes" : ""}, ${passTokens.toLocaleString("en")}`,
    estimate: Math.round((largest.estimated_peak - CUDA_CONTEXT_BYTES) / 2 ** 20),
  };
}

async function dryRun(name: string, run: Case, steps: number, parent: string) {
  const scratch = mkdtempSync(join(parent, "case-"));
  const [output, reports] = [join(scratch, "output"), mkdtempSync(join(scratch, "reports-"))];
  const { text, isDone } = await takeSteps(run, steps, scratch, output, reports);
  const peaks = readdirSync(reports)
    .filter((file) => file.endsWith(".json"))
    .map((file) => report.parse(JSON.parse(readFileSync(join(reports, file), "utf8")))["peak MiB"]);
  const { plan, estimate } = plannedIn(output);
  rmSync(scratch, { recursive: true, maxRetries: 5 });

  const peak = Math.max(0, ...peaks);
  const left = CARDS[run.card].mebibytes - heldOf(run) - peak;
  const error = estimate / peak - 1;
  const ranOut = /out of memory|no memory to gather/.test(text);
  const faults = [
    !isDone && "did not take its steps",
    ranOut !== (run.runsOut ?? false) && (ranOut ? "ran out of memory" : "did not run out of memory"),
    /from shards/.test(text) && "samples from shards",
    /self-check/.test(text) && "a kernel is off",
    !run.runsOut && left < (run.gpus > 1 ? 2048 : 512) && "leaves no margin",
    run.isRecipe === true && !(Math.abs(error) <= TOLERANCE) && "its estimate is off",
  ].filter((fault) => fault !== false);
  console.error(`${name}: ${faults.length > 0 ? `${faults.join("; ")}\n${text}` : "ok"}`);
  const about = { name, workload: run.workload, shape: run.shape, gpus: `${run.gpus} × ${run.card}` };
  return { ...about, plan, estimate, peak, error, left, faults, text };
}

await runBenchmark(async (args, scratch) => {
  const { only, steps, json } = flagParser(args, "npm run bench:dry-runs -- [flags]\n\nShows what fits, on gpusim.")
    .options({
      only: { type: "string", array: true, choices: Object.keys(CASES), describe: "Run only these" },
      steps: { default: 2, coerce: wholeNumber("steps", 1), describe: "Steps in each run" },
    })
    .parseSync();
  requireSimulator();
  const results = [];
  for (const [name, run] of Object.entries(CASES)) {
    if (only?.includes(name) ?? true) results.push(await dryRun(name, run, steps, scratch));
  }
  const rows = results.map(({ name, workload, shape, gpus, plan, estimate, peak, error, left }) => [
    ...[`\`${name}\``, workload, shape, gpus, plan],
    ...[estimate, peak].map((mebibytes) => mebibytes.toLocaleString("en")),
    error.toLocaleString("en", { style: "percent", signDisplay: "exceptZero" }),
    left.toLocaleString("en"),
  ]);
  console.log(
    markdownTable(["Case", "Workload", "Model", "Simulated GPUs", "Plan", "Estimate", "Peak", "Error", "Left"], rows),
  );
  if (json) writeResult({ results }, json);
  if (results.some(({ faults }) => faults.length > 0)) throw new CohortError("RUN_FAILED", "Some dry runs failed.");
});
