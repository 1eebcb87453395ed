// Several processes against one, through the command, over Gloo.
import { readdirSync } from "node:fs";
import { rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { fixture, readJson } from "../support/models.js";
import { command, flagsOf, residue, resultsIn, run, SMALL_RUN } from "../support/runs.js";
import { scratchFolder } from "../support/scratch.js";
import { distance, readTensors, sameWeights } from "../support/tensors.js";

/** Some prompts always score 0, so some steps have little to train on and some nothing. */
const patchy = (input) => (input.prompt.length % 3 === 0 ? 0 : input.completionIds.reduce((a, b) => a + b) % 5);
const GLOBAL_BATCH = 12;
const BASE = { max_steps: 4, weight_decay: 0.1, max_tokens_per_pass: 40, log_completions: true, max_grad_norm: 0.3 };

const tensorsOf = (folder) => readTensors(join(folder, "model.safetensors"));
const idsOf = ({ completions }) => completions().map(({ completion_ids: ids }) => ids);

async function onRanks({
  reward = patchy,
  source = `export default ${reward}`,
  batch = GLOBAL_BATCH,
  words = [],
  ...options
}) {
  const file = join(await scratchFolder(), "patchy.js");
  await writeFile(file, source);
  const folder = options.output_dir ?? (await scratchFolder());
  const trainers = options.processes - (options.sampler_processes ?? 0);
  const all = { ...SMALL_RUN, ...BASE, threads: 1, per_device_train_batch_size: batch / trainers, ...options };
  const { status, stdout, stderr } = await command([
    ...words,
    ...flagsOf({ ...all, reward: file, output_dir: folder }),
  ]);
  expect(status, stderr).toBe(0);
  return { ...resultsIn(folder), stdout };
}

const alone = (options = {}) => run({ ...BASE, reward: patchy, per_device_train_batch_size: GLOBAL_BATCH, ...options });

function expectSameWeights(actual, expected, start = SMALL_RUN.model) {
  const wanted = tensorsOf(expected.folder);
  expect(distance(wanted, tensorsOf(actual.folder)) / distance(wanted, tensorsOf(start))).toBeLessThan(1e-3);
}

function expectSameRun(actual, expected, start = undefined) {
  expect(idsOf(actual)).toEqual(idsOf(expected));
  expectSameWeights(actual, expected, start);
  for (const [index, { step_time, ...line }] of expected.metrics().entries()) {
    for (const [name, value] of Object.entries(line))
      expect(actual.metrics()[index][name] ?? 0, name).toBeCloseTo(value ?? 0, 3);
  }
}

describe.for([0, 1, 2, 3])("at stage %i", (zero_stage) => {
  it.for([1, 2, 3])("%i processes give the samples and weights of one, and hold their share", async (processes) => {
    const expected = await alone({ beta: 0.1 });
    const actual = await onRanks({ processes, zero_stage, beta: 0.1 });
    expectSameRun(actual, expected);
    expect(actual.stdout.match(/saved the model/g)).toHaveLength(1);
    const [whole, held] = [expected, actual].map(({ folder }) => readJson(folder, "memory.json"));
    for (const [part, shardedFrom] of Object.entries({ moments: 1, gradients: 2, weights: 3, reference: 3 })) {
      expect(held[part] / whole[part], part).toBeCloseTo(zero_stage >= shardedFrom ? 1 / processes : 1, 1);
    }
  });

  it("2 processes train recurrent layers and experts as one does", async () => {
    const model = fixture("models/qwen3_5_moe_text");
    const options = { model, beta: 0.1, adam_epsilon: 1e-6, max_steps: 2, router_aux_loss_coef: 0.1 };
    // As in TRL, the balancing loss is pooled over each process's micro-batch.
    const expected = await alone({ ...options, per_device_train_batch_size: 6, gradient_accumulation_steps: 2 });
    const actual = await onRanks({ ...options, processes: 2, zero_stage, ds3_gather_for_generation: false });
    expect(idsOf(actual)).toEqual(idsOf(expected));
    expectSameWeights(actual, expected, model);
  });

  it("PPO on 2 processes, or 2 and a sampler, has the weights of one", async () => {
    const ppo = {
      algorithm: "ppo",
      max_steps: 2,
      ppo_epochs: 2,
      kl_penalty: zero_stage % 2 ? "full" : "kl",
      ratio_threshold: 1.02,
    };
    const sizes = (trainers) => ({ batch_size: GLOBAL_BATCH / trainers, mini_batch_size: 6 / trainers });
    const samplers =
      zero_stage === 2
        ? { processes: 3, sampler_processes: 1, vllm_importance_sampling_correction: false }
        : { processes: 2 };
    const expected = await alone({ ...ppo, ...sizes(1) });
    const actual = await onRanks({ ...ppo, ...sizes(2), ...samplers, zero_stage, offload: zero_stage === 1 });
    expectSameRun(actual, expected);
    const [wanted, head] = [expected, actual].map(({ folder }) =>
      readTensors(join(folder, "value_head/value_head.safetensors")),
    );
    expect(distance(wanted, head)).toBeLessThan(1e-4);
  });

  it("offloading changes nothing, and nor do ranks with nothing to train on", async () => {
    // Only one group has a signal, and its two completions cannot occupy three ranks.
    const patchy = (input) => (input.prompt === "Q" ? input.completionIds.reduce((a, b) => a + b) : 0);
    const options = { reward: patchy, num_generations: 2, shuffle_dataset: false };
    const expected = await alone(options);
    expect(expected.metrics().map(({ grad_norm: norm }) => norm > 0)).toEqual([true, false, true, false]);
    expectSameRun(await onRanks({ ...options, processes: 3, zero_stage, offload: true }), expected);
  });
});

it("samples in lockstep from shards, with recomputation, a moving reference and several iterations", async () => {
  const model = fixture("models/gpt2");
  const options = {
    model,
    // GPT-2's key bias has no gradient but rounding noise, which Adam's usual epsilon would turn into whole steps.
    adam_epsilon: 1e-6,
    beta: 0.2,
    sync_ref_model: true,
    ref_model_sync_steps: 1,
    num_iterations: 2,
    top_entropy_quantile: 0.6,
  };
  const sharded = {
    processes: 2,
    zero_stage: 3,
    ds3_gather_for_generation: false,
    gradient_checkpointing: true,
    max_decode_rows: 3,
  };
  expectSameRun(
    await onRanks({ ...options, ...sharded, max_completion_length: 40 }),
    await alone({ ...options, max_completion_length: 40 }),
    model,
  );
});

it.for([{ model: fixture("quantized/plain"), load_in_4bit: true }, { model: fixture("quantized/fp8") }])(
  "trains an adapter on the shards of a quantised base as one process does: %#",
  async (base) => {
    const options = { ...base, lora_r: 2, max_steps: 2 };
    const [one, two] = [await alone(options), await onRanks({ ...options, processes: 2, zero_stage: 3 })];
    expect(idsOf(two)).toEqual(idsOf(one));
    for (const [step, { grad_norm }] of one.metrics().entries())
      expect(two.metrics()[step].grad_norm / grad_norm).toBeCloseTo(1, 3);
  },
);

it("spreads 28 completions of one prompt over 7 ranks, and a group reward still sees them all", async () => {
  const scoreGroup = (inputs) =>
    inputs.map(({ completionIds }) => inputs.filter((other) => other.completionIds[0] < completionIds[0]).length);
  const source = `export const group = true; export default ${scoreGroup}`;
  const options = { num_generations: 28, max_steps: 2 };
  const expected = await alone({ ...options, reward: { name: "patchy", scoreGroup }, per_device_train_batch_size: 28 });
  expectSameRun(await onRanks({ ...options, source, batch: 28, processes: 7, zero_stage: 2 }), expected);
});

it("resumes under another process count and stage", async () => {
  const options = { save_steps: 2, num_iterations: 3, beta: 0.1 };
  const first = await onRanks({ ...options, processes: 3, zero_stage: 3 });
  const resumed = await onRanks({
    ...options,
    processes: 2,
    zero_stage: 1,
    resume_from_checkpoint: join(first.folder, "checkpoint-2"),
  });
  expect(resumed.metrics().map(({ step }) => step)).toEqual([3, 4]);
  expectSameWeights(resumed, await alone(options));
});

it("evaluates on several ranks as on one", async () => {
  const [one, three] = [
    await onRanks({ words: ["eval"], processes: 1 }),
    await onRanks({ words: ["eval"], processes: 3, zero_stage: 3 }),
  ];
  expect(idsOf(three)).toEqual(idsOf(one));
  expect(readJson(three.folder, "evaluation.json").reward).toBe(readJson(one.folder, "evaluation.json").reward);
});

describe("dedicated samplers", () => {
  const GAP = "sampling/sampling_logp_difference/max";

  it("with no staleness give the run of one process", async () => {
    const options = { reward: residue, eval_data: SMALL_RUN.data, dynamic_sampling: true };
    const actual = await onRanks({ ...options, processes: 4, sampler_processes: 2, zero_stage: 3 });
    const expected = await alone({
      ...options,
      reward: { name: "patchy", scoreGroup: (inputs) => inputs.map(residue) },
    });
    expectSameRun(actual, expected);
    for (const line of actual.metrics().slice(1)) expect(line[GAP]).toBeLessThan(1e-4);
  });

  it.for([{}, { algorithm: "ppo", batch_size: GLOBAL_BATCH, mini_batch_size: 6 }])(
    "a step ahead sample from the weights of the step before, and resume bit for bit: %j",
    async (algorithm) => {
      const ahead = { processes: 2, sampler_processes: 1, max_staleness: 1, save_steps: 2 };
      const options = { reward: residue, ...ahead, ...algorithm };
      const whole = await onRanks(options);
      const frozen = await alone({ reward: residue, learning_rate: 0, ...algorithm });
      const [actualIds, frozenIds] = [whole, frozen].map(idsOf);
      expect(actualIds.slice(0, 2 * GLOBAL_BATCH)).toEqual(frozenIds.slice(0, 2 * GLOBAL_BATCH));
      expect(actualIds.slice(2 * GLOBAL_BATCH)).not.toEqual(frozenIds.slice(2 * GLOBAL_BATCH));
      expect(whole.metrics().map((line) => line[GAP] > 1e-3)).toEqual([false, true, true, true]);

      const weights = whole.weights();
      for (const name of ["checkpoint-4", "finished.json", "model.safetensors"])
        await rm(join(whole.folder, name), { recursive: true });
      const resumed = await onRanks({ ...options, output_dir: whole.folder, resume_from_checkpoint: true });
      expect(sameWeights(resumed.weights(), weights)).toBe(true);
      expect(idsOf(resumed)).toEqual(actualIds);
      expect(readdirSync(whole.folder)).toContain("checkpoint-4");
    },
  );
});

it("trains in bf16 on shards as it does on one process", async () => {
  const options = { dtype: "bfloat16", max_steps: 1, reward: residue };
  const [one, two] = [
    await onRanks({ ...options, processes: 1 }),
    await onRanks({ ...options, processes: 2, zero_stage: 3 }),
  ];
  expect(idsOf(two)).toEqual(idsOf(one));
  expect(two.metrics()[0].grad_norm / one.metrics()[0].grad_norm).toBeCloseTo(1, 1);
  const held = readJson(two.folder, "memory.json");
  expect(held.masters).toBe(2 * held.weights);
});
