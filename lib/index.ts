// The public API. Whatever is exported here is kept in every later release.
// These bring a user's compiler what our declarations need, whatever its `types` and `lib` say.
/// <reference types="node" preserve="true" />
/// <reference lib="esnext.disposable" preserve="true" />
import "./trainer/tidy-globals.js";

export type { Agent, AgentInput } from "./common/agent-types.js";
export { CohortError, type ErrorCode } from "./common/errors.js";
export type { ChatMessage, Prompt, ToolCall } from "./common/messages.js";
export type {
  AdvantageRow,
  ChatOptions,
  CompletionRow,
  CustomLoss,
  CustomLossResult,
  FrozenModel,
  LoraOptions,
  LossOptions,
  MaskedRow,
  Policy,
  PolicyOptions,
  PolicyPrompt,
  PolicyRenderer,
  PolicyTokenizer,
  PpoOptions,
  PpoRow,
  PpoStepOptions,
  RenderedTokens,
  Sample,
  SampledToken,
  SampleOptions,
  StepOptions,
} from "./common/policy-types.js";
export type { GroupReward, ModelReward, RewardFunction, RewardInput, RewardResult } from "./common/reward-types.js";
export { openEnvironment } from "./rollout/environments/environment.js";
export type {
  EndInput,
  EndReason,
  Environment,
  EnvironmentContext,
  EnvironmentOptions,
  EpisodeContext,
  OpenEpisode,
  StartResult,
  StepInput,
  Stepped,
  StepResult,
  Tool,
} from "./rollout/environments/types.js";
export type { TrainEvent } from "./trainer/events.js";
export { loadPolicy } from "./trainer/load-policy.js";
// Writing a recipe.
export * from "./trainer/recipe-api.js";
export type { TrainResult } from "./trainer/run.js";
export { type TrainOptions, train } from "./trainer/train.js";
