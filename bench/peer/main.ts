import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { CohortError } from "../../lib/shared/errors.js";
import { prepareModel, writeRows } from "./inputs.js";
import { type Options, parseOptions } from "./options.js";
import { findPython } from "./python.js";
import { describeMachine, formatTable, speedRatio } from "./report.js";
import { type Job, type Run, runCohort, runTrl } from "./sides.js";
import { summarize } from "./summary.js";
import { describeSettings, tuneTrl } from "./tuning.js";
import { PROMPTS_PER_STEP, workloads } from "./workloads.js";

function chooseTrlSettings(job: Job, { only, trlMicroBatch, trlContinuousBatching = false }: Options) {
  if (only === "cohort") return undefined;
  if (trlMicroBatch === undefined) return tuneTrl(job, console.error);
  return { settings: { microBatch: trlMicroBatch, continuousBatching: trlContinuousBatching }, trials: [] };
}

function record(runs: Run[], side: string, run: Run): void {
  runs.push(run);
  console.error(`${side}, round ${runs.length}: ${run.steps.map((step) => step.seconds.toPrecision(3)).join(", ")} s`);
}

/** The sides take turns, so that a change in the machine's load falls on both. */
function race(job: Job, options: Options) {
  const tuning = chooseTrlSettings(job, options);
  const ours: Run[] = [];
  const theirs: Run[] = [];
  for (let round = 0; round < options.rounds; round++) {
    if (options.only !== "trl") record(ours, "Cohort", runCohort(job));
    if (tuning) record(theirs, "TRL", runTrl(job, tuning.settings));
  }
  const cohort = ours.length > 0 ? summarize(ours) : undefined;
  const trl = tuning && { ...summarize(theirs), ...tuning };
  return { cohort, trl, ratio: cohort && trl && speedRatio(job.workload, cohort, trl) };
}

function benchmark(options: Options, scratch: string): void {
  const { workload: name, steps, rounds, threads, dtype } = options;
  const workload = workloads[name];
  const rows = join(scratch, "rows.jsonl");
  writeRows(rows, workload, steps * PROMPTS_PER_STEP, options.data);
  const python = findPython();
  const machine = describeMachine(python);
  const job = { workload, model: prepareModel(workload, python), rows, steps, threads, dtype, python, scratch };
  const { cohort, trl, ratio } = race(job, options);

  console.log(`${name}, ${dtype}, threads: ${threads}, ${machine.processor}`);
  console.log(Array.from(Object.entries(machine.versions), (entry) => entry.join(" ")).join(", "));
  console.log(`\n${formatTable({ Cohort: cohort, TRL: trl })}\n`);
  if (trl) console.log(`TRL ran with ${describeSettings(trl.settings)}.`);
  if (ratio) console.log(`Cohort is ${ratio.value.toFixed(2)} times as fast per ${ratio.per}.`);

  const result = { workload: { name, ...workload }, steps, rounds, threads, dtype, ...machine, cohort, trl, ratio };
  if (options.json) writeFileSync(options.json, `${JSON.stringify(result, null, 2)}\n`);
  else console.log(JSON.stringify(result));
}

let scratch: string | undefined;
try {
  const options = parseOptions(process.argv.slice(2));
  scratch = mkdtempSync(join(tmpdir(), "cohort-bench-"));
  benchmark(options, scratch);
} catch (error) {
  if (!(error instanceof CohortError)) throw error;
  console.error(error.message);
  process.exitCode = error.code.startsWith("BAD_") ? 2 : 1;
} finally {
  if (scratch) rmSync(scratch, { recursive: true, force: true });
}
