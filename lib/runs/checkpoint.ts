// One checkpoint folder: a model that loads as it is, plus what a resume needs.

import { mkdir, readFile, rename, rm } from "node:fs/promises";
import { dirname, join } from "node:path";
import type { Part } from "../../bindings/types.js";
import { CohortError, codeOf, messageOf } from "../common/errors.js";
import { partialOf, syncToDisk, writeSynced } from "../common/files.js";
import { readAdapter } from "../models/adapter-files.js";
import { type ModelFolder, openModelFolder, trainedPartOf, valueHeadIn, withTokenizerOf } from "../models/folder.js";
import { locate } from "../models/locate.js";
import { readHeader } from "../models/safetensors.js";
import { saveModel, writeTensorFile } from "../models/save.js";
import type { MovePart } from "../policy/policy.js";
import { checkContents, checkSizes, listFiles } from "./checksums.js";
import { type CheckpointState, decodeState } from "./state.js";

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

export interface Checkpoint {
  folder: string;
  state: CheckpointState;
}

/** Writes the folder atomically. `manifest` returns the last file, which lists the others. */
export async function saveTensors(
  folder: string,
  model: ModelFolder,
  write: MovePart,
  parts: readonly SavedPart[],
  manifest: (listing: Pick<CheckpointState, "files" | "checksums">) => [name: string, contents: string | Uint8Array],
): Promise<void> {
  const partial = partialOf(folder);
  try {
    await rm(partial, { recursive: true, force: true });
    await mkdir(join(partial, "resume"), { recursive: true });
    await saveModel(model, partial, "float32", (regions) => write("weights", regions));
    for (const part of parts) {
      await writeTensorFile(join(partial, PART_FILES[part]), trainedPartOf(model).tensors, "F32", (regions) =>
        write(part, regions),
      );
    }
    const [name, contents] = manifest(await listFiles(partial));
    await writeSynced(join(partial, name), contents);
    await syncToDisk(join(partial, "resume"));
    await syncToDisk(partial);
    await rename(partial, folder);
    await syncToDisk(dirname(folder));
  } catch (cause) {
    await rm(partial, { recursive: true, force: true }).catch(() => {});
    if (codeOf(cause) === "CLOSED") throw cause;
    throw new CohortError(
      "RUN_FAILED",
      `Could not save ${folder}: ${messageOf(cause)}. Earlier checkpoints are intact.`,
      { cause },
    );
  }
}

/** Reads the state, and checks that the files are all there. */
export async function openCheckpoint(folder: string): Promise<Checkpoint> {
  const path = join(folder, STATE_FILE);
  const bytes = await readFile(path).catch((cause) => {
    throw new CohortError("BAD_CHECKPOINT", `${folder} is not a Cohort checkpoint: ${messageOf(cause)}.`, { cause });
  });
  const state = decodeState(bytes, path);
  await checkSizes(folder, state);
  return { folder, state };
}

/** Also verifies every file's checksum. That reads them in full, so only one rank does it. */
export async function openVerifiedCheckpoint(folder: string): Promise<Checkpoint> {
  const checkpoint = await openCheckpoint(folder);
  await checkContents(folder, checkpoint.state);
  return checkpoint;
}

export function hasPart({ state }: { state: Pick<CheckpointState, "files"> }, part: SavedPart): boolean {
  return PART_FILES[part] in state.files;
}

/** The checkpoint as a model. An adapter goes on the base of `model`, wherever that was when it was saved. */
export async function modelIn({ folder }: Pick<Checkpoint, "folder">, model: ModelFolder): Promise<ModelFolder> {
  if (!model.adapter) return openModelFolder(folder);
  const { settings, base } = model.adapter;
  return {
    ...(await withTokenizerOf(folder, model)),
    adapter: await readAdapter(folder, model, settings, base),
    storedValueHead: await valueHeadIn(folder, model.spec),
  };
}

/** Restores the optimizer state and the reference. The weights are loaded from `modelIn`. */
export async function restoreCheckpoint(
  { folder }: Pick<Checkpoint, "folder">,
  model: ModelFolder,
  read: MovePart,
  parts: readonly SavedPart[],
): Promise<void> {
  for (const part of parts) {
    const file = join(folder, PART_FILES[part]);
    await read(part, locate(trainedPartOf(model).tensors, await readHeader(file), file));
  }
}
