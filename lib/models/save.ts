// Writes a model back as a folder that transformers loads, or its adapter as one that PEFT does.
import { existsSync } from "node:fs";
import { mkdir, readdir, rename, rm, writeFile } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import type { Region, StoredType } from "../../bindings/types.js";
import { badOption, CohortError, messageOf } from "../common/errors.js";
import { jsonText, partialOf, syncToDisk, writeSynced } from "../common/files.js";
import { at, isRecord } from "../common/values.js";
import { adapterConfigOf } from "./adapter-files.js";
import type { ModelFolder } from "./folder.js";
import { adapterConfigFile, adapterWeightsFile, singleWeightsFile, weightsIndexFile } from "./hub/model-files.js";
import { BYTES_PER_ELEMENT, elementsOf, layOut } from "./safetensors.js";
import { type NamedTensor, parametersIn, VALUE_HEAD_FILE, valueHeadTensors } from "./tensor-names.js";

export const STORED_TYPES = { float32: "F32", bfloat16: "BF16", float16: "F16" } as const;
export type SaveDtype = keyof typeof STORED_TYPES;

/** Fills the regions of files that already have their headers. */
export type WriteRegions = (regions: Region[]) => Promise<void>;

const SHARD_BYTES = 5e9;
const WEIGHTS_FILE = /^model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?$/;

export async function writeTensorFile(
  file: string,
  tensors: readonly NamedTensor[],
  dtype: StoredType,
  write: WriteRegions,
): Promise<void> {
  const { header, offsets } = layOut(tensors, dtype);
  await writeFile(file, header);
  await write(tensors.map(({ place }, index) => ({ ...place, file, dtype, offset: at(offsets, index) })));
  await syncToDisk(file);
}

function cutIntoShards(tensors: readonly NamedTensor[], elementsPerShard: number): NamedTensor[][] {
  const shards: NamedTensor[][] = [];
  let room = 0;
  for (const tensor of tensors) {
    const elements = elementsOf(tensor.shape);
    if (elements > room) {
      shards.push([]);
      room = elementsPerShard;
    }
    shards.at(-1)?.push(tensor);
    room -= elements;
  }
  return shards;
}

/** The files that hold the weights, by name, each with its tensors. */
function weightFiles(model: ModelFolder, dtype: StoredType, shardBytes: number): [string, NamedTensor[]][] {
  if (model.adapter) return [[adapterWeightsFile, model.adapter.tensors]];
  const shards = cutIntoShards(
    [...model.tensors, ...(model.carried?.tensors ?? [])],
    shardBytes / BYTES_PER_ELEMENT[dtype],
  );
  const digits = (value: number) => String(value).padStart(5, "0");
  return shards.map((tensors, index) => [
    shards.length === 1 ? singleWeightsFile : `model-${digits(index + 1)}-of-${digits(shards.length)}.safetensors`,
    tensors,
  ]);
}

async function writeSettings(model: ModelFolder, folder: string, dtype: SaveDtype): Promise<void> {
  for (const [name, contents] of model.sideFiles) {
    await mkdir(dirname(join(folder, name)), { recursive: true });
    await writeSynced(join(folder, name), contents);
  }
  if (model.adapter)
    return writeSynced(join(folder, adapterConfigFile), jsonText(adapterConfigOf(model.adapter, model)));
  // Both keys for the dtype, so that old and new versions of transformers agree.
  const precision = { dtype, torch_dtype: dtype };
  const changes = { ...precision, tie_word_embeddings: model.spec.tiedHead };
  // Saved weights are never quantised.
  const { quantization_config: _, ...plain } = model.config;
  const { text_config: text, vision_config: vision } = plain;
  const config = {
    ...plain,
    ...changes,
    ...(isRecord(text) && { text_config: { ...text, ...changes } }),
    ...(isRecord(vision) && { vision_config: { ...vision, ...precision } }),
  };
  await writeSynced(join(folder, "config.json"), jsonText(config));
}

/** Weights that `folder` already holds are replaced only once all the new ones are on the disk. */
export async function saveModel(
  model: ModelFolder,
  folder: string,
  dtype: SaveDtype,
  write: WriteRegions,
  shardBytes = SHARD_BYTES,
): Promise<void> {
  const otherKind = model.adapter ? [singleWeightsFile, weightsIndexFile] : [adapterConfigFile];
  const clash = otherKind.find((name) => existsSync(join(folder, name)));
  if (clash) throw badOption(`${folder} holds ${clash}; a model and an adapter cannot share a folder.`);
  const stored = STORED_TYPES[dtype];
  const files = weightFiles(model, stored, shardBytes);
  const names = files.map(([name]) => name);
  const partial = (name: string) => partialOf(join(folder, basename(name)));
  try {
    await mkdir(folder, { recursive: true });
    for (const [name, tensors] of files) await writeTensorFile(partial(name), tensors, stored, write);
    if (files.length > 1) {
      const weightMap = files.flatMap(([file, tensors]) => tensors.map(({ name }) => [name, file]));
      const metadata = {
        total_size: parametersIn(files.flatMap(([, tensors]) => tensors)) * BYTES_PER_ELEMENT[stored],
      };
      names.push(weightsIndexFile);
      await writeSynced(partial(weightsIndexFile), jsonText({ metadata, weight_map: Object.fromEntries(weightMap) }));
    }
    if (model.hasValueHead) {
      names.push(VALUE_HEAD_FILE);
      await mkdir(join(folder, dirname(VALUE_HEAD_FILE)), { recursive: true });
      await writeTensorFile(partial(VALUE_HEAD_FILE), valueHeadTensors(model.spec), "F32", write);
    }
    await writeSettings(model, folder, dtype);
    for (const name of names) await rename(partial(name), join(folder, name));
  } catch (cause) {
    await Promise.allSettled(names.map((name) => rm(partial(name), { force: true })));
    if (cause instanceof CohortError && cause.code === "CLOSED") throw cause;
    throw new CohortError("RUN_FAILED", `Could not write the model to ${folder} (${messageOf(cause)})`, { cause });
  }
  const stale = (await readdir(folder)).filter((name) => WEIGHTS_FILE.test(name) && !names.includes(name));
  await Promise.all(stale.map((name) => rm(join(folder, name))));
  if (model.hasValueHead) await syncToDisk(join(folder, dirname(VALUE_HEAD_FILE)));
  else await rm(join(folder, VALUE_HEAD_FILE), { force: true });
  await syncToDisk(folder);
}

/** Saves the base with the adapter merged in. `write` fills regions from the engine's "merged" part. */
export function saveMerged(model: ModelFolder, folder: string, dtype: SaveDtype, write: WriteRegions): Promise<void> {
  return saveModel({ ...model, adapter: undefined, hasValueHead: false }, folder, dtype, write);
}
