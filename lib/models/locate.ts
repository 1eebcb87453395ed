// Matches a model's tensors to those that its files hold.
import type { Region, Stored } from "../../bindings/types.js";
import { badModel } from "../common/errors.js";
import { isStoredType, type StoredTensor } from "./safetensors.js";
import type { NamedTensor } from "./tensor-names.js";

export type StoredTensors = Map<string, StoredTensor>;

/** `where` names the files in messages. */
export function storedNamed(name: string, stored: StoredTensors, where: string): StoredTensor {
  const found = stored.get(name);
  if (!found) throw badModel(`${where} lacks the tensor ${name}.`);
  return found;
}

export function requireShape(
  name: string,
  found: Pick<StoredTensor, "file" | "shape">,
  shape: readonly number[],
  shapedBy = "config.json",
): void {
  if (String(found.shape) === String(shape)) return;
  throw badModel(`${found.file}: ${name} has shape [${found.shape}], but ${shapedBy} calls for [${shape}].`);
}

export function asFloats(name: string, { file, offset, dtype }: StoredTensor): Stored {
  if (isStoredType(dtype)) return { file, offset, dtype };
  throw badModel(`${file}: ${name} is ${dtype}; only F32, BF16 and F16 are supported.`);
}

/** Each wanted tensor must be stored under its name, in its shape. */
export function locate(
  tensors: readonly NamedTensor[],
  stored: StoredTensors,
  where: string,
  shapedBy?: string,
): Region[] {
  return tensors.map(({ name, shape, place }) => {
    const found = storedNamed(name, stored, where);
    const location = asFloats(name, found);
    requireShape(name, found, shape, shapedBy);
    return { ...place, ...location };
  });
}
