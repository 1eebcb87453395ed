import type { RewardInput } from "cohort-rl";

export default ({ completionIds }: RewardInput): number => completionIds.reduce((total, id) => total + id, 0) % 5;
