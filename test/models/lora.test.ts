// Adapters against what PEFT computed for the same files (test/oracles/make_lora.py).
import { readdirSync } from "node:fs";
import { cp, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { loadPolicy } from "../../lib/index.js";
import { writeRandomModel } from "../../lib/models/random-model.js";
import { saveMerged, saveModel } from "../../lib/models/save.js";
import { gradientOf, rowsOf, toleranceFor } from "../support/expected.js";
import { ADAPTERS, fixture, GREEDY, openEngine, readJson } from "../support/models.js";
import { scratchFolder } from "../support/scratch.js";
import { distance, largestGap, partOf, readTensors } from "../support/tensors.js";

const logprobsOf = (rows) => rows.flatMap(({ logprobs }) => [...logprobs]);
const STEP = { step: 1, learningRate: 0.01, beta1: 0.9, beta2: 0.999, epsilon: 1e-8, weightDecay: 0.1, maxGradNorm: 1 };

describe.for(ADAPTERS)("an adapter of $name", ({ folder, base: baseFolder }) => {
  const expected = readJson(folder, "expected.json");
  const rows = rowsOf(expected);
  const gapFromPeft = async (engine) =>
    largestGap(logprobsOf(await engine.score(rows, expected.temperature)), logprobsOf(rows));

  it("has PEFT's log-probs, and its gradient for every tensor", async () => {
    const engine = await openEngine(folder);
    expect(await gapFromPeft(engine)).toBeLessThan(1e-4);
    const [actual, wanted] = [await gradientOf(engine, expected), readTensors(join(folder, "gradients.safetensors"))];
    expect(Object.keys(actual).sort()).toEqual(Object.keys(wanted).sort());
    for (const [tensor, values] of Object.entries(wanted)) {
      expect(distance({ values }, { values: actual[tensor] }) / distance({ values }), tensor).toBeLessThan(
        toleranceFor(tensor),
      );
    }
  });

  it("is what the sampler samples from, also in bf16", async () => {
    for (const [dtype, tolerance] of [
      ["float32", 1e-4],
      ["bfloat16", 0.2],
    ]) {
      const { prompt } = rows.at(-1);
      const sampler = await openEngine(folder, { ignoreEos: true, dtype });
      const sampled = await sampler.sample([{ prompt, size: 1, key: [] }], { ...GREEDY, maxTokens: 12 })[0][0];
      const [scored] = await (await openEngine(folder)).score([{ prompt, tokens: sampled.tokens }], 1);
      expect(largestGap(sampled.logprobs, scored.logprobs)).toBeLessThan(tolerance);
    }
  });

  it("merges into a model with the same log-probs", async () => {
    const [engine, merged] = [await openEngine(folder), await scratchFolder()];
    await saveMerged(engine.model, merged, "float32", (regions) => engine.write("merged", regions));
    expect(readdirSync(merged)).not.toContain("adapter_config.json");
    expect(await gapFromPeft(await openEngine(merged))).toBeLessThan(1e-4);
  });

  it("leaves its base bit-identical, and keeps nothing that it does not save", async () => {
    const engine = await openEngine(folder);
    const base = await (await openEngine(baseFolder, { trains: false })).score(rows, 1);
    await gradientOf(engine, expected);
    await engine.step(STEP);
    expect(await gapFromPeft(engine)).toBeGreaterThan(0.01);
    expect(await engine.score(rows, 1, true)).toEqual(base);

    // A frozen part of a stacked bias that had moved would be lost here.
    const saved = await scratchFolder();
    await saveModel(engine.model, saved, "float32", (regions) => engine.write("weights", regions));
    expect(await (await openEngine(saved)).score(rows, 1)).toEqual(await engine.score(rows, 1));
  });
});

it("starts as PEFT does, and holds gradients and moments for the adapter alone", async () => {
  const engine = await openEngine(fixture("models/qwen3"), { lora: { r: 2, targetModules: ["all-linear"] } });
  for (const [name, values] of Object.entries(await partOf(engine, "weights"))) {
    const largest = Math.max(...values.map(Math.abs)) * Math.sqrt(values.length / 2);
    if (name.includes("lora_B")) expect(largest).toBe(0);
    else expect(largest > 0.8 && largest <= 1, name).toBe(true);
  }
  const held = await engine.reserve();
  expect(held).toMatchObject({ masters: 0, reference: 0, gradients: held.weights, moments: 2 * held.weights });
  expect(held.weights).toBeLessThan(held.base / 5);
});

it("shares one base among the adapters of a process, and keeps them apart", async () => {
  const folder = await scratchFolder();
  const sizes = {
    vocab_size: 40_000,
    hidden_size: 512,
    intermediate_size: 512,
    num_hidden_layers: 1,
    num_attention_heads: 8,
  };
  await writeRandomModel(folder, { model_type: "llama", ...sizes }, ["a", "b"]);
  const baseBytes = 2 * 4 * sizes.vocab_size * sizes.hidden_size;
  const open = (seed) => loadPolicy(folder, { dtype: "float32", lora: { seed } });
  const first = await open(1);
  const before = process.memoryUsage.rss();
  await using second = await open(2);
  await using third = await open(3);
  expect(process.memoryUsage.rss() - before).toBeLessThan(baseBytes / 2);

  const row = { prompt: "a b", tokens: [1, 2] };
  const start = await first.logprobs([row]);
  await first.close();
  await second.forwardBackward([{ ...row, advantage: 1 }]);
  await second.step({ learningRate: 0.01 });
  expect((await second.logprobs([row]))[0][0]).toBeGreaterThan(start[0][0]);
  expect(await third.logprobs([row])).toEqual(start);
});

describe("refusals", () => {
  async function changedAdapter(config) {
    const folder = await scratchFolder();
    await cp(fixture("lora/qwen2"), folder, { recursive: true });
    await writeFile(
      join(folder, "adapter_config.json"),
      JSON.stringify({ ...readJson(folder, "adapter_config.json"), ...config }),
    );
    return folder;
  }

  it.for([
    [{ use_dora: true }, /use_dora is not supported/],
    [{ rank_pattern: { q_proj: 2 } }, /rank_pattern/],
    [{ modules_to_save: ["lm_head"] }, /modules_to_save/],
    [{ init_lora_weights: "pissa_niter_4" }, /init_lora_weights/],
    [{ init_lora_weights: "astra" }, /init_lora_weights "astra" is not supported/],
    [{ init_lora_weights: "of_next_year" }, /init_lora_weights "of_next_year"/],
    [{ kasa_config: { beta: 1 } }, /kasa_config is not supported/],
    [{ use_bdlora: { nblocks: 2 } }, /use_bdlora is not supported/],
    [{ peft_type: "IA3" }, /peft_type/],
    [{ r: 4 }, /has shape \[3,32\], but adapter_config.json on .* calls for \[4,32\]/],
    [{ bias: "none" }, /holds .*base_layer.bias/],
    [{ base_model_name_or_path: "./gone" }, /The base of the adapter .* --lora-adapter/],
    [{ base_model_name_or_path: "test/fixtures/models/gpt2" }, /not a module that can be adapted/],
  ])("of an adapter with %j", async ([config, message]) => {
    await expect(loadPolicy(await changedAdapter(config))).rejects.toThrow(message);
  });

  it("of a pickle", async () => {
    const folder = await changedAdapter({});
    await rm(join(folder, "adapter_model.safetensors"));
    await writeFile(join(folder, "adapter_model.bin"), "");
    await expect(loadPolicy(folder)).rejects.toThrow(/pickle/);
  });

  it.for([
    ["models/qwen2", { targetModules: ["lm_head"] }, /"lm_head" is not a module .* self_attn.q_proj/],
    ["models/qwen2", { targetModules: ["0.self_attn.q_proj"] }, /layers.1.self_attn.q_proj is left out/],
    ["lora/qwen2", { r: 8 }, /--lora-r is 8, but the adapter .* has 3/],
    ["lora/qwen2", { targetModules: ["q_proj"] }, /--lora-target-modules/],
  ])("of %s with %j", async ([model, lora, message]) => {
    await expect(loadPolicy(fixture(model), { lora })).rejects.toThrow(message);
  });

  it("of saving an adapter over a model", async () => {
    await using policy = await loadPolicy(fixture("lora/qwen2"));
    const folder = await scratchFolder();
    await policy.save(folder, { merged: true });
    await expect(policy.save(folder)).rejects.toThrow(/cannot share a folder/);
  });
});
