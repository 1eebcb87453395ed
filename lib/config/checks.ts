// Options that are each valid, but do not go together.

import { show } from "../common/secrets.js";
import { hasHeldOutRows, ranksEvaluations } from "./derived.js";
import { type OptionName, type RunConfig, trainerCount } from "./schema.js";
import type { Faults, Settings } from "./setting.js";
import { type AlgorithmOptions, type Check, type Describe, hasRewards } from "./usage.js";

function processFault(config: RunConfig, describe: Describe): string | undefined {
  if (trainerCount(config) < 1) {
    return `${describe("sampler_processes")} must be below ${describe("processes")}, so that one is left to train`;
  }
  if (config.max_staleness > 0 && config.sampler_processes === 0) {
    return `${describe("max_staleness")} needs a dedicated sampler; give --sampler-processes 1 and --processes 2 or more`;
  }
  return undefined;
}

function correctionFault(config: RunConfig, describe: Describe): string | undefined {
  const { vllm_importance_sampling_clip_min: least, vllm_importance_sampling_clip_max: most } = config;
  if (least !== null && most !== null && least >= most) {
    return `${describe("vllm_importance_sampling_clip_min")} must be below ${describe("vllm_importance_sampling_clip_max")}`;
  }
  const { vllm_importance_sampling_correction: corrects, vllm_importance_sampling_mode: mode } = config;
  if (corrects && config.loss_type === "vespo" && mode.startsWith("sequence")) {
    return `${describe("loss_type")} sums the correction over tokens itself, so it cannot take ${describe("vllm_importance_sampling_mode")}; choose token_mask or token_truncate`;
  }
  if (corrects && mode.endsWith("truncate") && least === null && most === null) {
    return `${describe("vllm_importance_sampling_mode")} needs a bound; give vllm_importance_sampling_clip_min or vllm_importance_sampling_clip_max`;
  }
  return undefined;
}

function batchFault(config: RunConfig, describe: Describe, settings: Settings, algorithm: AlgorithmOptions) {
  if (trainerCount(config) < 1) return undefined;
  if (algorithm.batch) return algorithm.batch.check(config, describe, settings, algorithm);
  const { generation_batch_size: completions, num_generations: groupSize } = config;
  const isGiven = (name: OptionName) => (settings.get(name)?.value ?? null) !== null;
  // Ignoring this one would train on another batch than the user thinks.
  if (isGiven("batch_size") && !settings.get("batch_size")?.replayed) {
    return `${settings.get("batch_size")?.spelling} is only for --algorithm ppo; did you mean --per-device-train-batch-size?`;
  }
  if (groupSize < 2 && algorithm.comparesGroups?.(config))
    return `${describe("num_generations")}: training compares a prompt's completions, so it needs at least 2`;
  const trainers = trainerCount(config);
  let microStep = describe("per_device_train_batch_size");
  if (config.sampler_processes > 0) microStep += ` × (${describe("processes")} - ${describe("sampler_processes")})`;
  else if (trainers > 1) microStep += ` × ${describe("processes")}`;
  if (completions % (config.per_device_train_batch_size * trainers) !== 0) {
    return `${describe("generation_batch_size")} must be a multiple of ${microStep}`;
  }
  if (completions % groupSize === 0) return undefined;
  const factor = isGiven("steps_per_generation") ? "steps_per_generation" : "gradient_accumulation_steps";
  const batch = isGiven("generation_batch_size")
    ? describe("generation_batch_size")
    : `${microStep} × ${describe(factor)} = ${completions} completions`;
  return `${batch} must be a multiple of ${describe("num_generations")}, so that a batch holds whole groups`;
}

function scheduleFault(config: RunConfig, describe: Describe): string | undefined {
  if (config.lr_scheduler_type !== "cosine_with_min_lr") return undefined;
  const { min_lr, min_lr_rate } = config.lr_scheduler_kwargs ?? {};
  if ((min_lr === undefined) === (min_lr_rate === undefined)) {
    return `${describe("lr_scheduler_type")} needs either min_lr or min_lr_rate in lr_scheduler_kwargs, such as {"min_lr_rate": 0.1}`;
  }
  if (min_lr !== undefined && min_lr > config.learning_rate) {
    return `${describe("lr_scheduler_kwargs")}: min_lr must not be above ${describe("learning_rate")}`;
  }
  return undefined;
}

