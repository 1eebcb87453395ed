import type { Option } from "./option.js";
import { agentOptions } from "./options/agent.js";
import { batchOptions } from "./options/batches.js";
import { environmentOptions } from "./options/environment.js";
import { expertOptions } from "./options/experts.js";
import { hardwareOptions } from "./options/hardware.js";
import { inputOptions } from "./options/inputs.js";
import { loraOptions } from "./options/lora.js";
import { distillOptions, grpoOptions, objectiveOptions, rlooOptions } from "./options/objective.js";
import { optimizerOptions } from "./options/optimizer.js";
import { evaluationOptions, outputOptions } from "./options/output.js";
import { ppoOptions } from "./options/ppo.js";
import { rewardOptions } from "./options/rewards.js";
import { samplingOptions } from "./options/sampling.js";
import { processOptions, samplerOptions } from "./options/scaling.js";
import { storageOptions } from "./options/storage.js";
import { supervisedOptions } from "./options/supervised.js";
import { trackingOptions } from "./options/tracking.js";
import { visionOptions } from "./options/vision.js";

export type Command = "train" | "eval" | "demo" | "doctor";

/** Every option, by topic, in the order of --help and of the reference page. A new topic is one more line here. */
const TOPICS = [
  { title: "Model and data", options: inputOptions },
  { title: "Images and video", options: visionOptions },
  { title: "Rewards", options: rewardOptions },
  { title: "Environment", options: environmentOptions },
  { title: "Agent", options: agentOptions },
  { title: "Sampling", options: samplingOptions },
  { title: "Batches and run length", options: batchOptions, trainingOnly: true },
  { title: "Optimizer", options: optimizerOptions, trainingOnly: true },
  { title: "Objective", options: objectiveOptions, trainingOnly: true },
  { title: "GRPO", options: grpoOptions, trainingOnly: true },
  { title: "RLOO", options: rlooOptions, trainingOnly: true },
  { title: "PPO", options: ppoOptions, trainingOnly: true },
  { title: "Supervised training", options: supervisedOptions, trainingOnly: true },
  { title: "Distillation", options: distillOptions, trainingOnly: true, alsoInEval: ["teacher"] },
  {
    title: "LoRA",
    options: loraOptions,
    trainingOnly: true,
    alsoInEval: ["lora_adapter", "load_in_4bit", "use_bnb_nested_quant"],
  },
  { title: "Experts", options: expertOptions, trainingOnly: true },
  { title: "Evaluation", options: evaluationOptions, trainingOnly: true, alsoInEval: ["max_eval_rows"] },
  {
    title: "Logging and saving",
    options: outputOptions,
    trainingOnly: true,
    alsoInEval: ["output_dir", "dry_run", "profile"],
  },
  { title: "Trackers", options: trackingOptions, trainingOnly: true },
  { title: "S3", options: storageOptions, trainingOnly: true },
  { title: "Hardware", options: hardwareOptions },
  { title: "Processes and sharding", options: processOptions, trainingOnly: true },
  { title: "Dedicated samplers", options: samplerOptions, trainingOnly: true },
] as const;

type Intersection<Union> = (Union extends unknown ? (member: Union) => void : never) extends (all: infer All) => void
  ? All
  : never;
type AllOptions = Intersection<(typeof TOPICS)[number]["options"]>;

export type OptionName = keyof AllOptions;
/** Each option's value as given or by default, before any is worked out from the others. */
export type OptionValues = { [Name in OptionName]: AllOptions[Name] extends Option<infer T> ? T : never };

export type RequiredName = "model" | "data";
export type DerivedName =
  | "steps_per_generation"
  | "generation_batch_size"
  | "num_generations_eval"
  | "epsilon_high"
  | "eval_steps"
  | "eval_on_start"
  | "sampler_processes"
  | "vllm_importance_sampling_correction";
type Filled = { [Name in RequiredName | DerivedName]: NonNullable<OptionValues[Name]> };

/** All the settings of a run, checked. Every key is present, and an option that is unset is null. */
export interface RunConfig extends Omit<OptionValues, keyof Filled>, Filled {}

interface Topic {
  title: string;
  options: Record<string, Option>;
  /** The eval command does not use these options, except those listed. */
  trainingOnly?: boolean;
  alsoInEval?: readonly OptionName[];
}

export const topics: readonly Topic[] = TOPICS;
export const options: Record<OptionName, Option> = Object.assign({}, ...topics.map((topic) => topic.options));
export const optionNamesIn = (table: object) => Object.keys(table) as OptionName[];
export const optionNames = optionNamesIn(options);

export function isOptionName(name: string): name is OptionName {
  return Object.hasOwn(options, name);
}

/** The processes that train. Batch sizes count these, and not the dedicated samplers. */
export function trainerCount(config: Pick<RunConfig, "processes" | "sampler_processes">): number {
  return config.processes - config.sampler_processes;
}

/** Completions, or in supervised training rows, in one optimizer step. */
export function rowsPerStep(config: RunConfig): number {
  return config.per_device_train_batch_size * config.gradient_accumulation_steps * trainerCount(config);
}

/** The eval command keeps out of the default training folder, which has to be empty when a run starts. */
export const COMMAND_DEFAULTS: Record<Command, Partial<OptionValues>> = {
  train: {},
  eval: { output_dir: "eval_output" },
  demo: {},
  doctor: {},
};
