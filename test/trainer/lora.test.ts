// Whole runs that train an adapter.
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { loadPolicy } from "../../lib/index.js";
import { fixture, readJson } from "../support/models.js";
import { command, flagsOf, run, SMALL_RUN } from "../support/runs.js";
import { scratchFolder } from "../support/scratch.js";
import { distance, largestGap, readTensors, sameWeights } from "../support/tensors.js";

const LORA = {
  lora_r: 4,
  lora_target_modules: ["q_proj,v_proj", "down_proj"],
  lora_bias: "lora_only",
  lora_dropout: 0.1,
  beta: 0.1,
  learning_rate: 0.01,
  adam_epsilon: 1e-6,
  // A hash. Under a reward that ties, only rounding would move the adapter.
  reward: "bench/peer/reward.ts",
  save_steps: 2,
};
const adapterIn = (...folder) => join(...folder, "adapter_model.safetensors");

describe.for([0, 1, 2, 3])("at stage %i", (zero_stage) => {
  it("two processes train the adapter of one, and merge it alike", async () => {
    const [expected, folder] = [await run({ ...LORA, merge_lora: true }), await scratchFolder()];
    const ranks = { processes: 2, threads: 1, per_device_train_batch_size: 4, zero_stage, offload: zero_stage === 2 };
    const { status, stderr } = await command(
      flagsOf({ ...SMALL_RUN, ...LORA, ...ranks, merge_lora: true, output_dir: folder }),
    );
    expect(status, stderr).toBe(0);
    for (const file of ["adapter_model.safetensors", "merged/model.safetensors"]) {
      expect(distance(readTensors(join(expected.folder, file)), readTensors(join(folder, file))), file).toBeLessThan(
        1e-3,
      );
    }
    const [whole, held] = [expected.folder, folder].map((path) => readJson(path, "memory.json"));
    expect(held.base / whole.base).toBeCloseTo(zero_stage === 3 ? 0.5 : 1, 1);
  });
});

it("dedicated samplers get the adapter after each step", async () => {
  const [expected, folder] = [await run(LORA), await scratchFolder()];
  const ranks = { processes: 2, sampler_processes: 1, threads: 1, vllm_importance_sampling_correction: false };
  const { status, stderr } = await command(flagsOf({ ...SMALL_RUN, ...LORA, ...ranks, output_dir: folder }));
  expect(status, stderr).toBe(0);
  expect(distance(readTensors(adapterIn(expected.folder)), readTensors(adapterIn(folder)))).toBeLessThan(1e-3);
});

it("resumes bit for bit, and refuses other settings or another base", async () => {
  const whole = await run(LORA);
  const resume_from_checkpoint = join(whole.folder, "checkpoint-2");
  expect(readdirSync(resume_from_checkpoint)).not.toContain("model.safetensors");
  const resumed = await run({ ...LORA, resume_from_checkpoint });
  expect(sameWeights(readFileSync(adapterIn(resumed.folder)), readFileSync(adapterIn(whole.folder)))).toBe(true);
  await expect(run({ ...LORA, resume_from_checkpoint, lora_r: 2 })).rejects.toThrow(/lora_r was 4 and is now 2/);
  await expect(run({ ...LORA, resume_from_checkpoint, disable_dropout: true })).rejects.toThrow(/dropout/);
  const other = await run({ max_steps: 1 });
  await expect(run({ ...LORA, resume_from_checkpoint, model: other.folder })).rejects.toThrow(/base of the adapter/);
});

it("writes an adapter and a merged model that agree", async () => {
  // The merge is asked for only once the run has finished.
  const { folder } = await run({
    ...LORA,
    merge_lora: true,
    resume_from_checkpoint: true,
    output_dir: (await run(LORA)).folder,
  });
  expect(readJson(folder, "adapter_config.json")).toMatchObject({
    r: 4,
    lora_alpha: 32,
    target_modules: ["q_proj", "v_proj", "down_proj"],
  });
  const logprobs = [];
  for (const model of [folder, join(folder, "merged"), SMALL_RUN.model]) {
    await using policy = await loadPolicy(model, { dtype: "float32" });
    logprobs.push(...(await policy.logprobs([{ prompt: "Hi", tokens: [5, 6, 7] }])));
  }
  expect(largestGap(logprobs[0], logprobs[1])).toBeLessThan(1e-4);
  expect(largestGap(logprobs[0], logprobs[2])).toBeGreaterThan(0.01);
});

it("merges into the values of the base's file, which bfloat16 would round", async () => {
  const { folder } = await run({
    ...LORA,
    dtype: "bfloat16",
    learning_rate: 1e-6,
    max_steps: 1,

    merge_lora: true,
  });
  const [base, merged] = [SMALL_RUN.model, join(folder, "merged")].map((path) =>
    readTensors(join(path, "model.safetensors")),
  );
  for (const [name, values] of Object.entries(base)) {
    const gap = largestGap(values, merged[name]);
    expect(gap, name).toBeLessThan(1e-5);
    expect(gap > 0, name).toBe(/(q|v|down)_proj/.test(name));
  }
});

it("refuses to resume without the saved adapter that gave the run its scale", async () => {
  const options = { lora_r: 3, lora_bias: "lora_only" };
  const { folder } = await run({ ...options, lora_adapter: fixture("lora/qwen2") });
  await expect(run({ ...options, resume_from_checkpoint: join(folder, "checkpoint-3") })).rejects.toThrow(
    /alpha was 5 and is now 8/,
  );
});

it("measures the KL of a saved adapter from that adapter, and of a new one from the base", async () => {
  for (const options of [{ model: fixture("lora/qwen2") }, { lora_r: 2 }]) {
    const kl = (await run({ ...options, beta: 0.1, learning_rate: 1e-4 })).metrics().map((line) => line.kl);
    expect(kl[0]).toBeLessThan(1e-9);
    expect(kl[2] > 1e-9 && kl[2] < 0.01, String(kl)).toBe(true);
  }
});

it("takes the defaults of TRL's scripts with use_peft, and has no adapter without it", async () => {
  const settings = readJson((await run({ use_peft: true, max_steps: 1 })).folder, "adapter_config.json");
  expect(settings).toMatchObject({ r: 16, lora_alpha: 32, lora_dropout: 0.05, target_modules: ["q_proj", "v_proj"] });
  const off = await run({ use_peft: false, lora_r: 4, max_steps: 1 });
  expect(readdirSync(off.folder)).toContain("model.safetensors");
  expect(off.notices).toEqual([expect.stringContaining("lora_r")]);
  await expect(run({ merge_lora: true })).rejects.toThrow(/--merge-lora needs an adapter/);
  await expect(run({ ...LORA, sync_ref_model: true })).rejects.toThrow(/--sync-ref-model/);
});
