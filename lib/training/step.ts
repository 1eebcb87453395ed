// One optimizer step. It returns the run's new state and leaves the old one as it was, so that a step which is
// interrupted has not happened.
import type { Progress } from "../checkpoint/state.js";
import type { RunConfig } from "../config/index.js";
import { firstEntropyBonus, nextEntropyBonus, usesEntropyBonus } from "../objective/entropy-bonus.js";
import { learningRate } from "../objective/schedule.js";
import type { Metrics } from "../rollout/metrics.js";
import { sum } from "../shared/values.js";
import { type SampledBatch, sampleBatch, type TrainingContext } from "./generation.js";
import { accumulateGradient, type MicroBatch } from "./gradient.js";
import { microBatchMetrics } from "./loss-metrics.js";

export interface StepReport {
  progress: Progress;
  sampled: SampledBatch[];
  /** Each is one observation for the averages of the logging window. */
  observations: Metrics[];
  /** Logged as they stand at the end of the window. */
  latest: Metrics;
  applied: boolean;
}

export function firstProgress(config: RunConfig): Progress {
  return {
    step: 0,
    updates: 0,
    promptsTaken: 0,
    tokens: 0,
    generation: null,
    entropyBonus: firstEntropyBonus(config),
    window: {},
  };
}

async function gatherMicroBatches(context: TrainingContext, before: Progress) {
  const size = context.config.per_device_train_batch_size;
  const progress = { ...before };
  const sampled: SampledBatch[] = [];
  const microBatches: MicroBatch[] = [];
  for (const { samples, microBatch } of context.timeline.microSteps(before.step)) {
    if (samples || !progress.generation) {
      const batch = await sampleBatch(context, progress, progress.promptsTaken - before.promptsTaken);
      sampled.push(batch);
      progress.generation = batch.generation;
      progress.promptsTaken += batch.groups.length;
      for (const { group } of batch.groups) {
        progress.tokens += sum(group.episodes.map(({ tokens }) => group.source.ids.length + tokens.length));
      }
    }
    const { generation } = progress;
    microBatches.push({ generation, rows: generation.rows.slice(microBatch * size, (microBatch + 1) * size) });
  }
  return { progress, sampled, microBatches };
}

export async function trainStep(
  context: TrainingContext,
  before: Progress,
  onActivity: (activity: string) => void,
): Promise<StepReport> {
  const { config, engine, timeline, algorithm } = context;
  onActivity("sampling");
  const { progress, sampled, microBatches } = await gatherMicroBatches(context, before);
  onActivity("updating");
  const reports = await accumulateGradient(context, progress, microBatches);
  context.signal?.throwIfAborted();

  const rate = learningRate(config, before.step, timeline.totalSteps);
  const { gradNorm, applied } = await engine.step({
    step: before.updates + 1,
    learningRate: rate,
    beta1: config.adam_beta1,
    beta2: config.adam_beta2,
    epsilon: config.adam_epsilon,
    weightDecay: config.weight_decay,
    maxGradNorm: config.max_grad_norm,
  });
  progress.step++;
  progress.updates += Number(applied);
  if (config.sync_ref_model && progress.step % config.ref_model_sync_steps === 0) {
    await engine.mixReference(config.ref_model_mixup_alpha);
  }
  if (timeline.microSteps(progress.step)[0]?.samples) progress.generation = null;

  const rows = reports.flat();
  const entropy =
    sum(rows.map(({ keptEntropy }) => keptEntropy)) / Math.max(1, sum(rows.map(({ keptLength }) => keptLength)));
  progress.entropyBonus = nextEntropyBonus(config, before.entropyBonus, entropy);
  const observations = [
    { loss: sum(rows.map(({ loss }) => loss)) },
    ...sampled.map(({ metrics }) => metrics),
    ...reports.map((microBatch) => microBatchMetrics(config, algorithm, microBatch, reports.length)),
    ...(usesEntropyBonus(config) ? [{ entropy_coef: progress.entropyBonus.coefficient }] : []),
  ];
  const latest = {
    epoch: timeline.epochsAfter(progress.step),
    learning_rate: rate,
    grad_norm: gradNorm,
    num_tokens: progress.tokens,
    skipped_updates: progress.step - progress.updates,
  };
  return { progress, sampled, observations, latest, applied };
}
