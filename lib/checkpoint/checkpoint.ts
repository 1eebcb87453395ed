// One checkpoint folder: a model that loads as it is, plus what a resume needs.
import { mkdir, readdir, readFile, rename, rm, stat } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import type { Part, Region } from "../../bindings/types.js";
import { readAdapter } from "../model/adapter-files.js";
import {
  locate,
  type ModelFolder,
  openModelFolder,
  trainedPartOf,
  valueHeadIn,
  withTokenizerOf,
} from "../model/folder.js";
import { readHeader } from "../model/safetensors.js";
import { saveModel, writeTensorFile } from "../model/save.js";
import { CohortError, messageOf } from "../shared/errors.js";
import { syncToDisk, writeSynced } from "../shared/files.js";
import { type CheckpointState, decodeState, encodeState } from "./state.js";

export const STATE_FILE = "state.msgpack";

/**
 * Each holds float32 tensors under the model's own names, so it does not depend on how the engine lays them out. They
 * have a folder of their own because some loaders take every safetensors file beside config.json for weights.
 */
const PART_FILES = {
  firstMoments: "resume/adam_first_moments.safetensors",
  secondMoments: "resume/adam_second_moments.safetensors",
  reference: "resume/reference.safetensors",
} as const satisfies Partial<Record<Part, string>>;

export type SavedPart = keyof typeof PART_FILES;

/** Reads or writes the regions of one part. */
export type MovePart = (part: Part, regions: Region[]) => Promise<void>;

export interface Checkpoint {
  folder: string;
  state: CheckpointState;
}

/** The folder appears whole or not at all. */
export async function saveCheckpoint(
  folder: string,
  model: ModelFolder,
  write: MovePart,
  parts: readonly SavedPart[],
  state: Omit<CheckpointState, "files">,
): Promise<void> {
  const partial = join(dirname(folder), `.${basename(folder)}.partial`);
  try {
    await rm(partial, { recursive: true, force: true });
    await mkdir(join(partial, "resume"), { recursive: true });
    await saveModel(model, partial, "float32", (regions) => write("weights", regions));
    for (const part of parts) {
      await writeTensorFile(join(partial, PART_FILES[part]), trainedPartOf(model).tensors, "F32", (regions) =>
        write(part, regions),
      );
    }
    const files: Record<string, number> = {};
    for (const name of await readdir(partial, { recursive: true })) {
      if (name.endsWith(".safetensors")) files[name] = (await stat(join(partial, name))).size;
    }
    await writeSynced(join(partial, STATE_FILE), encodeState({ ...state, files }));
    await syncToDisk(join(partial, "resume"));
    await syncToDisk(partial);
    await rename(partial, folder);
    await syncToDisk(dirname(folder));
  } catch (cause) {
    await rm(partial, { recursive: true, force: true }).catch(() => {});
    throw new CohortError(
      "RUN_FAILED",
      `Could not save ${folder}: ${messageOf(cause)}. Earlier checkpoints are intact.`,
      { cause },
    );
  }
}

/** Reads the state, and checks that the tensors are all there. */
export async function openCheckpoint(folder: string): Promise<Checkpoint> {
  const path = join(folder, STATE_FILE);
  const bytes = await readFile(path).catch((cause) => {
    throw new CohortError("BAD_CHECKPOINT", `${folder} is not a Cohort checkpoint: ${messageOf(cause)}.`, { cause });
  });
  const state = decodeState(bytes, path);
  for (const [name, size] of Object.entries(state.files)) {
    const found = await stat(join(folder, name)).catch(() => undefined);
    if (found?.size === size) continue;
    throw new CohortError(
      "BAD_CHECKPOINT",
      `${join(folder, name)} ${found ? `has ${found.size} bytes, not ${size}` : "is missing"}.`,
    );
  }
  return { folder, state };
}

export function hasPart({ state }: Checkpoint, part: SavedPart): boolean {
  return PART_FILES[part] in state.files;
}

/** The checkpoint as a model. An adapter goes on the base of `model`, wherever that was when it was saved. */
export async function modelIn({ folder }: Checkpoint, model: ModelFolder): Promise<ModelFolder> {
  if (!model.adapter) return openModelFolder(folder);
  const { settings, base } = model.adapter;
  return {
    ...(await withTokenizerOf(folder, model)),
    adapter: await readAdapter(folder, model, settings, base),
    storedValueHead: await valueHeadIn(folder, model.spec),
  };
}

/** Reads all but the weights, which are those of `modelIn`. */
export async function restoreCheckpoint(
  { folder }: Checkpoint,
  model: ModelFolder,
  read: MovePart,
  parts: readonly SavedPart[],
): Promise<void> {
  for (const part of parts) {
    const file = join(folder, PART_FILES[part]);
    await read(part, locate(trainedPartOf(model).tensors, await readHeader(file), file));
  }
}
