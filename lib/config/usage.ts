// Which options a run uses, given its algorithm and its other options.

import { hasHeldOutRows, ranksEvaluations } from "./derived.js";
import type { OptionName, OptionValues, RunConfig } from "./schema.js";
import type { Settings } from "./setting.js";

/** "--top-k 5 (command line)": an option as the user wrote it, with its value and where that came from. */
export type Describe = (name: OptionName) => string;
/** Gives what is wrong, if anything is. */
export type Check = (
  config: RunConfig,
  describe: Describe,
  settings: Settings,
  algorithm: AlgorithmOptions,
) => string | undefined;

/** What an algorithm says about the options. Its file in lib/algorithms has the values. */
export interface AlgorithmOptions {
  /** With rollouts, rewards are optional. With examples, nothing is sampled. */
  learnsFrom: "rewards" | "rollouts" | "examples";
  /** Those that are its own. Another algorithm takes one of them only if it lists it too. */
  options: readonly OptionName[];
  /** The general options that it has no use for. */
  ignores?: readonly OptionName[];
  /** Those that it uses only to score held-out rows with rewards, and otherwise ignores. */
  evaluatesWith?: readonly OptionName[];
  defaults: Partial<OptionValues>;
  /** The default for an adapter, if it has one of its own. */
  loraLearningRate?: number;
  /** Values in TRL's configs that only describe what it does anyway. */
  accepts?: Partial<Record<OptionName, unknown>>;
  /** If it has options of its own for the batch: how to raise or lower it, their check, and the general sizes. */
  batch?: {
    flag: string;
    check: Check;
    sizes(values: OptionValues): Pick<OptionValues, "per_device_train_batch_size" | "steps_per_generation">;
  };
  /** Each with the options that it rests on without always naming them. */
  checks?: [Check, OptionName[]][];
  /** Its advantages come from comparing a prompt's completions. */
  comparesGroups?(config: RunConfig): boolean;
  /** Options of its own that have no effect, by the option that is the cause. */
  unusedOptions?(config: RunConfig): Partial<Record<OptionName, OptionName[]>>;
}

export type Algorithms = Record<RunConfig["algorithm"], AlgorithmOptions>;

interface Rule {
  names: OptionName[];
  /** The option whose value can leave them unused. */
  decidedBy: OptionName;
  unusedIf(config: RunConfig): boolean;
}

function unusedWith<Name extends OptionName>(decidedBy: Name, values: RunConfig[Name][], names: OptionName[]): Rule {
  return { names, decidedBy, unusedIf: (config) => values.includes(config[decidedBy]) };
}

function onlyWith<Name extends OptionName>(decidedBy: Name, value: RunConfig[Name], names: OptionName[]): Rule {
  return { names, decidedBy, unusedIf: (config) => config[decidedBy] !== value };
}

function onlyForTrackers(trackers: string[], names: OptionName[]): Rule {
  const isUsed = (tracker: string) => tracker === "all" || trackers.includes(tracker);
  return { names, decidedBy: "report_to", unusedIf: (config) => !config.report_to.some(isUsed) };
}

const LORA_SETTINGS: OptionName[] = [
  "lora_alpha",
  "lora_dropout",
  "lora_target_modules",
  "lora_target_parameters",
  "lora_bias",
  "use_rslora",
];

