// Each family against what transformers computed for the same folder (test/oracles/make_models.py, make_real.py).
import { readdirSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { loadPolicy } from "../../lib/index.js";
import { resolveModel } from "../../lib/models/hub/resolve.js";
import { saveModel } from "../../lib/models/save.js";
import { gradientOf, rowsOf, toleranceFor } from "../support/expected.js";
import { changedModel, FAMILIES, fixture, GREEDY, openEngine, readJson } from "../support/models.js";
import { needHub } from "../support/needs.js";
import { scratchFolder } from "../support/scratch.js";
import { distance, largestGap, readTensors } from "../support/tensors.js";

describe.for([...FAMILIES, "llama-bf16"])("%s", (name) => {
  const folder = fixture("models", name);
  const expected = readJson(folder, "expected.json");
  const rows = rowsOf(expected);

  it("gives the same log-probs and entropies", async () => {
    const scores = await (await openEngine(folder)).score(rows, expected.temperature);
    for (const [index, row] of rows.entries()) {
      expect(largestGap(scores[index].logprobs, row.logprobs)).toBeLessThan(1e-4);
      expect(largestGap(scores[index].entropies, row.entropies)).toBeLessThan(1e-4);
    }
  });

  it("gives the same greedy tokens", async () => {
    const engine = await openEngine(folder, { ignoreEos: true });
    const groups = expected.greedy.map(({ prompt }) => ({ prompt: Int32Array.from(prompt), size: 1, key: [] }));
    const sampled = await Promise.all(engine.sample(groups, { ...GREEDY, maxTokens: 24 }).flat());
    expect(sampled.map(({ tokens }) => [...tokens])).toEqual(expected.greedy.map(({ tokens }) => tokens));
  });

  it.runIf(name !== "llama-bf16")("gives the same gradient for every tensor", async () => {
    const actual = await gradientOf(await openEngine(folder), expected);
    const wanted = readTensors(join(folder, "gradients.safetensors"));
    expect(Object.keys(actual).sort()).toEqual(Object.keys(wanted).sort());
    for (const [tensor, values] of Object.entries(wanted)) {
      expect(distance({ values }, { values: actual[tensor] }) / distance({ values }), tensor).toBeLessThan(
        toleranceFor(tensor),
      );
    }
  });

  it.for(expected.variants ?? [])("gives the same log-probs with the $name config", async ({ config, logprobs }) => {
    const scores = await (await openEngine(await changedModel(name, config))).score(rows, expected.temperature);
    expect(
      largestGap(
        scores.flatMap((row) => [...row.logprobs]),
        logprobs.flat(2),
      ),
    ).toBeLessThan(1e-4);
  });

  it.runIf(name !== "llama-bf16")("saves the tensors that transformers saved, in one file or in shards", async () => {
    const engine = await openEngine(folder);
    const tensorsIn = (path) =>
      Object.assign(
        {},
        ...readdirSync(path)
          .filter((file) => /^model.*safetensors$/.test(file))
          .map((file) => readTensors(join(path, file))),
      );
    const saved = await scratchFolder();
    for (const [shardBytes, sharded] of [
      [30_000, true],
      [1e9, false],
    ]) {
      await saveModel(engine.model, saved, "float32", (regions) => engine.write("weights", regions), shardBytes);
      expect(readdirSync(saved).includes("model.safetensors.index.json")).toBe(sharded);
      expect(tensorsIn(saved)).toEqual(tensorsIn(folder));
      expect(await (await openEngine(saved)).score(rows, 1)).toEqual(await engine.score(rows, 1));
    }
  });
});

it("sends no gradient through the embedding of the pad token, as transformers' padding_idx does", async () => {
  const expected = readJson(fixture("models/qwen3/expected.json"));
  const pad = expected.groups[0].prompt[0];
  const actual = await gradientOf(await openEngine(await changedModel("qwen3", { pad_token_id: pad })), expected);
  const name = "model.embed_tokens.weight";
  const wanted = readTensors(fixture("models/qwen3/gradients.safetensors"))[name];
  const width = readJson(fixture("models/qwen3/config.json")).hidden_size;
  expect(largestGap(actual[name], wanted)).toBeGreaterThan(1e-2);
  expect(largestGap(actual[name], wanted.fill(0, pad * width, (pad + 1) * width))).toBeLessThan(1e-3);
});

it("gives the real SmolLM2's greedy text", { timeout: 600_000 }, async () => {
  needHub();
  const { model, maxTokens, chats } = readJson(fixture("real/smollm2.json"));
  const folder = await resolveModel(model);
  await using policy = await loadPolicy(folder, { dtype: "float32" });
  const samples = (
    await policy.sample(
      chats.map(({ messages }) => messages),
      { temperature: 0, maxTokens },
    )
  ).flat();
  expect(samples.map(({ text }) => text)).toEqual(chats.map(({ text }) => text));
  for (const [index, { logprobs }] of chats.entries())
    expect(largestGap(samples[index].logprobs, logprobs)).toBeLessThan(1e-4);
});
