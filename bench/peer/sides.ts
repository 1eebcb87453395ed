import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { z } from "zod";
import { CohortError } from "../../lib/common/errors.js";
import { packageRoot } from "../../lib/common/files.js";
import { runScript, scriptPath } from "./process.js";
import { GROUP_SIZE, imageOf, rowsOf, type Workload } from "./workloads.js";

/** Everything that the two sides have in common. */
export interface Job {
  workload: Workload;
  model: string;
  rows: string;
  steps: number;
  threads: number;
  dtype: string;
  device: "cpu" | "cuda";
  python: string;
  hasVllm?: boolean;
  scratch: string;
}

export const trlSettings = z.object({ microBatch: z.number(), sampler: z.enum(["generate", "continuous", "vllm"]) });
export type TrlSettings = z.output<typeof trlSettings>;

type Flags = Record<string, string | number>;

export interface Run {
  /** Excludes the first step as warm-up, unless it is the only one. */
  steps: { seconds: number; sampledTokens: number; updateSeconds?: number }[];
  peakBytes: number;
}

export const loggedStep = z.object({
  step_time: z.number().positive(),
  /** TRL's step without its sampling. */
  update_time: z.number().positive().optional(),
  "completions/mean_length": z.number(),
  num_tokens: z.number(),
});

function readSteps(job: Job, side: string, file: string): Run["steps"] {
  const lines = readFileSync(file, "utf8").trim().split("\n");
  const logged = lines.map((line) => loggedStep.parse(JSON.parse(line)));
  if (logged.length !== job.steps) {
    throw new CohortError("RUN_FAILED", `${side} logged ${logged.length} steps, not ${job.steps}.`);
  }
  const steps = logged.map((step, index) => {
    const completion = step["completions/mean_length"];
    const prompt = step.num_tokens / ((index + 1) * rowsOf(job.workload)) - completion;
    const { workload } = job;
    if (workload.kind === "fixed" && (prompt !== workload.promptTokens || completion !== workload.completionTokens)) {
      const wanted = `${workload.promptTokens} + ${workload.completionTokens}`;
      throw new CohortError("RUN_FAILED", `${side} ran ${prompt} + ${completion} tokens a row, not ${wanted}.`);
    }
    const sampledTokens = Math.round(completion * rowsOf(job.workload));
    return { seconds: step.step_time, sampledTokens, updateSeconds: step.update_time };
  });
  return steps.slice(steps.length > 1 ? 1 : 0);
}

function measure(job: Job, side: string, command: string[], ownFlags: Flags): Run {
  const output = mkdtempSync(join(job.scratch, "run-"));
  const flags = {
    model: job.model,
    data: job.rows,
    "num-generations": GROUP_SIZE,
    "max-completion-length": job.workload.completionTokens,
    "max-steps": job.steps,
    threads: job.threads,
    dtype: job.dtype,
    device: job.device,
    "output-dir": output,
    ...(job.workload.kind === "fixed" &&
      job.workload.loraRank && { "lora-r": job.workload.loraRank, "lora-target-modules": "all-linear" }),
    ...ownFlags,
  };
  try {
    const args = Object.entries(flags).flatMap(([name, value]) => [`--${name}`, String(value)]);
    const peakBytes = Number(runScript(job.python, "peak_memory.py", [...command, ...args]));
    return { steps: readSteps(job, side, join(output, "metrics.jsonl")), peakBytes };
  } finally {
    rmSync(output, { recursive: true, force: true });
  }
}

export function runCohort(job: Job, flags: Flags = {}): Run {
  return measure(job, "Cohort", [process.execPath, join(packageRoot, "bin", "train.js")], {
    reward: fileURLToPath(new URL("./reward.js", import.meta.url)),
    "per-device-train-batch-size": rowsOf(job.workload),
    processes: 1,
    ...(imageOf(job.workload) && { "vision-tower": "trained" }),
    "logging-steps": 1,
    "save-strategy": "no",
    // Real questions differ in length, so both sides take them in the file's order.
    ...(job.workload.kind === "natural" && { "shuffle-dataset": "false" }),
    ...flags,
  });
}

export function runTrl(job: Job, { microBatch, sampler }: TrlSettings): Run {
  return measure(job, "TRL", [job.python, scriptPath("run_trl.py")], {
    "per-device-train-batch-size": microBatch,
    "gradient-accumulation-steps": rowsOf(job.workload) / microBatch,
    sampler,
  });
}