const RULES: Rule[] = [
  unusedWith("loss_type", ["cispo", "sapo", "vespo"], ["epsilon", "delta"]),
  unusedWith("loss_type", ["sapo", "vespo"], ["epsilon_high"]),
  onlyWith("loss_type", "sapo", ["sapo_temperature_pos", "sapo_temperature_neg"]),
  onlyWith("loss_type", "vespo", ["vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"]),
  unusedWith("multi_objective_aggregation", ["normalize_then_sum"], ["scale_rewards"]),
  unusedWith("beta", [0], ["use_bias_correction_kl"]),
  unusedWith("init_kl_coef", [0], ["adap_kl_ctrl", "target", "horizon", "kl_penalty"]),
  onlyWith("adap_kl_ctrl", true, ["target", "horizon"]),
  onlyWith("early_stopping", true, ["target_kl"]),
  onlyWith("use_score_scaling", true, ["use_score_norm"]),
  onlyWith("sync_ref_model", true, ["ref_model_mixup_alpha", "ref_model_sync_steps"]),
  onlyWith("use_adaptive_entropy", true, [
    "entropy_target",
    "entropy_coef_min",
    "entropy_coef_max",
    "entropy_coef_delta",
  ]),
  unusedWith(
    "environment",
    [null],
    [
      "environment_options",
      "max_turn_length",
      "max_tool_calling_iterations",
      "environment_timeout",
      "environment_workers",
    ],
  ),
  unusedWith("agent", [null], ["agent_timeout", "agent_concurrency", "agent_workers"]),
  { names: ["agent_workers"], decidedBy: "agent", unusedIf: ({ agent }) => typeof agent === "function" },
  onlyWith("agent", null, ["prompt_column", "overlong_prompts"]),
  unusedWith("test_split_size", [null], ["test_split_seed"]),
  unusedWith("use_peft", [false], ["lora_r", ...LORA_SETTINGS]),
  unusedWith("lora_r", [0], LORA_SETTINGS),
  unusedWith("load_in_4bit", [false], ["use_bnb_nested_quant"]),
  onlyWith("use_vllm", true, ["vllm_mode"]),
  onlyWith("vllm_importance_sampling_correction", true, [
    "vllm_importance_sampling_mode",
    "vllm_importance_sampling_clip_min",
    "vllm_importance_sampling_clip_max",
  ]),
  unusedWith("zero_stage", [0, 1, 2], ["ds3_gather_for_generation"]),
  // A group of one has nothing to differ from.
  unusedWith("num_generations", [1], ["dynamic_sampling", "dynamic_sampling_max_rounds"]),
  onlyWith("dynamic_sampling", true, ["dynamic_sampling_max_rounds"]),
  unusedWith("resample_below", [null], ["max_resamples"]),
  unusedWith("max_resamples", [0], ["resample_below"]),
  onlyWith("lr_scheduler_type", "cosine_with_min_lr", ["lr_scheduler_kwargs"]),
  unusedWith("lr_scheduler_type", ["constant"], ["warmup_steps"]),
  onlyWith("eval_strategy", "steps", ["eval_steps"]),
  { names: ["eval_temperature"], decidedBy: "eval_data", unusedIf: (config) => !hasHeldOutRows(config) },
  { names: ["greater_is_better"], decidedBy: "metric_for_best_model", unusedIf: (config) => !ranksEvaluations(config) },
  unusedWith("early_stopping_patience", [null], ["early_stopping_threshold"]),
  onlyWith("save_strategy", "steps", ["save_steps"]),
  onlyWith("log_completions", true, ["num_completions_to_print"]),
  onlyForTrackers(["wandb", "mlflow"], ["run_name", "project"]),
  onlyForTrackers(["wandb"], ["wandb_entity"]),
  onlyForTrackers(["tensorboard"], ["logging_dir"]),
];

export const hasRewards = ({ reward, environment, agent }: Pick<OptionValues, "reward" | "environment" | "agent">) =>
  reward.length > 0 || (environment ?? agent) !== null;

/** The options that mean nothing to an algorithm: those that it ignores, and those that only others take. */
export function foreignTo(algorithm: AlgorithmOptions, all: Algorithms, scoresHeldOut = false): OptionName[] {
  const others = Object.values(all).flatMap(({ options }) => options);
  const { ignores = [], evaluatesWith = [] } = algorithm;
  return [
    ...others.filter((name) => !algorithm.options.includes(name)),
    ...ignores,
    ...(scoresHeldOut ? [] : evaluatesWith),
  ];
}

/** For each option that has no effect in training, the option whose value is the cause. */
export function unusedOptions(config: RunConfig, all: Algorithms): Map<OptionName, OptionName> {
  const algorithm = all[config.algorithm];
  const causes: [string, readonly OptionName[]][] = [
    ["algorithm", foreignTo(algorithm, all, hasRewards(config))],
    ...Object.entries(algorithm.unusedOptions?.(config) ?? {}),
    ...RULES.filter((rule) => rule.unusedIf(config)).map((rule): [string, OptionName[]] => [
      rule.decidedBy,
      rule.names,
    ]),
  ];
  // The first cause wins.
  return new Map(causes.toReversed().flatMap(([cause, names]) => names.map((name) => [name, cause as OptionName])));
}
