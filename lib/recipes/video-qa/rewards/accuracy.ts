import type { RewardInput } from "../../../index.js";
import { accuracyOf, answerSet } from "../answers.js";

export default function accuracy({ completion, row: { solution } }: RewardInput): number {
  if (typeof solution === "string" && answerSet(solution).size > 0) return accuracyOf(completion, solution);
  throw new Error('the row needs a "solution" such as A,C');
}