function objectiveFault(config: RunConfig, describe: Describe, _: Settings, { learnsFrom }: AlgorithmOptions) {
  if (config.temperature === 0 && learnsFrom !== "examples") {
    return `${describe("temperature")}: training needs a temperature above 0, or a group's completions are all alike`;
  }
  if (config.sync_ref_model && config.beta === 0) {
    return `${describe("sync_ref_model")} needs a reference model, and ${describe("beta")} has none; set beta above 0`;
  }
  if (config.packing && config.max_length === null) return `${describe("packing")} needs a max_length to fill`;
  if (config.use_adaptive_entropy && config.entropy_coef_min > config.entropy_coef_max) {
    return `${describe("entropy_coef_min")} must not be above ${describe("entropy_coef_max")}`;
  }
  return undefined;
}

function evaluationFault(config: RunConfig, describe: Describe): string | undefined {
  if (config.eval_data !== null && config.test_split_size !== null)
    return `${describe("eval_data")} and ${describe("test_split_size")} both give rows to evaluate on; give only one`;
  if (hasHeldOutRows(config) || (config.eval_strategy === "no" && !config.eval_on_start)) return undefined;
  return `${describe(config.eval_on_start ? "eval_on_start" : "eval_strategy")} needs rows to evaluate on; give --eval-data or --test-split-size`;
}

function rankingFault(config: RunConfig, describe: Describe, _: Settings, { learnsFrom }: AlgorithmOptions) {
  if (!ranksEvaluations(config)) return undefined;
  const askers = ["load_best_model_at_end", "early_stopping_patience", "metric_for_best_model"] as const;
  const asker = askers.find((name) => config[name]) ?? "save_strategy";
  if (config.eval_strategy === "no")
    return `${describe(asker)} compares evaluations, but ${describe("eval_strategy")} makes none during the run; set it to steps or epoch`;
  if (config.load_best_model_at_end && config.save_strategy === "no")
    return `${describe(asker)} needs checkpoints, and ${describe("save_strategy")} saves none; set it to best`;
  const metric = config.metric_for_best_model?.replace(/^eval_/, "");
  if (metric === "loss" && learnsFrom !== "examples")
    return `${describe("metric_for_best_model")}: only a supervised run's evaluation has a loss; leave it out, or name another metric`;
  if (metric?.startsWith("reward") && !hasRewards(config))
    return `${describe("metric_for_best_model")} needs a reward to evaluate with; give --reward`;
  return undefined;
}

function weightsFault(
  { reward, reward_weights, environment, agent }: RunConfig,
  describe: Describe,
): string | undefined {
  // Whether an environment has a reward of its own is known only once it is loaded.
  if ((environment ?? agent) !== null || reward_weights === null || reward_weights.length === reward.length)
    return undefined;
  return `${describe("reward_weights")}: expected one weight for each reward (${reward.length}), got ${reward_weights.length}`;
}

function agentFault(config: RunConfig, describe: Describe): string | undefined {
  if (config.agent === null) return undefined;
  if (config.environment !== null)
    return `${describe("agent")} and ${describe("environment")} cannot both be given: an agent runs its own tools`;
  if (config.token_weight_span > 0)
    return `${describe("token_weight_span")} needs groups with one prompt, which ${describe("agent")} does not give`;
  return undefined;
}

function judgeFault(config: RunConfig, describe: Describe): string | undefined {
  const given = (["judge_model", "judge_url", "judge_rubric"] as const).find((name) => config[name] !== null);
  return given && !config.reward.includes("judge") ? `${describe(given)} needs --reward judge` : undefined;
}

/** Each check of training, and the options that it rests on without always naming them. */
const TRAINING_CHECKS: [Check, OptionName[]][] = [
  [processFault, []],
  [correctionFault, ["vllm_importance_sampling_clip_min", "vllm_importance_sampling_clip_max"]],
  [batchFault, ["processes", "steps_per_generation", "generation_batch_size", "mini_batch_size"]],
  [scheduleFault, ["lr_scheduler_kwargs"]],
  [objectiveFault, []],
  [evaluationFault, ["data", "eval_data", "test_split_size"]],
  [rankingFault, ["reward"]],
];

export function checkCombination(
  config: RunConfig,
  algorithm: AlgorithmOptions,
  settings: Settings,
  training: boolean,
  faults: Faults,
): void {
  const checks: typeof TRAINING_CHECKS = [
    [weightsFault, ["reward"]],
    [agentFault, []],
    [judgeFault, ["reward"]],
    ...(training ? [...TRAINING_CHECKS, ...(algorithm.checks ?? [])] : []),
  ];
  for (const [check, unnamed] of checks) {
    const used = new Set<OptionName>(["algorithm", ...unnamed]);
    const describe = (name: OptionName) => {
      used.add(name);
      const setting = settings.get(name);
      return `${setting?.spelling ?? name} ${show(config[name])} (${setting?.source ?? "default"})`;
    };
    const fault = check(config, describe, settings, algorithm);
    if (fault !== undefined && ![...used].some((name) => faults.options.has(name))) faults.add(fault);
  }
}
