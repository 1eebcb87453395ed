import { homedir } from "node:os";
import fc from "fast-check";
import { describe, expect, it } from "vitest";
import { CohortError } from "../../lib/common/errors.js";
import { folds } from "../../lib/config/folded-options.js";
import { optionNames } from "../../lib/config/schema.js";
import type { TrainOptions } from "../../lib/config/train-options.js";
import { trlOnlyNames } from "../../lib/config/trl-only.js";
import { runConfigJson } from "../../lib/runs/run-config.js";
import { resolveConfig } from "../../lib/trainer/config.js";
import { refusal, resolve } from "./resolving.js";

type Values = Record<string, unknown>;
const TOKEN = `hf_${"x".repeat(34)}`;

describe("precedence", () => {
  it("goes flag, file, algorithm's default, TRL's default", () => {
    const { config } = resolve({ seed: 1, top_k: undefined }, { seed: 2, top_k: 5, algorithm: "rloo", beta: 0.1 });
    expect(config).toMatchObject({ seed: 1, top_k: 5, beta: 0.1, num_generations: 2, epsilon: 0.2 });
  });

  it("lets a higher layer unset a value, or replace one that would be refused", () => {
    const file = { min_p: 0.1, lr_scheduler_type: "polynomial", optim: "sgd" };
    const { config } = resolve({ min_p: null, lr_scheduler_type: "cosine", optim: "adamw_torch" }, file);
    expect(config).toMatchObject({ min_p: null, lr_scheduler_type: "cosine" });
  });

  it("takes the size of a sampled batch from the higher layer", () => {
    expect(resolve({ steps_per_generation: 2 }, { generation_batch_size: 64 }).config.generation_batch_size).toBe(16);
    expect(resolve({ generation_batch_size: 64 }, { steps_per_generation: 2 }).config.steps_per_generation).toBe(8);
  });

  it("shares no default between configs", () => {
    resolve().config.stop_strings.push("x");
    expect(resolve().config.stop_strings).toEqual([]);
  });

  it("gives no name to two options", () => {
    const names = [...optionNames, ...folds.keys(), ...trlOnlyNames];
    expect(new Set(names).size).toBe(names.length);
  });
});

describe("values", () => {
  it.each<[Values, Values]>([
    [
      { learning_rate: " 5e-7", max_steps: "1_000", chat: "Yes" },
      { learning_rate: 5e-7, max_steps: 1000, chat: true },
    ],
    [
      { top_k: null, max_grad_norm: "None", save_strategy: false },
      { top_k: 0, max_grad_norm: 0, save_strategy: "no" },
    ],
    [
      { top_k: "-1", scale_rewards: "False" },
      { top_k: 0, scale_rewards: "none" },
    ],
    [
      { system_prompt: "None", stop_strings: "[1]" },
      { system_prompt: "None", stop_strings: ["[1]"] },
    ],
    [
      { reward_weights: "[2]", resume_from_checkpoint: "1" },
      { reward_weights: [2], resume_from_checkpoint: "1" },
    ],
    [
      { output_dir: "~/run", data: "~x" },
      { output_dir: `${homedir()}/run`, data: "~x" },
    ],
    [
      { modelNameOrPath: "a/b", adamBeta1: 0.5, "Top-P": 0.9 },
      { model: "a/b", adam_beta1: 0.5, top_p: 0.9 },
    ],
    [
      { epsilon: 0.1, num_generations: 4, logging_steps: 3 },
      { epsilon_high: 0.1, num_generations_eval: 4, eval_steps: 3 },
    ],
    [
      { bf16: true, use_cpu: "true" },
      { dtype: "bfloat16", device: "cpu" },
    ],
    [
      { bf16: false, use_cpu: false },
      { dtype: "float32", device: "auto" },
    ],
    [{ warmup_ratio: 0.1, warmup_steps: 0 }, { warmup_steps: 0.1 }],
    [{ warmup_ratio: 0.1, warmup_steps: 5 }, { warmup_steps: 5 }],
    [{ activation_checkpointing: false, gradient_checkpointing: true }, { gradient_checkpointing: false }],
    [
      { generation_kwargs: '{"max_new_tokens": 9, "top_k": 4}', top_k: 2 },
      { max_completion_length: 9, top_k: 4 },
    ],
  ])("reads %j", (given, expected) => {
    expect(resolve(given).config).toMatchObject(expected);
  });

  it("reads a choice in any case", () => {
    expect(resolve({ algorithm: "RLOO", device: " CPU " }).config).toMatchObject({ num_generations: 2, device: "cpu" });
  });

  it("folds within a layer, so that a flag still beats a file", () => {
    expect(resolve({ bf16: true }, { dtype: "auto" }).config.dtype).toBe("bfloat16");
    expect(resolve({ top_k: 2 }, { generation_kwargs: { top_k: 4 } }).config.top_k).toBe(2);
  });

  it("keeps rows and rewards that a program passes, without reading them", () => {
    async function* stream() {
      yield { prompt: "a" };
    }
    const rewards = [() => 1, { name: "rank", scoreGroup: () => [] }, "math"];
    const given = { data: [{ prompt: "a" }], evalData: stream(), rewards, scaleRewards: false } satisfies TrainOptions;
    const { config } = resolve(given);
    expect(config.data).toBe(given.data);
    expect(config.eval_data).toBe(given.evalData);
    for (const [index, reward] of rewards.entries()) expect(config.reward[index]).toBe(reward);
  });
});

