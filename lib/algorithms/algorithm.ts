// What an algorithm is: its options, its state, and how it turns one step's data into updates of the policy.

import { z } from "zod";
import type { StepResult, TokenScores, Visuals } from "../../bindings/types.js";
import { counted } from "../common/format.js";
import type { Metrics } from "../common/statistics.js";
import { sum } from "../common/values.js";
import type { RunConfig } from "../config/schema.js";
import type { AlgorithmOptions } from "../config/usage.js";
import type { RowLoss, TokenRow } from "../policy/batch.js";
import type { Loss } from "../policy/loss.js";
import type { TokenPolicy } from "../policy/policy.js";
import type { Example } from "../rollout/chat-example.js";
import { type Episode, type Group, promptRoutesOf } from "../rollout/groups.js";

export interface MicroStep {
  /** A new batch is sampled before this micro-step. */
  samples: boolean;
  /** Which micro-batch of the sampled batch it trains on. */
  microBatch: number;
}

/** What the trainer has gathered for one step. */
export interface StepData {
  /** Steps done before this one. */
  stepsDone: number;
  microSteps: MicroStep[];
  /** One for each micro-step that samples. `promptsTaken` counts the prompts before it. */
  batches: { groups: Group[]; promptsTaken: number }[];
  /** The next step trains on the last batch too. */
  keepsBatch: boolean;
  /** In place of batches, for an algorithm that learns from examples: those of each row or pack. */
  examples: Example[][];
}

export interface Models {
  config: RunConfig;
  policy: TokenPolicy;
  /** With --teacher: its log-prob of each token. */
  teacher?(rows: readonly TokenRow[], temperature: number): Promise<TokenScores[]>;
}

export interface UpdateContext extends Models {
  /** The sampler's log-probs equal the trainer's up to float32 rounding, so they can replace a forward pass. */
  samplerIsExact: boolean;
  /** Reads a prompt's pictures again, for a batch that has outlived its step. */
  picturesAt(position: number): Promise<TokenRow["pictures"]>;
  learningRate: number;
  /** One AdamW update, with this step's learning rate. */
  step(): Promise<StepResult>;
}

/** What completions.jsonl says of a completion that was trained on. */
export interface Credit {
  advantage: number;
  values?: number[];
  token_advantages?: number[];
}

export interface Update<State> {
  state: State;
  /** Each is one observation for the means of the logging window. */
  observations: Metrics[];
  /** Logged as they stand at the end of the window. */
  latest?: Metrics;
  credits?: Map<Episode, Credit>;
  notice?: string;
}

export interface Algorithm<State = unknown> extends AlgorithmOptions {
  /** What it carries from step to step, and checkpoints hold. It is null before the first step. */
  state: z.ZodType<State>;
  /** It must not change `state`: a step that is interrupted has not happened. */
  update(context: UpdateContext, data: StepData, state: State | null): Promise<Update<State>>;
  /** Further metrics of held-out completions, each as a sum and a count. */
  evaluate?(models: Models, groups: readonly Group[]): Promise<Record<string, [sum: number, count: number]>>;

  /** The option that weighs the KL penalty. At 0 no reference is loaded. */
  klOption?: "beta" | "init_kl_coef";
  hasValueHead?: boolean;
  /** A step is all the updates on one sampled batch, and not one update. */
  updatesInEpochs?: boolean;
  /** Its loss needs all rows of a group in one micro-batch. */
  needsWholeGroups?(config: RunConfig): boolean;
  /** Throws if it cannot work with rewards of these names. */
  checkRewards?(config: RunConfig, names: readonly string[]): void;
  learnsFromEqualRewards?(config: Partial<RunConfig>): boolean;

  /** For messages: the variant in use, what one step takes, and the flags that keep the policy exploring. */
  variant?(config: RunConfig): string;
  describeStep(config: RunConfig): string;
  explorationFlags?: string;
}

/** Such as "2 prompts × 4 completions". */
export function groupsText({ num_generations: size }: RunConfig, completions: number): string {
  return `${counted(completions / size, "prompt")} × ${counted(size, "completion")}`;
}

/** The groups' completions as rows, and whether each carries loss. */
export function rowsOf(config: RunConfig, groups: readonly Group[]) {
  const promptRoutes = groups.map(promptRoutesOf);
  return groups.flatMap(({ source, episodes }, group) =>
    episodes.map((episode) => {
      const { tokens, mask, sampledBy, finishReason, routes, branches } = episode;
      const row: TokenRow = {
        prompt: source.ids,
        pictures: source.pictures,
        tokens,
        mask,
        sampledBy,
        routes,
        promptRoutes: promptRoutes[group],
        branches,
      };
      return { row, group, episode, carriesLoss: finishReason === "stop" || !config.mask_truncated_completions };
    }),
  );
}

/** The clipped surrogate with one ratio for each token, corrected for the sampler where the options ask for that. */
export function clippedLossOf(config: RunConfig): Loss {
  return {
    temperature: config.temperature,
    epsilon: config.epsilon,
    epsilon_high: config.epsilon_high,
    vllm_importance_sampling_correction: config.vllm_importance_sampling_correction,
    vllm_importance_sampling_mode: config.vllm_importance_sampling_mode,
    vllm_importance_sampling_clip_min: config.vllm_importance_sampling_clip_min,
    vllm_importance_sampling_clip_max: config.vllm_importance_sampling_clip_max,
  };
}

/** The step's loss with its balancing term, and that term as TRL logs it. `results` are those of all the step's rows. */
export function withBalancingLoss(
  { config, policy }: Models,
  loss: number,
  results: readonly (RowLoss | undefined)[],
): Metrics {
  const weight = policy.balancingWeightOf(config);
  if (weight === 0) return { loss };
  const term = sum(results.map((result) => result?.statistics.balancing ?? 0));
  return { loss: loss + term, aux_loss: term / weight };
}

const ints = z.custom<Int32Array>((value) => value instanceof Int32Array);
const bytes = z.custom<Uint8Array>((value) => value instanceof Uint8Array).optional();

/** Schemas for the values that a checkpoint holds. */
export const stored = {
  count: z.int().nonnegative(),
  ints,
  floats: z.custom<Float32Array>((value) => value instanceof Float32Array),
  bytes,
  branches: z
    .array(
      z.object({
        key: z.string(),
        prompt: ints,
        visuals: z.custom<Visuals>().optional(),
        length: z.int().positive(),
        routes: bytes,
        promptRoutes: bytes,
      }),
    )
    .optional(),
};
