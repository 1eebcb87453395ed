import type { RewardInput } from "../../../index.js";
import { formatOf } from "../answers.js";

export default function format({ completion }: RewardInput): number {
  return formatOf(completion);
}