describe("errors", () => {
  const circular: Values = {};
  circular.self = circular;

  it.each<[Values, string]>([
    [{ numGenerations: 2.5 }, "numGenerations (flags): expected a whole number (at least 1), got 2.5"],
    [{ top_p: "0,9" }, 'top_p (flags): expected a number (above 0 and at most 1), got "0,9"'],
    [{ beta: Number.NaN }, "got NaN"],
    [{ beta: "Infinity" }, 'got "Infinity"'],
    [{ beta: "1e999" }, 'got "1e999"'],
    [{ beta: "" }, 'got ""'],
    [{ seed: "9007199254740993" }, "seed (flags): expected a whole number"],
    [{ max_completion_length: null }, "got null"],
    [{ loss_type: "exo" }, "expected one of dapo, grpo, bnpo, dr_grpo, cispo, sapo, luspo, vespo"],
    [{ system_prompt: 12 }, "got 12; put it in quotes"],
    [{ data: ["a.jsonl", { prompt: "a" }] }, "expected files, folders, globs or hub data sets"],
    [{ reward: { name: "math" } }, "reward (flags): expected names"],
    [{ stop_strings: [""] }, "non-empty"],
    [{ chat_template_kwargs: "{thinking: no}" }, "expected a JSON object"],
    [{ chat_template_kwargs: circular }, "expected a JSON object"],
    [{ chat_template_kwargs: `{"a":${"[".repeat(20_000)}${"]".repeat(20_000)}}` }, "expected a JSON object"],
    [{ algorithm: "rloo", reward_clip_range: [1, -1] }, "the lower one first"],
    [{ warmup_ratio: 1 }, "warmup_ratio (flags): expected a number (at least 0 and below 1)"],
    [{ generation_kwargs: { num_beams: 4 } }, "generation_kwargs.num_beams (flags): the sampler has only temperature,"],
    [{ generation_kwargs: { top_p: 2 } }, "generation_kwargs.top_p (flags): expected"],
    [{ top_k: 1, topK: 2 }, "top_k and topK (flags) are the same option"],
    [{ lerning_rate: 1 }, "unknown option lerning_rate (flags); did you mean learning_rate?"],
    [{ numGeneration: 1 }, "did you mean numGenerations?"],
    [{ epochs: 1 }, "did you mean num_train_epochs?"],
    [{ constructor: 1 }, "unknown option constructor"],
    [{ format_version: 2 }, "expected 1, got 2"],
    [{ optim: "adafactor" }, 'optim (flags): "adafactor" is not supported'],
    [{ neftune_noise_alpha: 5 }, "is not supported"],
    [{ label_smoothing_factor: "0.1" }, "is not supported"],
    [{ model_init_kwargs: { revision: "v2" } }, "an object with revision is not supported"],
    [{ num_generations: 3 }, "= 8 completions must be a multiple of num_generations 3 (flags)"],
    [{ temperature: 0 }, "training needs a temperature above 0"],
    [{ reward_weights: [1, 2] }, "one weight for each reward (1), got 2"],
    [{ sync_ref_model: true }, "set beta above 0"],
    [{ use_adaptive_entropy: true, entropy_coef_min: 2 }, "must not be above entropy_coef_max 1 (default)"],
    [{ eval_strategy: "steps" }, "give --eval-data"],
    [{ eval_on_start: true }, "eval_on_start true (flags) needs rows"],
    [{ lr_scheduler_type: "cosine_with_min_lr" }, "needs either min_lr or min_lr_rate"],
    [
      { lr_scheduler_type: "cosine_with_min_lr", lr_scheduler_kwargs: { min_lr: 1 } },
      "must not be above learning_rate",
    ],
    [{ lr_scheduler_kwargs: { num_cycles: 2 } }, "min_lr"],
  ])("case %#: $1", async (given, message) => {
    expect(await refusal(() => resolve(given))).toContain(message);
  });

  it("names every missing option at once", async () => {
    expect(await refusal(() => resolveConfig("train", []))).toMatch(/--model .*--data .*--reward /);
  });

  it("meets any value with a config that can be saved or with a BAD_OPTION error", () => {
    const names = fc.constantFrom(...optionNames, ...folds.keys(), "optim", "model_init_kwargs", "report_to");
    const anything = fc.anything({ withBigInt: true, withDate: true, withMap: true, withNullPrototype: true });
    const property = fc.property(names, anything, fc.boolean(), (name, value, replayed) => {
      try {
        runConfigJson(resolve({ [name]: value, format_version: replayed ? 1 : undefined }).config);
      } catch (error) {
        expect(error).toBeInstanceOf(CohortError);
      }
    });
    fc.assert(property, { seed: 1, numRuns: 3000 });
  });
});

