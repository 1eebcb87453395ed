// The public API. Whatever is exported here is kept in every later release.
export { loadPolicy } from "./policy/policy.js";
export type { Policy, PolicyOptions, Sample, SampleOptions } from "./policy/types.js";
export type { GroupReward, RewardFunction, RewardInput, RewardResult } from "./rewards/types.js";
export { CohortError } from "./shared/errors.js";
export type { ChatMessage, Prompt } from "./shared/messages.js";
export { type TrainOptions, train } from "./train.js";
export type { TrainResult } from "./training/run.js";
