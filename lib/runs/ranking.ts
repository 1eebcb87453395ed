// Compares a run's evaluations, to find its best checkpoint and to stop it early. It works from metrics.jsonl, which a
// resume cuts back to its checkpoint, so there is no other state to save or to upload.

import { existsSync } from "node:fs";
import { algorithmOf } from "../algorithms/index.js";
import { logLines } from "../common/json-lines.js";
import type { Metrics } from "../common/statistics.js";
import { ranksEvaluations } from "../config/derived.js";
import type { RunConfig } from "../config/schema.js";
import { type BestCheckpoint, type OutputFolder, RUN_CONFIG } from "./output-folder.js";

export interface Evaluation {
  step: number;
  /** Without the prefix `eval_`. */
  metrics: Metrics;
}

export interface Criterion {
  metric: string;
  /** 1 if greater is better, and otherwise -1. */
  sign: number;
}

const DEFAULT_METRICS = { rewards: "reward", rollouts: "teacher_kl", examples: "loss" };

export function criterionOf(config: Partial<RunConfig>): Criterion | undefined {
  if (!ranksEvaluations(config)) return undefined;
  const named = config.metric_for_best_model ?? DEFAULT_METRICS[algorithmOf(config).learnsFrom];
  const metric = named.replace(/^eval_/, "");
  return { metric, sign: (config.greater_is_better ?? !/loss$|^teacher_kl$/.test(metric)) ? 1 : -1 };
}

export async function readEvaluations(output: OutputFolder): Promise<Evaluation[]> {
  const evaluations: Evaluation[] = [];
  if (!existsSync(output.log("metrics"))) return evaluations;
  for await (const { record } of logLines(output.log("metrics"))) {
    const entries = Object.entries(record ?? {}).flatMap(([name, value]) =>
      name.startsWith("eval_") ? [[name.slice("eval_".length), Number(value ?? Number.NaN)]] : [],
    );
    if (record && entries.length > 0) evaluations.push({ step: record.step, metrics: Object.fromEntries(entries) });
  }
  return evaluations;
}

/** The model before the first step is no candidate, and nor is an evaluation that lacks the metric. */
function candidates(evaluations: readonly Evaluation[], { metric }: Criterion): BestCheckpoint[] {
  return evaluations
    .map(({ step, metrics }) => ({ step, metric: `eval_${metric}`, value: metrics[metric] ?? Number.NaN }))
    .filter(({ step, value }) => step > 0 && Number.isFinite(value));
}

/** The best at one of `steps`, or at any. As in transformers, a tie goes to the earlier. */
export function bestOf(
  evaluations: readonly Evaluation[],
  criterion: Criterion,
  steps?: readonly number[],
): BestCheckpoint | undefined {
  return candidates(evaluations, criterion)
    .filter(({ step }) => steps?.includes(step) ?? true)
    .sort((a, b) => criterion.sign * (b.value - a.value))[0];
}

/** The counter of transformers' EarlyStoppingCallback. A gain within `threshold` does not reset it, but raises the bar. */
export function evaluationsWithoutGain(
  evaluations: readonly Evaluation[],
  criterion: Criterion,
  threshold: number,
): number {
  let [best, count] = [Number.NEGATIVE_INFINITY, 0];
  for (const { value } of candidates(evaluations, criterion)) {
    count = criterion.sign * value - best > threshold ? 0 : count + 1;
    best = Math.max(best, criterion.sign * value);
  }
  return count;
}

/** The best of the checkpoints at `steps`, by the options that the folder records. */
export async function bestStepIn(output: OutputFolder, steps: readonly number[]): Promise<number | undefined> {
  const criterion = criterionOf((await output.readRecord(RUN_CONFIG)) ?? {});
  return criterion && bestOf(await readEvaluations(output), criterion, steps)?.step;
}
