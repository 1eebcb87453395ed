import { readFileSync } from "node:fs";
import { join } from "node:path";
import { trainedPartOf } from "../../lib/models/folder.js";
import { writeTensorFile } from "../../lib/models/save.js";
import { ON_GPU } from "./device.js";
import { scratchFolder } from "./scratch.js";

/** The float32 tensors of a safetensors file whose names start with `prefix`, read without the code under test. */
export function readTensors(file, prefix = "") {
  const bytes = readFileSync(file);
  const start = 8 + Number(bytes.readBigUInt64LE());
  const entries = Object.entries(JSON.parse(bytes.toString("utf8", 8, start)));
  return Object.fromEntries(
    entries
      .filter(([name]) => name !== "__metadata__" && name.startsWith(prefix))
      .map(
        ([
          name,
          {
            data_offsets: [first, end],
          },
        ]) => [
          name.slice(prefix.length),
          new Float32Array(Uint8Array.from(bytes.subarray(start + first, start + end)).buffer),
        ],
      ),
  );
}

export async function partOf(engine, part) {
  const file = join(await scratchFolder(), "part.safetensors");
  await writeTensorFile(file, trainedPartOf(engine.model).tensors, "F32", (regions) => engine.write(part, regions));
  return readTensors(file);
}

/** The Euclidean distance between two sets of tensors; with one, its length. */
export function distance(a, b = undefined) {
  let squares = 0;
  for (const [name, values] of Object.entries(a)) {
    for (const [index, value] of values.entries()) squares += (value - (b ? b[name][index] : 0)) ** 2;
  }
  return Math.sqrt(squares);
}

/**
 * Of two float32 safetensors files' bytes: equal on a CPU, and on a GPU, whose sums have no fixed order, within rounding.
 * There GPT-2's key bias is left out. Its gradient is only rounding error, which Adam scales up to whole steps.
 */
export function sameWeights(a, b) {
  if (!ON_GPU || a.length !== b.length) return a.equals(b);
  const valuesOf = (bytes) => {
    const start = 8 + Number(bytes.readBigUInt64LE());
    const all = new Float32Array(Uint8Array.from(bytes.subarray(start)).buffer);
    for (const [name, { shape, data_offsets }] of Object.entries(JSON.parse(bytes.subarray(8, start)))) {
      if (name.endsWith("c_attn.bias")) all.subarray(data_offsets[0] / 4).fill(0, shape[0] / 3, (2 * shape[0]) / 3);
    }
    return { all };
  };
  return distance(valuesOf(a), valuesOf(b)) / distance(valuesOf(a)) < 1e-5;
}

export function largestGap(a, b) {
  if (a.length !== b.length) throw new Error(`${a.length} values against ${b.length}`);
  return Math.max(...Array.from(a, (value, index) => Math.abs(value - b[index])));
}