describe("configs of other trainers", () => {
  const alone = (values: Values) => resolveConfig("train", [{ source: "file", values }]);

  it("maps their names", () => {
    const { config, notices } = alone({
      model_name: "a/b",
      dataset_name: "c/d",
      data: null,
      dataset_config: "main",
      dataset_prompt_column: "problem",
      reward_funcs: ["accuracy", "format", "mine.js", "org/judge-0.5B"],
      num_processes: 2,
      lora_rank: 8,
      fast_inference: true,
      dtype: null,
    });
    expect(config).toMatchObject({
      model: "a/b",
      data: "c/d",
      prompt_column: "problem",
      chat: true,
      answer_column: "answer|solution",
      reward: ["math", "format", "mine.js", "model:org/judge-0.5B"],
      processes: 2,
      lora_r: 8,
    });
    expect(notices).toEqual([expect.stringContaining("format is Cohort's reward of that name")]);
  });

  it("lists all their problems at once", async () => {
    const values = {
      dataset_name: "c/d",
      reward_funcs: ["accuracy", "tag_count", "cosine"],
      cosine_max_len: 1000,
      load_in_8bit: true,
      optim: "lion_8bit",
      lr_scheduler_type: "polynomial",
      num_generations: 6,
      eval_steps: "often",
    };
    const [first, ...lines] = (await refusal(() => alone(values))).split("\n");
    expect(first).toBe("8 problems with the options:");
    const causes = ["cosine_max_len", "load_in_8bit", "lion_8bit", '"tag_count" or "cosine"', "polynomial", "often"];
    expect(lines).toEqual(
      [...causes, "missing --model", "num_generations 6"].map((cause) => expect.stringContaining(cause)),
    );
  });

  it.each<Values>([
    { per_device_train_batch_size: "x", num_generations: 3 },
    { reward: 5, reward_weights: [1, 2] },
    { model: 5 },
    { eval_data: 5, eval_strategy: "steps" },
  ])("adds no problem that only follows from another, in %j", async (given) => {
    expect(await refusal(() => resolve(given))).not.toContain("\n");
  });
});

