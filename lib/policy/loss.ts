// The losses that a policy can take the gradient of, and their normalisers.
//
// A normaliser is one weight for each row, worked out from the nominal batch. The engine can then pack, split and skip
// rows freely without changing the gradient.

import type { LossSettings } from "../../bindings/types.js";
import { at, chunks, sum } from "../common/values.js";
import { epsilonHighOf } from "../config/derived.js";
import { type OptionValues, options, type RunConfig } from "../config/schema.js";
import { scoredLength, type TrainingRow } from "./batch.js";

/** The training options that describe a loss. */
export const LOSS_OPTIONS = [
  "temperature",
  "epsilon",
  "epsilon_high",
  "delta",
  "beta",
  "use_bias_correction_kl",
  "off_policy_mask_threshold",
  "token_weight_span",
  "sapo_temperature_pos",
  "sapo_temperature_neg",
  "vespo_k_pos",
  "vespo_k_neg",
  "vespo_lambda_pos",
  "vespo_lambda_neg",
  "vllm_importance_sampling_correction",
  "vllm_importance_sampling_mode",
  "vllm_importance_sampling_clip_min",
  "vllm_importance_sampling_clip_max",
  "router_aux_loss_coef",
] as const;

/** nll is the negative log-likelihood, for rows whose advantage is 1. */
export type LossType = RunConfig["loss_type"] | "nll";

/** What is left out has the training option's default. */
export interface Loss extends Partial<Pick<OptionValues, (typeof LOSS_OPTIONS)[number]>> {
  loss_type?: LossType;
  /** sequence_sum is RLOO's: the ratio of the whole completion's probabilities. */
  importance_sampling_level?: "token" | "sequence" | "sequence_sum";
  /** PPO's value loss. */
  value?: { weight: number; clip: number };
}

/** Reads only its own options: a run passes its whole config, which is slow to copy. */
function withDefaults(loss: Loss) {
  const entries = LOSS_OPTIONS.map((name) => [name, loss[name] === undefined ? options[name].default : loss[name]]);
  return Object.fromEntries(entries) as Pick<OptionValues, (typeof LOSS_OPTIONS)[number]>;
}

const RATIO_LEVELS = { token: "token", sequence: "rowMean", sequence_sum: "rowSum" } as const;

export function lossSettingsOf(loss: Loss): LossSettings {
  const { loss_type: type = "dapo", importance_sampling_level: level = "token", value } = loss;
  // On-policy, cispo's weight is 1, which leaves just the log-prob.
  if (type === "nll") return lossSettingsOf({ ...loss, loss_type: "cispo", epsilon_high: 1 });
  const all = withDefaults(loss);
  return {
    temperature: all.temperature,
    surrogate: type === "cispo" || type === "sapo" || type === "vespo" ? type : "clipped",
    ratioLevel: RATIO_LEVELS[level],
    epsilonLow: all.epsilon,
    epsilonHigh: epsilonHighOf({ ...all, loss_type: type }),
    delta: all.delta ?? Number.POSITIVE_INFINITY,
    sapoTemperature: { positive: all.sapo_temperature_pos, negative: all.sapo_temperature_neg },
    vespoPower: { positive: all.vespo_k_pos, negative: all.vespo_k_neg },
    vespoDecay: { positive: all.vespo_lambda_pos, negative: all.vespo_lambda_neg },
    beta: all.beta,
    klBiasCorrection: all.use_bias_correction_kl,
    offPolicyThreshold: all.off_policy_mask_threshold ?? Number.POSITIVE_INFINITY,
    correction: all.vllm_importance_sampling_correction ? all.vllm_importance_sampling_mode : "none",
    correctionMin: all.vllm_importance_sampling_clip_min ?? 0,
    correctionMax: all.vllm_importance_sampling_clip_max ?? Number.POSITIVE_INFINITY,
    tokenWeightSpan: all.token_weight_span,
    valueWeight: value?.weight ?? 0,
    valueClip: value?.clip ?? Number.POSITIVE_INFINITY,
  };
}

/** The rows that can add to the gradient. With no KL term, a row whose advantage is 0 adds nothing. */
export function rowsWithGradient<Row extends TrainingRow>(rows: readonly Row[], loss: LossSettings): Row[] {
  const scored = rows.filter((row) => scoredLength(row) > 0);
  // Off-policy, vespo's metric needs the weight of every row.
  const reportsAll = loss.surrogate === "vespo" && (loss.correction !== "none" || rows.some(({ old }) => old));
  if (loss.beta !== 0 || reportsAll) return scored;
  // Token weights come from the whole group, so a row with no advantage still affects the others.
  const unitOf = (row: Row) => (loss.tokenWeightSpan > 0 ? row.prompt : row);
  const active = new Set(
    scored.filter((row) => row.advantage !== 0 || row.tokenAdvantages || row.entropyWeights).map(unitOf),
  );
  return scored.filter((row) => active.has(unitOf(row)));
}

export interface MicroBatchShape {
  /** For each row of the micro-batch, on all processes, the tokens that carry loss. */
  lengths: readonly number[];
  /** For each of those rows, the mean of that over its group. */
  meanLengthsInGroup: readonly number[];
  /** The tokens that carry loss in the whole sampled batch that the rows come from. */
  generationTokens: number;
  /** Micro-batches in that sampled batch, and in this optimizer step. */
  stepsPerGeneration: number;
  accumulationSteps: number;
  maxCompletionLength: number;
  processes: number;
}

/** These losses are a mean over the tokens of a whole step; the others are means over each micro-batch. */
export function averagesOverStep(type: LossType): boolean {
  return type === "dapo" || type === "cispo" || type === "vespo" || type === "nll";
}

/** For each row, what its token losses are multiplied by in the loss of the optimizer step. */
export function lossWeights(type: LossType, shape: MicroBatchShape): number[] {
  const { lengths, processes } = shape;
  const perProcess = lengths.length / processes;
  const tokensOnProcess = chunks(lengths, perProcess).map(sum);
  const divisorFor = (length: number, row: number): number => {
    if (averagesOverStep(type)) return Math.max(shape.generationTokens, 1) / shape.stepsPerGeneration;
    if (type === "bnpo") return Math.max(at(tokensOnProcess, Math.floor(row / perProcess)), 1) * processes;
    if (type === "dr_grpo") return lengths.length * shape.maxCompletionLength;
    if (type === "group") return lengths.length * at(shape.meanLengthsInGroup, row);
    if (type === "luspo") return lengths.length;
    return lengths.length * Math.max(length, 1);
  };
  return lengths.map((length, row) => 1 / (divisorFor(length, row) * shape.accumulationSteps));
}
