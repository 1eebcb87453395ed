// How every step ends, whatever made its gradient.
import type { Progress } from "../checkpoint/state.js";
import type { Team } from "../cluster/team.js";
import type { RunConfig } from "../config/index.js";
import { learningRate } from "../objective/schedule.js";
import type { Metrics } from "../rollout/metrics.js";
import { seedFrom } from "../shared/random.js";
import type { Tally } from "../tracking/tally.js";
import type { SampledBatch } from "./generation.js";
import type { TeamModel } from "./team-model.js";
import type { Timeline } from "./timeline.js";

export interface UpdateContext {
  tally?: Tally;
  config: RunConfig;
  team: Team;
  model: TeamModel;
  timeline: Timeline;
}

export interface StepReport {
  progress: Progress;
  sampled: SampledBatch[];
  /** Those that were sampled or, in supervised training, read. */
  tokens: number;
  /** Each is one observation for the averages of the logging window. */
  observations: Metrics[];
  /** Logged as they stand at the end of the window. */
  latest: Metrics;
  applied: boolean;
}

export const dropoutSeedOf = (config: RunConfig, { step }: Progress) => seedFrom("dropout", config.seed, step);

/** Changes the weights, so the step can no longer be interrupted. */
export async function applyUpdate(
  { config, model, timeline }: UpdateContext,
  before: Progress,
): Promise<Pick<StepReport, "progress" | "latest" | "applied">> {
  const rate = learningRate(config, before.step, timeline.totalSteps);
  const { gradNorm, applied } = await model.step({
    step: before.updates + 1,
    learningRate: rate,
    beta1: config.adam_beta1,
    beta2: config.adam_beta2,
    epsilon: config.adam_epsilon,
    weightDecay: config.weight_decay,
    maxGradNorm: config.max_grad_norm,
  });
  const progress = { ...before, step: before.step + 1, updates: before.updates + Number(applied) };
  const latest = {
    epoch: timeline.epochsAfter(progress.step),
    learning_rate: rate,
    grad_norm: gradNorm,
    num_tokens: progress.tokens,
    skipped_updates: progress.step - progress.updates,
  };
  return { progress, latest, applied };
}
