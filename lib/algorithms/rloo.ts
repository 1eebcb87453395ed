// RLOO (Ahmadian et al., 2024), as TRL has it. A completion's baseline is the mean reward of the others in its group,
// the KL penalty is part of the reward, and the ratio is that of the whole completion.

import { at, chunks, sum } from "../common/values.js";
import { rlooOptions } from "../config/options/objective.js";
import { optionNamesIn } from "../config/schema.js";
import { leaveOneOut } from "./advantages.js";
import { clippedLossOf } from "./algorithm.js";
import { lossLength, policyGradient, rewardsOf } from "./policy-gradient.js";

export const rloo = policyGradient({
  options: optionNamesIn(rlooOptions),
  defaults: { num_generations: 2, beta: 0.05 },
  loraLearningRate: 5e-5,
  explorationFlags: "--beta",
  penalizesReward: true,

  // Every token of a row has the row's loss, so the mean over its tokens counts that loss once.
  loss: (config) => ({ ...clippedLossOf(config), loss_type: "grpo", importance_sampling_level: "sequence_sum" }),

  advantages({ config }, groups, rows) {
    const [low, high] = config.reward_clip_range ?? [Number.NEGATIVE_INFINITY, Number.POSITIVE_INFINITY];
    // The completion's log-prob under the policy, less that under the reference.
    const gaps = rows.map(({ logprobs, old, reference, carriesLoss }) =>
      reference && carriesLoss ? sum(old ?? logprobs) - sum(reference) : 0,
    );
    const rewards = rewardsOf(groups)
      .flat()
      .map((reward, row) => Math.min(high, Math.max(low, reward)) - config.beta * at(gaps, row));
    return {
      ...leaveOneOut(chunks(rewards, config.num_generations), config.normalize_advantages),
      metrics: config.beta === 0 ? undefined : { kl: sum(gaps) / Math.max(1, sum(rows.map(lossLength))) },
    };
  },
});
