// On-policy distillation (Agarwal et al., 2024): the student samples, and the teacher grades every token.
//
// The loss is the reverse KL, KL(student || teacher), at each position of the student's own samples. A sampled token's
// advantage is its log-prob under the teacher less that under the student, which makes the policy gradient an unbiased
// estimate of that position's KL gradient, with no whole logits. Rewards, if there are any, add GRPO's advantage.

import { at, sum } from "../common/values.js";
import { distillOptions } from "../config/options/objective.js";
import { optionNamesIn } from "../config/schema.js";
import { hasRewards } from "../config/usage.js";
import { scoredLength } from "../policy/batch.js";
import type { Group } from "../rollout/groups.js";
import { groupRelative } from "./advantages.js";
import { clippedLossOf, type Models, rowsOf } from "./algorithm.js";
import { policyGradient, rewardsOf } from "./policy-gradient.js";

/** For each completion, each sampled token's log-prob under the student less that under the teacher. */
async function logRatios({ config, teacher }: Models, groups: readonly Group[]): Promise<Float32Array[]> {
  const completions = rowsOf(config, groups);
  // Greedy sampling reports its log-probs at a temperature of 1.
  const scores = await teacher?.(
    completions.map(({ row }) => row),
    config.temperature || 1,
  );
  return completions.map(({ episode }, row) => {
    const { logprobs } = at(scores ?? [], row);
    return episode.logprobs.map((student, token) => student - at(logprobs, token));
  });
}

/** The sum of the log-ratios and their count. Their mean estimates the KL of one position. */
function klOf(ratios: readonly Float32Array[], groups: readonly Group[]): [sum: number, count: number] {
  return [sum(ratios.map(sum)), sum(groups.flatMap(({ episodes }) => episodes.map(scoredLength)))];
}

export const distill = policyGradient({
  learnsFrom: "rollouts",
  options: [...optionNamesIn(distillOptions), "scale_rewards"],
  defaults: { num_generations: 4, learning_rate: 1e-5 },
  checks: [
    [({ teacher }) => (teacher === null ? "missing --teacher (the model to learn from)" : undefined), ["teacher"]],
  ],
  // Without rewards nothing compares the completions of a group.
  comparesGroups: hasRewards,
  unusedOptions: (config) => (hasRewards(config) ? {} : { reward: ["dynamic_sampling", "scale_rewards"] }),
  learnsFromEqualRewards: () => true,
  explorationFlags: "--beta",
  variant: ({ teacher }) => `from ${teacher}`,

  loss: (config) => ({ ...clippedLossOf(config), beta: config.beta }),

  async advantages(context, groups) {
    const { config } = context;
    const ratios = await logRatios(context, groups);
    // A completion with no reward has an advantage of 0.
    const { advantages, zeroSpreadShare } = groupRelative(rewardsOf(groups), config.scale_rewards);
    const tokenAdvantages = advantages
      .flat()
      .map((advantage, row) => at(ratios, row).map((ratio) => advantage - config.teacher_kl_coef * ratio));
    const [total, tokens] = klOf(ratios, groups);
    return {
      advantages,
      tokenAdvantages,
      zeroSpreadShare: hasRewards(config) ? zeroSpreadShare : undefined,
      metrics: { teacher_kl: total / tokens },
    };
  },

  evaluate: async (models, groups) => ({ teacher_kl: klOf(await logRatios(models, groups), groups) }),
});
