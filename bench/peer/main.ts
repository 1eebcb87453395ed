// Whole steps of Cohort beside TRL's: `npm run bench:peer`.
import { join } from "node:path";
import { messageOf } from "../../lib/common/errors.js";
import { runBenchmark, writeResult } from "../shared/command.js";
import { prepareModel, writeRows } from "./inputs.js";
import { type Options, parseOptions } from "./options.js";
import { findPython } from "./python.js";
import { describeMachine, describeUpdateAlone, formatSides, speedRatio } from "./report.js";
import { type Job, type Run, runCohort, runTrl } from "./sides.js";
import { summarize } from "./summary.js";
import { describeSettings, type Tuning, tuneTrl } from "./tuning.js";
import { imageOf, promptsOf, workloads } from "./workloads.js";

function chooseTrlSettings(job: Job, machine: object, options: Options): Tuning | undefined {
  const { only, retune = false, trlMicroBatch: microBatch, trlContinuousBatching } = options;
  if (only === "cohort") return undefined;
  if (microBatch === undefined) return tuneTrl(job, machine, retune);
  const sampler = trlContinuousBatching ? "continuous" : job.hasVllm ? "vllm" : "generate";
  return { settings: { microBatch, sampler }, trials: [] };
}

function record(runs: Run[], side: string, run: Run): void {
  runs.push(run);
  console.error(`${side}, round ${runs.length}: ${run.steps.map((step) => step.seconds.toPrecision(3)).join(", ")} s`);
}

/** The sides alternate, so that a change in the machine's load affects all of them. */
function race(job: Job, tuning: Tuning | undefined, { rounds, only, memoryShare }: Options) {
  const [ours, theirs, limited]: [Run[], Run[], Run[]] = [[], [], []];
  let limitBytes: number | undefined;
  for (let round = 0; round < rounds; round++) {
    if (only !== "trl") record(ours, "Cohort", runCohort(job));
    if (tuning) record(theirs, "TRL", runTrl(job, tuning.settings));
    if (memoryShare === undefined || !tuning) continue;
    limitBytes ??= memoryShare * summarize(theirs).peakBytes;
    record(limited, "Cohort, limited", runCohort(job, { "memory-limit": limitBytes / 2 ** 30 }));
  }
  const cohort = ours.length > 0 ? summarize(ours) : undefined;
  const trl = tuning && { ...summarize(theirs), ...tuning };
  const cohortLimited = limitBytes === undefined ? undefined : { ...summarize(limited), limitBytes };
  return { cohort, trl, cohortLimited, ratio: cohort && trl && speedRatio(job.workload, cohort, trl) };
}

await runBenchmark(async (args, scratch) => {
  const options = parseOptions(args);
  const { workload: name, steps, rounds, threads, dtype, device } = options;
  const workload = workloads[name];
  const rows = join(scratch, "rows.jsonl");
  await writeRows(rows, workload, Math.max(steps, 3) * promptsOf(workload), options.data);
  const python = findPython(device, imageOf(workload) && "vision");
  const machine = describeMachine(python, device);
  const [model, hasVllm] = [prepareModel(workload, python), "vllm" in machine.versions];
  const job = { workload, model, rows, steps, threads, dtype, device, python, hasVllm, scratch };
  let tuning: Tuning | undefined;
  try {
    tuning = chooseTrlSettings(job, machine, options);
  } catch (error) {
    if (options.only) throw error;
    // GPU time is expensive, so Cohort's side is still measured.
    console.error(messageOf(error));
    process.exitCode = 1;
  }
  if (options.only === "tuning") return console.log(JSON.stringify(tuning));
  const outcome = race(job, tuning, options);

  const { cohort, trl, cohortLimited, ratio } = outcome;
  console.log(`${name}, ${dtype}, threads: ${threads}, ${machine.processor}`);
  console.log(Array.from(Object.entries(machine.versions), (entry) => entry.join(" ")).join(", "));
  console.log(`\n${formatSides({ Cohort: cohort, "Cohort, limited": cohortLimited, TRL: trl })}\n`);
  if (trl) console.log(`TRL ran with ${describeSettings(trl.settings)}.`);
  if (ratio) console.log(`Cohort is ${ratio.value.toFixed(2)} times as fast per ${ratio.per}.`);
  if (trl) console.log(describeUpdateAlone(trl, ratio?.value));
  if (cohort && cohortLimited) {
    const limit = (cohortLimited.limitBytes / 2 ** 30).toFixed(2);
    const kept = speedRatio(workload, cohortLimited, cohort).value;
    console.log(`With --memory-limit ${limit} it keeps ${(100 * kept).toFixed(0)}% of that speed.`);
  }
  const settings = { workload: { name, ...workload }, steps, rounds, threads, dtype, device };
  writeResult({ ...settings, ...machine, ...outcome }, options.json);
});
