import { badOption } from "../common/errors.js";
import { show } from "../common/secrets.js";
import { isRecord } from "../common/values.js";
import { label, type Setting } from "./setting.js";
import { readBoolean, readJson, readNull, readNumber } from "./value-types.js";

/**
 * TRL options that Cohort does not act on, by the reason that the user is told. Beside each are the values that ask for
 * nothing but what happens anyway, and so pass in silence. Null and empty values always do.
 */
const IGNORED = [
  {
    reason: "Cohort samples with its own engine, from the weights that it trains",
    options: {
      vllm_model_impl: ["vllm"],
      vllm_enable_sleep_mode: [false],
      vllm_server_base_url: [],
      vllm_server_host: ["0.0.0.0"],
      vllm_server_port: [8000],
      vllm_server_timeout: [240],
      vllm_group_port: [51216],
      vllm_gpu_memory_utilization: [0.3],
      vllm_max_model_length: [],
      vllm_tensor_parallel_size: [1],
      use_transformers_continuous_batching: [false, true],
      transformers_continuous_batching_config: [],
      use_transformers_paged: [false],
      cache_implementation: [],
      use_cache: [false, true],
      vllm_device: ["auto"],
      fast_inference: [false, true],
      gpu_memory_utilization: [],
      max_lora_rank: [],
    },
  },
  {
    reason: "dtype sets the precision",
    options: {
      fp16: [false],
      bf16_full_eval: [false],
      fp16_full_eval: [false],
    },
  },
  {
    reason: "Cohort chooses its own kernels and plans its own memory",
    options: {
      attn_implementation: [],
      torch_compile: [false],
      torch_compile_backend: [],
      torch_compile_mode: [],
      use_liger_kernel: [false],
      use_liger_loss: [false],
      liger_kernel_config: [],
      activation_checkpointing_kwargs: [],
      gradient_checkpointing_kwargs: [],
      use_gradient_checkpointing: [],
      torch_empty_cache_steps: [],
      optimize_cuda_cache: [false],
      optimize_device_cache: [false],
      auto_find_batch_size: [false],
      pad_to_multiple_of: ["auto"],
      per_device_eval_batch_size: [8],
      eval_accumulation_steps: [],
      full_determinism: [false],
    },
  },
  {
    reason: "Cohort shards by processes and zero_stage, without Accelerate or FSDP",
    options: {
      accelerator_config: [],
      parallelism_config: [],
      average_tokens_across_devices: [true],
      ddp_find_unused_parameters: [],
      ddp_bucket_cap_mb: [],
      ddp_broadcast_buffers: [],
      ddp_static_graph: [],
      ddp_backend: [],
      ignore_bias_buffers: [false],
      fsdp: [false],
      fsdp_config: [],
      local_rank: [-1],
      log_on_each_node: [true],
      log_level_replica: ["warning"],
      save_on_each_node: [false],
      eval_use_gather_object: [false],
    },
  },
  {
    reason: "Cohort reads rows itself, keeps every column, and takes their order from seed",
    options: {
      data_seed: [],
      dataset_streaming: [false],
      dataloader_drop_last: [false, true],
      dataloader_num_workers: [0],
      dataloader_pin_memory: [true],
      dataloader_persistent_workers: [false],
      dataloader_prefetch_factor: [],
      dataloader_multiprocessing_context: [],
      dataloader_in_order: [true],
      remove_unused_columns: [false],
      label_names: [],
      train_sampling_strategy: ["random"],
      length_column_name: ["length"],
    },
  },
  {
    reason: "metrics go to the terminal, to metrics.jsonl and to the trackers in report_to",
    options: {
      trackio_space_id: [],
      trackio_bucket_id: [],
      trackio_static_space_id: [],
      logging_nan_inf_filter: [true],
      include_num_input_tokens_seen: [false],
      log_level: ["passive"],
      log_multimodal: [true],
      log_unique_prompts: [false],
      disable_tqdm: [false],
      debug: [],
      skip_memory_metrics: [true],
    },
  },
  {
    reason: "Cohort uploads nothing, and downloads with the token in HF_TOKEN",
    options: {
      push_to_hub: [false],
      hub_token: [],
      hub_private_repo: [],
      hub_model_id: [],
      hub_strategy: ["every_save"],
      hub_always_push: [false],
      hub_revision: [],
      hub_model_revision: ["main"],
      overwrite_hub_revision: [false],
      push_to_hub_revision: [false],
      log_completions_hub_repo: [],
    },
  },
  {
    reason: "the command and eval_strategy decide what is run, and evaluation always scores samples",
    options: {
      do_train: [false, true],
      do_eval: [false],
      do_predict: [false],
      benchmarks: [],
      eval_delay: [0],
      prediction_loss_only: [false],
      eval_do_concat_batches: [true],
      include_for_metrics: [],
      batch_eval_metrics: [false],
    },
  },
  {
    reason: "a resumed run continues exactly where it stopped, and no other run writes into a used folder",
    options: {
      ignore_data_skip: [false],
      restore_callback_states_from_checkpoint: [false, true],
      enable_jit_checkpoint: [false, true],
      overwrite_output_dir: [false],
    },
  },
  {
    reason: "no pass is ever padded, and rows are tokenized as they are needed",
    options: {
      padding_free: [false, true],
      pad_token: [],
      eval_packing: [false, true],
      dataset_num_proc: [],
      activation_offloading: [false],
    },
  },
  { reason: "seed decides every draw", options: { random_state: [] } },
  { reason: "all weights are trained unless there is an adapter", options: { full_finetuning: [] } },
  { reason: "Cohort never runs code from a model's folder", options: { trust_remote_code: [false] } },
] as const;

