// One process against two, with one thread each, on the same global batch: `npm run bench:processes [ZERO_STAGE]`.
import { mkdtempSync, rmSync } from "node:fs";
import { cpus, tmpdir } from "node:os";
import { join } from "node:path";
import { prepareModel, writeRows } from "./peer/inputs.js";
import { findPython } from "./peer/python.js";
import { type Run, runCohort } from "./peer/sides.js";
import { summarize } from "./peer/summary.js";
import { PROMPTS_PER_STEP, workloads } from "./peer/workloads.js";

const STEPS = 3;
const ROUNDS = 2;
const zeroStage = Number(process.argv[2] ?? 1);

const scratch = mkdtempSync(join(tmpdir(), "cohort-bench-"));
try {
  const workload = workloads["smol-128"];
  const rows = join(scratch, "rows.jsonl");
  writeRows(rows, workload, STEPS * PROMPTS_PER_STEP, undefined);
  const python = findPython();
  const job = {
    workload,
    model: prepareModel(workload, python),
    rows,
    steps: STEPS,
    threads: 1,
    dtype: "float32",
    python,
    scratch,
  };
  const alone: Run[] = [];
  const together: Run[] = [];
  for (let round = 0; round < ROUNDS; round++) {
    alone.push(runCohort(job));
    together.push(runCohort(job, { processes: 2, zeroStage }));
  }
  const [one, two] = [summarize(alone).secondsPerStep, summarize(together).secondsPerStep];
  console.log(`smol-128, float32, one thread a process, ZeRO stage ${zeroStage}, ${cpus()[0]?.model}`);
  for (const [name, { median, min, max }] of Object.entries({ "1 process": one, "2 processes": two })) {
    console.log(`${name}: ${median.toFixed(1)} s a step (${min.toFixed(1)} to ${max.toFixed(1)})`);
  }
  console.log(`Two processes are ${(one.median / two.median).toFixed(2)} times as fast.`);
} finally {
  rmSync(scratch, { recursive: true, force: true });
}
