import { readFile, rm, truncate, writeFile } from "node:fs/promises";
import { join } from "node:path";
import fc from "fast-check";
import { expect, it } from "vitest";
import { CohortError } from "../../lib/index.js";
import { openModelFolder } from "../../lib/models/folder.js";
import { layOut } from "../../lib/models/safetensors.js";
import { changedModel, fixture, openEngine } from "../support/models.js";
import { readTensors } from "../support/tensors.js";

/** A fixture whose list of [name, shape, values] has gone through `change`. */
async function withTensors(name, change) {
  const folder = await changedModel(name);
  const file = join(folder, "model.safetensors");
  const values = readTensors(file);
  const tensors = change(
    (await openModelFolder(folder)).tensors.map((tensor) => ({ ...tensor, values: values[tensor.name] })),
  );
  await writeFile(
    file,
    Buffer.concat([layOut(tensors, "F32").header, ...tensors.map((tensor) => Buffer.from(tensor.values.buffer))]),
  );
  return folder;
}

const score = async (folder) =>
  (await openEngine(folder)).score([{ prompt: Int32Array.of(1, 2), tokens: Int32Array.of(3, 4) }], 1);
const refusal = (text) => expect.objectContaining({ code: "BAD_MODEL", message: expect.stringMatching(text) });

it("takes every declared EOS, and nothing else, from generation_config.json", async () => {
  expect((await openModelFolder(fixture("models/qwen2"))).eosTokens).toEqual([98, 96]);
});

it("reads a tied checkpoint that holds only the head, or both tensors", async () => {
  const expected = await score(fixture("models/qwen2"));
  const asHead = (tensor) => ({ ...tensor, name: "lm_head.weight" });
  expect(await score(await withTensors("qwen2", ([first, ...rest]) => [asHead(first), ...rest]))).toEqual(expected);
  const both = await withTensors("qwen2", (all) => [...all, asHead(all[0])]);
  expect((await openModelFolder(both)).spec.tiedHead).toBe(true);
  expect(await score(both)).toEqual(expected);
});

it("unties a head that differs from its embedding", async () => {
  const folder = await withTensors("qwen2", (all) => [
    ...all,
    { ...all[0], name: "lm_head.weight", values: all[0].values.map((x) => -x) },
  ]);
  expect((await openModelFolder(folder)).spec.tiedHead).toBe(false);
  expect(await score(folder)).not.toEqual(await score(fixture("models/qwen2")));
});

it("reads GPT-2 without its prefix and with its stored masks", async () => {
  const mask = { name: "h.0.attn.bias", shape: [1], values: Float32Array.of(1) };
  const folder = await withTensors("gpt2", (all) => [
    ...all.map((tensor) => ({ ...tensor, name: tensor.name.replace("transformer.", "") })),
    mask,
  ]);
  expect(await score(folder)).toEqual(await score(fixture("models/gpt2")));
});

it.for([
  [{ model_type: "mamba" }, /config.json: model_type "mamba" is not one of qwen2/],
  [{ hidden_size: null }, /hidden_size is missing/],
  [{ num_hidden_layers: "two" }, /num_hidden_layers must be a whole number.*"two"/],
  [{ num_hidden_layers: 3 }, /lacks the tensor model.layers.2/],
  [{ num_hidden_layers: 1 }, /holds the tensor model.layers.1/],
  [{ intermediate_size: 41 }, /gate_proj.weight has shape \[40,32\], but config.json calls for \[41,32\]/],
  [{ pad_token_id: 107 }, /pad_token_id 107 is not in the vocabulary of 107/],
  [{ pad_token_id: -108 }, /pad_token_id -108 is not in the vocabulary/],
  [{ pad_token_id: "5" }, /pad_token_id "5" is not in the vocabulary/],
  [{ hidden_act: "gelu" }, /hidden_act is "gelu", which is not supported/],
  [{ use_sliding_window: true, max_window_layers: 1 }, /sliding-window/],
  [{ rope_scaling: { type: "longrope" } }, /rope_type "longrope"/],
  [{ quantization_config: { quant_method: "gptq", bits: 4 } }, /quantized with quant_method "gptq"/],
  [{ quantization_config: { quant_method: "bitsandbytes", load_in_8bit: true } }, /load_in_8bit is true/],
  [{ quantization_config: { quant_method: "bitsandbytes", load_in_4bit: true } }, /bnb_4bit_quant_type is "fp4"/],
  [{ quantization_config: { quant_method: "fp8", activation_scheme: "static" } }, /activation_scheme is "static"/],
  [{ quantization_config: { quant_method: "fp8" } }, /weight_block_size must be two sizes/],
])("refuses the config %j", async ([config, text]) => {
  await expect(openModelFolder(await changedModel("qwen2", config))).rejects.toThrow(refusal(text));
});

it.for([
  ["a cut file", (file) => truncate(file, 20_000), /model.safetensors: it is cut short inside/],
  ["an empty file", (file) => truncate(file, 0), /cut short or is not a safetensors file/],
  ["a Git LFS pointer", (file) => writeFile(file, "version https://git-lfs.github.com/spec/v1\n"), /git lfs pull/],
  ["a pickle", (file) => rm(file).then(() => writeFile(join(file, "../pytorch_model.bin"), "")), /pickle/],
])("refuses %s", async ([, spoil, text]) => {
  const folder = await changedModel("qwen2");
  await spoil(join(folder, "model.safetensors"));
  await expect(openModelFolder(folder)).rejects.toThrow(refusal(text));
});

it("either refuses a damaged header or places every tensor inside the file", async () => {
  const folder = await changedModel("qwen2");
  const file = join(folder, "model.safetensors");
  const good = await readFile(file);
  const damage = fc.tuple(fc.nat(7 + Number(good.readBigUInt64LE())), fc.constantFrom(...Buffer.from('09-,"[]{e\0')));
  const property = fc.asyncProperty(damage, async ([place, byte]) => {
    await writeFile(file, Buffer.from(good).fill(byte, place, place + 1));
    const model = await openModelFolder(folder).catch(
      (error) => expect(error).toBeInstanceOf(CohortError) && undefined,
    );
    for (const [index, { offset }] of model?.regions.entries() ?? []) {
      expect(offset + 4 * model.tensors[index].shape.reduce((a, b) => a * b)).toBeLessThanOrEqual(good.length);
    }
  });
  await fc.assert(property, { seed: 1, numRuns: 300 });
});
