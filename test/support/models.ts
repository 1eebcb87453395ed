import { readFileSync } from "node:fs";
import { cp, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { onTestFinished } from "vitest";
import { loadTokenizer } from "../../lib/chat/tokenizer.js";
import { packageRoot } from "../../lib/common/files.js";
import { openModel } from "../../lib/models/open.js";
import { Engine } from "../../lib/policy/engine.js";
import { DEVICE } from "./device.js";
import { scratchFolder } from "./scratch.js";

export const fixture = (...path) => join(packageRoot, "test/fixtures", ...path);
export const readJson = (...path) => JSON.parse(readFileSync(join(...path), "utf8"));
export const readLines = (...path) =>
  readFileSync(join(...path), "utf8")
    .split("\n")
    .filter(Boolean)
    .map((line) => JSON.parse(line));

export const FAMILIES = ["qwen2", "qwen3", "llama", "gpt2", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"];

export const ADAPTERS = [
  ...FAMILIES.map((name) => ({ name, folder: fixture("lora", name), base: fixture("models", name) })),
  ...["nf4", "fp8"].map((name) => ({
    name,
    folder: fixture("quantized", name, "adapter"),
    base: fixture("quantized", name),
  })),
];

export const GREEDY = { temperature: 0, topK: 0, topP: 1, minP: 0, repetitionPenalty: 1, stopStrings: [] };

/** A copy of a fixture model with some keys of its config.json replaced. */
export async function changedModel(name, config = {}) {
  const folder = await scratchFolder();
  await cp(fixture("models", name), folder, { recursive: true });
  await writeFile(join(folder, "config.json"), JSON.stringify({ ...readJson(folder, "config.json"), ...config }));
  return folder;
}

/** Closed when the test ends. */
export async function openEngine(
  folder,
  {
    ignoreEos = false,
    dtype = "float32",
    float32Head = false,
    trainsTower = false,
    trains = true,
    plan = {},
    ...request
  } = {},
) {
  const model = await openModel({ model: folder, trainsTower, ...request });
  const tokenizer = await loadTokenizer(model.path);
  const engine = await Engine.open(
    ignoreEos ? { ...model, eosTokens: [] } : model,
    ignoreEos ? { ...tokenizer, eosTokenId: undefined } : tokenizer,
    {
      decodeRows: 16,
      cacheTokens: 4096,
      passTokens: 2048,
      headSlice: 64,
      keptTokens: 0,
      recompute: false,
      zeroStage: 0,
      gatherForSampling: true,
      ...plan,
    },
    { device: DEVICE, dtype, threads: 2, trains, offload: false, float32Head, tf32: false },
  );
  onTestFinished(() => engine.close());
  await engine.load();
  return engine;
}