describe("held-out rows", () => {
  it("come from the test split of a hub data set, if the run evaluates", () => {
    expect(resolve({ data: "a/b" }).config.eval_data).toBe(null);
    for (const wish of [{ eval_strategy: "epoch" }, { eval_on_start: true }, { dataset_test_split: "dev" }])
      expect(resolve({ data: "a/b", ...wish }).config.eval_data).toBe("a/b");
    expect(resolve({ data: "a/b", eval_on_start: true, test_split_size: 5 }).config.eval_data).toBe(null);
  });

  it("have one source", async () => {
    expect(await refusal(() => resolve({ eval_data: "b.jsonl", test_split_size: 0.1 }))).toContain("give only one");
  });

  it("are not split off other rows that the eval command is given", () => {
    const file = { data: "a.jsonl", test_split_size: 0.1 };
    expect(resolve({}, file, "eval").config.test_split_size).toBe(0.1);
    expect(resolve({ data: "b.jsonl" }, file, "eval").config.test_split_size).toBe(null);
  });
});

describe("notices", () => {
  it.each<[Values, string]>([
    [{ vllm_tensor_parallel_size: 2 }, "vllm_tensor_parallel_size (flags) is ignored: Cohort samples"],
    [{ report_to: ["trackio"] }, "metrics.jsonl"],
    [{ optim: "paged_adamw_8bit" }, "plain AdamW"],
    [{ model_init_kwargs: { attn_implementation: "sdpa" } }, "model_init_kwargs (flags) is ignored"],
    [
      { algorithm: "rloo", loss_type: "dapo" },
      'loss_type (flags) is ignored: it has no effect when algorithm is "rloo"',
    ],
    [{ normalize_advantages: true }, 'when algorithm is "grpo"'],
    [{ sapo_temperature_pos: 2 }, 'when loss_type is "dapo"'],
    [{ loss_type: "cispo", epsilon: 0.1 }, 'when loss_type is "cispo"'],
    [{ lr_scheduler_type: "constant", warmup_ratio: 0.1 }, "warmup_ratio (flags) is ignored"],
    [{ eval_steps: 5 }, 'when eval_strategy is "no"'],
    [{ eval_data: "test.jsonl" }, "at the start and at the end"],
    [{ dtype: "float32", bf16: true }, "bf16 (flags) is ignored: dtype overrides it"],
    [{ max_steps: 0 }, "num_train_epochs"],
  ])("gives one for %j", (given, notice) => {
    expect(resolve(given).notices).toEqual([expect.stringContaining(notice)]);
  });

  it("gives none for what happens anyway", () => {
    const given = {
      use_vllm: "False",
      report_to: ["none"],
      optim: "adamw_torch",
      disable_dropout: true,
      do_train: true,
    };
    expect(resolve({ ...given, dtype: "bfloat16", bf16: true }).notices).toEqual([]);
  });

  it("leaves an ignored option of another algorithm out of the config", () => {
    const { config } = resolve({ algorithm: "rloo", loss_type: "cispo", entropy_coef: 0.1 });
    expect(config).toMatchObject({ entropy_coef: 0, epsilon_high: 0.2 });
  });

  it("never shows or keeps a token", async () => {
    const { config, notices } = resolve({ hub_token: "secret", model_init_kwargs: { token: "secret" } });
    expect(notices).toHaveLength(2);
    expect(notices.join() + runConfigJson(config)).not.toContain("secret");
    expect(await refusal(() => resolve({ model_init_kwargs: '{"token": "secret", "x": 1}' }))).not.toContain("secret");
    expect(await refusal(() => resolve({ seed: TOKEN }))).not.toContain(TOKEN);
  });
});

describe("eval", () => {
  it("allows greedy single completions and any batch", () => {
    const { config, notices } = resolve({ temperature: 0, num_generations: 1, generation_batch_size: 3 }, {}, "eval");
    expect(config).toMatchObject({ temperature: 0, num_generations_eval: 1, eval_data: "rows.jsonl" });
    expect(notices).toEqual([]);
  });

  it("takes rows and group size from the higher layer, and within one from the eval option", () => {
    const file = { data: "train", eval_data: "test", num_generations: 8, num_generations_eval: 4 };
    expect(resolve({}, file, "eval").config).toMatchObject({ data: "test", eval_data: "test", num_generations: 4 });
    const { config } = resolve({ data: "other", num_generations: 1 }, file, "eval");
    expect(config).toMatchObject({ data: "other", eval_data: "other", num_generations: 1, num_generations_eval: 1 });
  });

  it("needs only eval_data", () => {
    const values = { model: "m", eval_data: "test", reward: "math" };
    expect(resolveConfig("eval", [{ source: "flags", values }]).config.data).toBe("test");
  });
});
