// What the planner is told about a run.
import type { ModelSpec } from "../../bindings/types.js";
import type { RunConfig } from "../config/index.js";
import type { Adapter } from "../model/adapter.js";
import type { Hardware } from "./hardware.js";

export interface Workload {
  spec: ModelSpec;
  parameters: number;
  adapter?: Pick<Adapter, "parameters" | "spec" | "stored">;
  /** Rows come from the data, and nothing is sampled. */
  isSupervised?: boolean;
  /** Rows keep their cache while they are out of the decode batch. */
  hasEpisodes?: boolean;
  trains: boolean;
  hasReference: boolean;
  longestPrompt: number;
  longestCompletion: number;
  groupSize: number;
}

/** One process, with batches of any size that need not be trained on, and every other choice left to the plan. */
export const OPEN_OPTIONS = {
  gradient_checkpointing: null,
  reuse_activations: false,
  max_tokens_per_pass: null,
  max_decode_rows: null,
  zero_stage: null,
  ds3_gather_for_generation: null,
  offload: false,
  cast_lm_head_to_fp32: false,
  processes: 1,
  sampler_processes: 0,
  per_device_train_batch_size: 2 ** 20,
  gradient_accumulation_steps: 1,
  generation_batch_size: 2 ** 20,
};

/** What the user has fixed; null leaves it to the plan. */
export type PlanOptions = Pick<RunConfig, keyof typeof OPEN_OPTIONS>;
export type PlanHardware = Pick<Hardware, "device" | "dtype" | "memory" | "hostMemory">;

export interface Job {
  work: Workload;
  hardware: PlanHardware;
  options: PlanOptions;
}

/** Whether the device has memory of its own. MPS shares the host's. */
export const onGpu = ({ hardware }: Job) => hardware.device.startsWith("cuda");

/** `longest` is the tokens of the longest prompt or, in supervised training, of the longest row or pack. */
export function workloadOf(
  config: Pick<RunConfig, "beta" | "max_completion_length" | "num_generations"> &
    Partial<Pick<RunConfig, "algorithm" | "environment">>,
  { spec, parameters, adapter }: Pick<Workload, "spec" | "parameters" | "adapter">,
  longest: number,
  trains: boolean,
): Workload {
  const model = { spec, parameters, adapter, trains };
  if (config.algorithm === "sft") {
    return {
      ...model,
      isSupervised: true,
      hasReference: false,
      longestPrompt: 1,
      longestCompletion: longest - 1,
      groupSize: 1,
    };
  }
  return {
    ...model,
    // A new adapter's reference is its base.
    hasReference: trains && config.beta !== 0 && (!adapter || adapter.stored !== undefined),
    hasEpisodes: Boolean(config.environment),
    longestPrompt: longest,
    longestCompletion: config.max_completion_length,
    groupSize: config.num_generations,
  };
}
