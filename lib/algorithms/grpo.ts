// GRPO (Shao et al., 2024) and its variants, as TRL has them. A completion's advantage is its reward relative to its
// group's, and the KL penalty is part of the loss.

import { grpoOptions } from "../config/options/objective.js";
import { optionNamesIn } from "../config/schema.js";
import { groupRelative, normalizeThenSum } from "./advantages.js";
import { policyGradient, rewardsOf } from "./policy-gradient.js";
import { sova, sovaRules } from "./sova.js";

export const grpo = policyGradient({
  options: optionNamesIn(grpoOptions),
  defaults: {},
  loraLearningRate: 5e-5,
  explorationFlags: "--entropy-coef or --beta",
  variant: ({ loss_type }) => `${loss_type} loss`,

  // The loss goes by the options of the same names.
  loss: (config) => config,

  advantages({ config, policy }, groups) {
    const episodes = groups.map((group) => group.episodes);
    if (config.advantage === "sova")
      return policy.world.replicated(() =>
        sova(episodes, { positive: config.lambda_positive, negative: config.lambda_negative }),
      );
    if (config.multi_objective_aggregation === "sum_then_normalize")
      return groupRelative(rewardsOf(groups), config.scale_rewards);
    return normalizeThenSum(
      episodes.map((group) => group.map(({ scores }) => scores)),
      config.reward_weights,
    );
  },

  ...sovaRules,
});
