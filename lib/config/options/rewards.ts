import { z } from "zod";
import type { RewardSource } from "../../common/reward-types.js";
import { isRecord } from "../../common/values.js";
import { mathsOption, option } from "../option.js";
import {
  count,
  integer,
  list,
  nonEmptyText,
  nullable,
  number,
  path,
  positive,
  type ValueType,
} from "../value-types.js";

const rewardInMemory = z.custom<RewardSource>(
  (value) => typeof value === "function" || (isRecord(value) && typeof value.scoreGroup === "function"),
);

const named = path("a name or a file");
const source: ValueType<RewardSource> = {
  ...named,
  schema: z.union([named.schema, rewardInMemory]),
  fileSchema: named.schema,
};

export const rewardOptions = {
  reward: option(
    list(source, "names of built-in rewards or paths of reward files"),
    [],
    "A built-in reward or a reward file; repeat it for several. Required, unless an environment rewards.",
    { aliases: ["rewards", "reward_funcs"], changesMaths: true },
  ),
  reward_weights: mathsOption(
    nullable(list(number(), "a list of numbers")),
    null,
    "One weight for each reward, in their order, an environment's first. Unset, each is 1.",
  ),
  reward_timeout: option(positive, 30, "Seconds that one call of a reward may take."),
  reward_on_failure: mathsOption(
    nullable(number()),
    null,
    "The score of a call that fails. Unset, its completion is left out of the group and gets no advantage.",
  ),
  reward_workers: option(nullable(count), null, "Most processes for each reward file. Unset, it suits the machine."),
  reward_pattern: mathsOption(nullable(nonEmptyText), null, "The regular expression of the regex reward."),
  target_length: mathsOption(
    nullable(integer({ min: 0 })),
    null,
    "The number of tokens that the length reward aims at. Unset, shorter is better.",
  ),
  judge_model: mathsOption(
    nullable(nonEmptyText),
    null,
    "The model of the judge reward: a folder or hub id to load, or a model's name at judge_url.",
  ),
  judge_url: option(
    nullable(nonEmptyText),
    null,
    "The base URL of an OpenAI-compatible endpoint for the judge reward. Its key is read from JUDGE_API_KEY.",
  ),
  judge_rubric: mathsOption(
    nullable(nonEmptyText),
    null,
    "What the judge reward looks for, as text. Unset, it is achieving the task, and doing so directly.",
  ),
};
