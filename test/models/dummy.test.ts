import { statSync } from "node:fs";
import { join } from "node:path";
import { expect, it } from "vitest";
import { writeDummyModel } from "../../bench/dry-runs/dummy-model.js";
import { openModel } from "../../lib/models/open.js";
import { scratchFolder } from "../support/scratch.js";

it.for([
  ["gpt2", "gpt2", 124],
  ["smollm2-135m", "llama", 135],
  ["qwen2.5-0.5b", "qwen2", 494],
  ["qwen3-1.7b", "qwen3", 1721],
  ["qwen3-30b-a3b", "qwen3_moe", 30532],
  ["qwen3.5-0.8b-text", "qwen3_5_text", 752],
  ["qwen3.5-4b", "qwen3_5", 4539],
  ["qwen3.5-35b-a3b", "qwen3_5_moe", 35107],
  ["qwen3-vl-30b-a3b", "qwen3_vl_moe", 31071],
  ["qwen2.5-vl-7b", "qwen2_5_vl", 8292],
  ["qwen3-vl-8b", "qwen3_vl", 8767],
])("a dummy %s opens as a %s of %i million parameters, and takes no disk", async ([shape, family, millions]) => {
  const folder = await scratchFolder();
  await writeDummyModel(shape, folder);
  const model = await openModel({ model: folder });
  expect([model.family, Math.round(model.parameters / 1e6)]).toEqual([family, millions]);
  expect(statSync(join(folder, "model.safetensors")).blocks).toBeLessThan(8192);
  await expect(writeDummyModel(shape, folder)).rejects.toThrow("EEXIST");
});
