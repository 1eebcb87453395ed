// Checkpoints that are quantised already: bitsandbytes' NF4, and block FP8. A tensor's scales lie beside it, under its
// name and a suffix. Each tensor is looked at by itself, since a checkpoint leaves some modules as they were.
import { z } from "zod";
import type { Region, Stored } from "../../bindings/types.js";
import { badModel } from "../common/errors.js";
import { at } from "../common/values.js";
import type { ConfigFields } from "./config-fields.js";
import { asFloats, locate, requireShape, type StoredTensors, storedNamed } from "./locate.js";
import { NF4 } from "./quantized.js";
import { elementsOf, readTensorBytes, type StoredTensor } from "./safetensors.js";
import type { NamedTensor } from "./tensor-names.js";

export type FileQuantization = { format: "nf4" } | { format: "fp8"; blockRows: number; blockColumns: number };

const NF4_STATE = ".quant_state.bitsandbytes__nf4";
/** What follows the name of a quantised tensor in those of its scales. */
export const SCALES_SUFFIX = /(_scale_inv|\.(nested_)?(absmax|quant_map)|\.quant_state\.bitsandbytes__nf4)$/;
const MAX_STATE_BYTES = 4096;

export function readQuantization(config: ConfigFields): FileQuantization | undefined {
  const own = config.section("quantization_config");
  if (!own) return undefined;
  const method = own.raw("quant_method");
  if (method === "bitsandbytes") {
    own.allowOnly("load_in_8bit", false);
    own.over({ bnb_4bit_quant_type: "fp4" }).allowOnly("bnb_4bit_quant_type", "nf4");
    return { format: "nf4" };
  }
  if (method !== "fp8")
    throw own.refusal(
      `the model is quantized with quant_method ${JSON.stringify(method)}, and only bitsandbytes' NF4 and fp8 can be read; use its unquantized weights`,
    );
  own.allowOnly("fmt", "e4m3");
  own.allowOnly("activation_scheme", "dynamic");
  const [blockRows, blockColumns, extra] = own.indexes("weight_block_size", []);
  if (!blockRows || !blockColumns || extra !== undefined) throw own.refusal("weight_block_size must be two sizes");
  return { format: "fp8", blockRows, blockColumns };
}

const blockSize = z.int().positive();
const nf4State = z.object({
  shape: z.array(blockSize),
  blocksize: blockSize.multipleOf(NF4.block),
  nested_blocksize: blockSize.optional(),
  nested_offset: z.number().optional(),
});

async function readNf4State(name: string, tensor: StoredTensor) {
  const text = (await readTensorBytes(tensor, 0, MAX_STATE_BYTES)).toString();
  try {
    return nf4State.parse(JSON.parse(text));
  } catch {
    throw badModel(`${tensor.file}: ${name} is damaged, or its blocksize is not a multiple of ${NF4.block}.`);
  }
}

/** The shape of a stored tensor's values, which an NF4 tensor does not have itself. */
export async function valueShapeOf(name: string, stored: StoredTensors, where: string): Promise<number[]> {
  const state = stored.get(name + NF4_STATE);
  return state ? (await readNf4State(name + NF4_STATE, state)).shape : storedNamed(name, stored, where).shape;
}

function asBytes(name: string, { file, offset, bytes }: StoredTensor, count: number): Stored {
  if (bytes !== count) throw badModel(`${file}: ${name} has ${bytes} bytes, but its weight calls for ${count}.`);
  return { file, offset, dtype: "U8" };
}

async function locateNf4({ name, shape, place }: NamedTensor, stored: StoredTensors, where: string): Promise<Region> {
  const part = (suffix: string) => storedNamed(name + suffix, stored, where);
  function floats(suffix: string, count: number): Stored {
    requireShape(name + suffix, part(suffix), [count], "its weight");
    return asFloats(name + suffix, part(suffix));
  }
  const state = await readNf4State(name + NF4_STATE, part(NF4_STATE));
  // bitsandbytes stores every matrix as [out, in].
  requireShape(name, { ...part(""), shape: state.shape }, place.transposed ? shape.toReversed() : shape);
  const blocks = Math.ceil(elementsOf(shape) / state.blocksize);
  const { nested_blocksize: block, nested_offset: offset = 0 } = state;
  const scales = block
    ? {
        scales: asBytes(`${name}.absmax`, part(".absmax"), blocks),
        nested: {
          levels: floats(".nested_quant_map", 256),
          scales: floats(".nested_absmax", Math.ceil(blocks / block)),
          block,
          offset,
        },
      }
    : { scales: floats(".absmax", blocks) };
  return {
    ...place,
    // `bnb_4bit_quant_storage` may label the bytes with another type.
    ...asBytes(name, part(""), Math.ceil(elementsOf(shape) / 2)),
    transposed: false,
    quantization: { format: "nf4", blockRows: 1, blockColumns: state.blocksize, ...scales },
  };
}

function locateFp8(
  { name, shape, place }: NamedTensor,
  stored: StoredTensors,
  where: string,
  blocks: { blockRows: number; blockColumns: number },
): Region {
  const [found, scaleName] = [storedNamed(name, stored, where), `${name}_scale_inv`];
  const scales = storedNamed(scaleName, stored, where);
  requireShape(name, found, shape);
  if (shape.length < 2) throw badModel(`${found.file}: ${name} is FP8, but is no matrix.`);
  const counts = [
    ...shape.slice(0, -2),
    Math.ceil(at(shape, shape.length - 2) / blocks.blockRows),
    Math.ceil(at(shape, shape.length - 1) / blocks.blockColumns),
  ];
  requireShape(scaleName, scales, counts, "weight_block_size");
  const isExponent = scales.dtype === "F8_E8M0" || scales.dtype === "U8";
  return {
    ...place,
    ...asBytes(name, found, elementsOf(shape)),
    quantization: {
      ...blocks,
      format: "fp8",
      scales: isExponent ? asBytes(scaleName, scales, elementsOf(counts)) : asFloats(scaleName, scales),
    },
  };
}

/** `locate`, for a checkpoint in which any tensor may be quantised. */
export async function locateWeights(
  tensors: readonly NamedTensor[],
  stored: StoredTensors,
  where: string,
  quantization: FileQuantization | undefined,
): Promise<Region[]> {
  const regions: Region[] = [];
  for (const tensor of tensors) {
    const { name } = tensor;
    if (quantization?.format === "nf4" && stored.has(name + NF4_STATE))
      regions.push(await locateNf4(tensor, stored, where));
    else if (quantization?.format === "fp8" && stored.get(name)?.dtype === "F8_E4M3")
      regions.push(locateFp8(tensor, stored, where, quantization));
    else regions.push(...locate([tensor], stored, where));
  }
  return regions;
}