/** The same for options whose other values are errors, because the run would not be the one asked for. */
const REFUSED = [
  {
    reason: "the only optimizer is plain AdamW",
    options: {
      optim: [
        "adamw_torch_fused",
        "adamw_torch",
        "adamw_torch_xla",
        "adamw_torch_npu_fused",
        "adamw_apex_fused",
        "paged_adamw_32bit",
      ],
      optim_args: [],
      optim_target_modules: [],
    },
  },
  {
    reason: "Cohort has no label smoothing or embedding noise",
    options: { label_smoothing_factor: [0], neftune_noise_alpha: [0] },
  },
  { reason: "sampling cannot be constrained to a pattern", options: { vllm_structured_outputs_regex: [] } },
  { reason: "the model is set by model, model_revision and dtype alone", options: { model_init_kwargs: [] } },
  {
    reason: "load_in_4bit is always NF4, and there is no 8-bit or LoftQ form",
    options: {
      load_in_8bit: [false],
      bnb_4bit_quant_type: ["nf4"],
      bnb_4bit_quant_storage: [],
      loftq_config: [],
    },
  },
  {
    reason: "an adapter is plain LoRA on the layers' linear modules and experts",
    options: { use_dora: [false], lora_modules_to_save: [], lora_task_type: ["CAUSAL_LM"] },
  },
  {
    reason: "a template comes from the file that chat_template_path names",
    options: { chat_template: [] },
  },
  {
    reason: "Cohort prepares the rows itself: a long one keeps its start, and packs hold whole rows",
    options: { dataset_kwargs: [], truncation_mode: ["keep_start"], packing_strategy: ["bfd"] },
  },
  {
    reason: "data sets are mixed by listing them in data, as NAME:CONFIG:SPLIT",
    options: { datasets: [], dataset_mixture: [] },
  },
  { reason: "a reward model is given as reward model:NAME", options: { reward_model_name_or_path: [] } },
] as const;

type KeysOfEach<Union> = Union extends unknown ? keyof Union : never;
export type TrlOnlyName = KeysOfEach<(typeof IGNORED | typeof REFUSED)[number]["options"]>;

export interface TrlOnlyGroup {
  reason: string;
  options: Record<string, readonly unknown[]>;
}

export const ignoredGroups: readonly TrlOnlyGroup[] = IGNORED;
export const refusedGroups: readonly TrlOnlyGroup[] = REFUSED;

const groupOf = new Map(
  [...ignoredGroups, ...refusedGroups].flatMap((group) => Object.keys(group.options).map((name) => [name, group])),
);

export const trlOnlyNames = [...groupOf.keys()];
export const TRL_ONLY_LISTS: readonly string[] = [
  "label_names",
  "include_for_metrics",
  "fsdp",
  "debug",
  "lora_modules_to_save",
];

const SMALLER_ADAMW = /^(paged_)?adamw_((torch_|bnb_)?[48]bit|anyprecision)$/;
const HARMLESS_LOADING_KEY = /^((torch_)?dtype|attn_implementation|device_map|use_cache|trust_remote_code|token)$/;

function asksForNothing(value: unknown, silent: readonly unknown[]): boolean {
  if (Array.isArray(value)) return value.every((item) => readNull(item) === null);
  if (readNull(value) === null || value === "" || (isRecord(value) && Object.keys(value).length === 0)) return true;
  return [value, readNumber(value), readBoolean(value)].some((reading) => silent.includes(reading));
}

/** Values of a refused option that differ from what we do only in memory or speed. */
function isTolerated(name: string, value: unknown): boolean {
  if (name === "optim") return typeof value === "string" && SMALLER_ADAMW.test(value);
  if (name !== "model_init_kwargs") return false;
  const kwargs = readJson(value);
  return isRecord(kwargs) && Object.keys(kwargs).every((key) => HARMLESS_LOADING_KEY.test(key));
}

/** The notice for an option that only TRL has, if it needs one. Values can be secrets, so notices never show them. */
export function judgeTrlOnly(name: string, setting: Setting): string | undefined {
  const group = groupOf.get(name);
  if (group === undefined || asksForNothing(setting.value, group.options[name] ?? [])) return undefined;
  if (ignoredGroups.includes(group) || isTolerated(name, setting.value)) {
    return `${label(setting)} is ignored: ${group.reason}`;
  }
  const value = readJson(setting.value);
  const given = isRecord(value) ? `an object with ${Object.keys(value).join(", ")}` : show(setting.value);
  throw badOption(`${label(setting)}: ${given} is not supported, as ${group.reason}; remove the option`);
}
