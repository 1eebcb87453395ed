// Makes one sampled batch: prompts, completions, rewards, advantages, and the order to train in.
import type { BufferedRow, Generation, Progress } from "../checkpoint/state.js";
import type { Algorithm } from "../objective/algorithms.js";
import { allEqual } from "../objective/statistics.js";
import { type Group, type RolloutContext, sampleGroups } from "../rollout/groups.js";
import { type Metrics, outcomeMetrics, outcomeOf } from "../rollout/metrics.js";
import type { PromptSet } from "../rollout/prompt-set.js";
import { permutation } from "../shared/random.js";
import { at, sum } from "../shared/values.js";
import type { Timeline } from "./timeline.js";

export interface TrainingContext extends RolloutContext {
  prompts: PromptSet;
  timeline: Timeline;
  algorithm: Algorithm;
}

export interface SampledBatch {
  generation: Generation;
  /** Every group that was sampled. Those that dynamic sampling replaced have no advantages. */
  groups: { group: Group; advantages: number[] | undefined }[];
  metrics: Metrics;
}

/** A refill asks for enough prompts to fill the gap at the rate seen so far, taken as no worse than this. */
const LOWEST_EXPECTED_YIELD = 0.25;

function hasSignal({ episodes }: Group): boolean {
  return !allEqual(episodes.map(({ reward }) => reward));
}

/** With dynamic sampling, goes on until enough groups have a signal or the rounds run out. */
async function sampleRounds(context: TrainingContext, progress: Progress, firstPlace: number): Promise<Group[]> {
  const { config, prompts, timeline } = context;
  const wanted = timeline.promptsPerGeneration;
  const refills = config.dynamic_sampling ? config.dynamic_sampling_max_rounds : 0;
  const groups: Group[] = [];
  for (let round = 0, count = wanted; round <= refills && count > 0; round++) {
    const taken = groups.length;
    const rows = Array.from({ length: count }, (_, offset) =>
      timeline.rowAfter(progress.promptsTaken + taken + offset),
    );
    const sources = await Promise.all(rows.map((row) => prompts.get(row)));
    const keyOf = (_: unknown, place: number) => [progress.step + 1, firstPlace + taken + place];
    groups.push(...(await sampleGroups(context, sources, config.num_generations, keyOf)));
    const useful = groups.filter(hasSignal).length;
    count = Math.min(wanted, Math.ceil((wanted - useful) / Math.max(useful / groups.length, LOWEST_EXPECTED_YIELD)));
  }
  return groups;
}

async function referenceLogprobs(
  context: TrainingContext,
  progress: Progress,
  generation: Generation,
): Promise<Float32Array[]> {
  // Before the first update the policy is the reference. This saves a pass, and RLOO's first penalty is exactly 0.
  if (progress.updates === 0) return generation.rows.map(({ logprobs }) => logprobs);
  const rows = generation.rows.map(({ prompt, tokens }) => ({ prompt: at(generation.prompts, prompt), tokens }));
  return (await context.engine.score(rows, context.config.temperature, true)).map(({ logprobs }) => logprobs);
}

function referenceGap({ logprobs, reference, carriesLoss }: BufferedRow): number {
  return reference && carriesLoss ? sum(logprobs) - sum(reference) : 0;
}

export function lossLength({ tokens, carriesLoss }: BufferedRow): number {
  return carriesLoss ? tokens.length : 0;
}

/** `firstPlace` counts the prompts that this step has already sampled. */
export async function sampleBatch(
  context: TrainingContext,
  progress: Progress,
  firstPlace: number,
): Promise<SampledBatch> {
  const { config, algorithm, scorer, timeline } = context;
  const sampled = await sampleRounds(context, progress, firstPlace);
  // Groups with no signal fill what is left, so the batch keeps its size and the loss its normalisers.
  const ranked = new Set([...sampled.filter(hasSignal), ...sampled]);
  const chosen = new Set([...ranked].slice(0, timeline.promptsPerGeneration));
  const groups = sampled.filter((group) => chosen.has(group));

  const rows = groups.flatMap(({ episodes }, prompt) =>
    episodes.map(({ tokens, logprobs, entropies, finishReason }): BufferedRow => {
      const carriesLoss = finishReason === "stop" || !config.mask_truncated_completions;
      return { prompt, tokens, logprobs, entropies, reference: null, advantage: 0, carriesLoss };
    }),
  );
  const generation = { sampledAfterSteps: progress.step, prompts: groups.map(({ source }) => source.ids), rows };
  if (config.beta !== 0) {
    for (const [index, reference] of (await referenceLogprobs(context, progress, generation)).entries()) {
      at(rows, index).reference = reference;
    }
  }

  const rowOf = (group: number, member: number) => at(rows, group * config.num_generations + member);
  const { advantages, zeroSpreadShare } = algorithm.advantages(
    groups.map(({ episodes }, group) =>
      episodes.map(({ scores, reward }, member) => ({
        scores,
        reward,
        referenceGap: referenceGap(rowOf(group, member)),
      })),
    ),
  );
  for (const [index, advantage] of advantages.flat().entries()) at(rows, index).advantage = advantage;
  const order = permutation(rows.length, "completions", config.seed, progress.promptsTaken);
  generation.rows = Array.from(order, (index) => at(rows, index));

  const metrics = outcomeMetrics(
    sampled.flatMap(({ episodes }) => episodes.map(outcomeOf)),
    scorer.names,
  );
  metrics.frac_reward_zero_std = zeroSpreadShare;
  if (config.dynamic_sampling) metrics["dynamic_sampling/groups_sampled"] = sampled.length;
  if (algorithm.penalizesReward && config.beta !== 0) {
    metrics.kl = sum(rows.map(referenceGap)) / Math.max(1, sum(rows.map(lossLength)));
  }
  const advantagesOf = new Map(groups.map((group, index) => [group, advantages[index]]));
  return { generation, groups: sampled.map((group) => ({ group, advantages: advantagesOf.get(group) })), metrics };
}
