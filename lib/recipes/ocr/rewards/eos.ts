// Whether the model ended the completion itself.
import type { RewardInput } from "../../../index.js";

export default function eos({ finishReason }: RewardInput): number {
  return Number(finishReason === "stop");
}
