// Quantised bases against bitsandbytes (test/oracles/make_quantized.py). lora.test.ts has the saved NF4 and FP8 files.
import { cp, readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import fc from "fast-check";
import { expect, it } from "vitest";
import { CohortError, loadPolicy } from "../../lib/index.js";
import { rowsOf } from "../support/expected.js";
import { fixture, openEngine, readJson } from "../support/models.js";
import { command, flagsOf, run, SMALL_RUN } from "../support/runs.js";
import { scratchFolder } from "../support/scratch.js";
import { distance, largestGap, readTensors } from "../support/tensors.js";

const [plain, nf4, fp8] = ["plain", "nf4", "fp8"].map((name) => fixture("quantized", name));

function checksum(values) {
  let total = 0n;
  for (const [index, bits] of new Int32Array(values.buffer).entries()) total += BigInt(bits) * BigInt(index + 1);
  return String(BigInt.asIntN(64, total));
}

it.for([
  ["once", plain, { loadIn4bit: true, useBnbNestedQuant: false }],
  ["twice", plain, { loadIn4bit: true }],
  ["twice", nf4, {}],
])("NF4 values that were quantised %s are bitsandbytes', bit for bit (%#)", async ([kind, model, options]) => {
  await using policy = await loadPolicy(model, { ...options, lora: { r: 2 }, dtype: "float32" });
  const folder = await scratchFolder();
  // A new adapter adds nothing.
  await policy.save(folder, { merged: true, dtype: "float32" });
  const [tensors, wanted] = [readTensors(join(folder, "model.safetensors")), readJson(plain, "nf4.json")[kind]];
  expect(Object.keys(wanted)).toHaveLength(7);
  expect(Object.fromEntries(Object.keys(wanted).map((name) => [name, checksum(tensors[name])]))).toEqual(wanted);
  expect(readJson(folder, "config.json")).not.toHaveProperty("quantization_config");
});

it("an adapter gives PEFT's log-probs on a base that is quantised as it loads", async () => {
  const adapter = join(nf4, "adapter");
  const expected = readJson(adapter, "expected.json");
  const rows = rowsOf(expected);
  const scores = await (await openEngine(plain, { adapter, loadsIn4Bit: true })).score(rows, expected.temperature);
  for (const [index, { logprobs }] of rows.entries())
    expect(largestGap(scores[index].logprobs, logprobs)).toBeLessThan(1e-4);
});

it("keeps the weights quantised in memory, and resumes only on the same ones", async () => {
  const options = { model: plain, lora_r: 2, save_steps: 1, max_steps: 2 };
  const [small, whole] = [await run({ ...options, load_in_4bit: true }), await run(options)];
  const saved = readJson(whole.folder, "memory.json").base - readJson(small.folder, "memory.json").base;
  // All projections but down_proj, whose rows are not whole blocks, go from 32 bits to 4.5.
  expect(saved / (128 * (256 + 128 + 2 * 136))).toBeCloseTo(4 - 4.5 / 8, 1);
  await expect(run({ ...options, resume_from_checkpoint: join(small.folder, "checkpoint-1") })).rejects.toThrow(
    /load_in_4bit was true/,
  );
});

it("continues, evaluates and exports an adapter on the base that it was trained on", async () => {
  const { folder } = await run({ model: plain, lora_r: 2, load_in_4bit: true, merge_lora: true, max_steps: 1 });
  const [merged, exported] = [join(folder, "merged"), await scratchFolder()];
  expect(readJson((await run({ model: folder, max_steps: 1 })).folder, "run_config.json").load_in_4bit).toBe(true);
  for (const model of [folder, merged]) {
    const flags = flagsOf({ model, data: SMALL_RUN.data, reward: "format", output_dir: await scratchFolder() });
    const { status, stderr } = await command(["eval", ...flags, "--max-eval-rows=1"]);
    expect([status, stderr.includes("load_in_4bit true")]).toEqual([0, model === folder]);
  }
  await command(["export", ...flagsOf({ model: folder, output_dir: exported })]);
  const [wanted, actual] = [merged, exported].map((path) => readTensors(join(path, "model.safetensors")));
  expect(distance(wanted, actual)).toBeLessThan(1e-5);
});

it.for([
  [{ model: plain, load_in_4bit: true }, /give --lora-r/],
  [{ model: fp8 }, /give --lora-r/],
  [{ model: fp8, lora_r: 2, load_in_4bit: true }, /is in FP8 already/],
  [{ model: plain, lora_r: 2, load_in_4bit: true, bnb_4bit_quant_type: "fp4" }, /bnb_4bit_quant_type/],
  [{ model: plain, lora_r: 2, load_in_8bit: true }, /load_in_8bit/],
])("refuses a setting that it would have to ignore (%#)", async ([options, message]) => {
  await expect(run(options)).rejects.toThrow(message);
});

it.for([nf4, fp8])("either refuses a damaged header by name, or loads (%#)", async (model) => {
  const folder = await scratchFolder();
  await cp(model, folder, { recursive: true });
  const file = join(folder, "model.safetensors");
  const good = await readFile(file);
  const damage = fc.tuple(fc.nat(7 + Number(good.readBigUInt64LE())), fc.constantFrom(...Buffer.from("0189a")));
  const property = fc.asyncProperty(damage, async ([place, byte]) => {
    await writeFile(file, Buffer.from(good).fill(byte, place, place + 1));
    await loadPolicy(folder, { lora: { r: 2 } }).then(
      (policy) => policy.close(),
      (error) => expect([error instanceof CohortError, error.message]).toEqual([true, expect.stringContaining(folder)]),
    );
  });
  await fc.assert(property, { seed: 1, numRuns: 100 });
});
