// A judge that runs beside the policy. A small model seldom writes a valid list, so it is asked for one number at a time.
import type { FrozenModel } from "../../../../common/policy-types.js";
import type { RewardInput } from "../../../../common/reward-types.js";
import { mean } from "../../../../common/statistics.js";
import { judgeChat, TOP_SCORE } from "./prompt.js";

/** The mean of several draws ties less often than one greedy answer. They share their prompt, so they cost little. */
const DRAWS = 8;
const ANSWER_TOKENS = 4;

export async function scoreLocally(model: FrozenModel, inputs: readonly RewardInput[], rubric: string | undefined) {
  const chat = judgeChat(inputs, rubric, "Score the episodes.");
  const prompts = inputs.map((_, index) => [
    ...chat,
    { role: "assistant", content: `On the scale from 0 to ${TOP_SCORE}, I give episode ${index + 1} a score of` },
  ]);
  const draws = await model.sample(prompts, { n: DRAWS, maxTokens: ANSWER_TOKENS, seed: 0 });
  return draws.map((samples, index) => {
    const scores = samples
      .map(({ text }) => Number(/\d+(\.\d+)?/.exec(text)?.[0]))
      .filter((score) => score <= TOP_SCORE);
    if (scores.length === 0) throw new Error(`the judge gave episode ${index + 1} no score from 0 to ${TOP_SCORE}`);
    return mean(scores);
  });
}
