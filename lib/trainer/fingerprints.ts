// Hashes of all that a run reads, by which a resume tells what has changed.

import { createHash } from "node:crypto";
import { createReadStream, statSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { dirname, extname, parse, resolve } from "node:path";
import { usesReference } from "../algorithms/index.js";
import { chunks } from "../common/values.js";
import { USER_FILE_EXTENSIONS } from "../common/workers/user-file.js";
import type { RunConfig } from "../config/schema.js";
import { explainFileError } from "../data/dataset.js";
import { type Communicator, SINGLE_RANK } from "../distributed/world.js";
import { fingerprintOf, type ModelFolder } from "../models/folder.js";
import type { Fingerprints } from "../runs/state.js";
import type { Inputs, Rows } from "./inputs.js";

const FILES_AT_ONCE = 8;
const RELATIVE_IMPORT = /\b(?:from|import|require)\s*\(?\s*["'](\.\.?\/[^"'\n]+)["']/g;

const hashOf = (text: string) => createHash("sha256").update(text).digest("hex");

async function hashOfFile(path: string): Promise<string> {
  const hash = createHash("sha256");
  try {
    for await (const chunk of createReadStream(path, { highWaterMark: 2 ** 20 })) hash.update(chunk);
  } catch (error) {
    throw explainFileError(error, path);
  }
  return hash.digest("hex");
}

/** Of the contents alone, so the files may move. Each rank reads a share. */
async function hashOfPictures(paths: readonly string[], comm: Communicator, signal?: AbortSignal) {
  if (paths.length === 0) return undefined;
  const mine: string[] = [];
  for (const some of chunks(
    paths.filter((_, index) => index % comm.size === comm.rank),
    FILES_AT_ONCE,
  )) {
    signal?.throwIfAborted();
    mine.push(...(await Promise.all(some.map(hashOfFile))));
  }
  const all = await comm.allGather(mine);
  return hashOf(paths.map((_, index) => all[index % comm.size]?.[Math.floor(index / comm.size)]).join());
}

function isFile(path: string): boolean {
  try {
    return statSync(path).isFile();
  } catch {
    return false;
  }
}

/** Of a user's file, and of those that it imports by a relative path. */
async function hashOfCode(entry: string): Promise<string> {
  const paths = new Set([resolve(entry)]);
  const hash = createHash("sha256");
  for (const path of paths) {
    const text = await readFile(path, "utf8").catch(() => "");
    hash.update(text.replaceAll("\r\n", "\n"));
    for (const [, name = ""] of text.matchAll(RELATIVE_IMPORT)) {
      const target = resolve(dirname(path), name);
      // TypeScript names a .ts file as .js, or with no extension.
      const found = [target, target.replace(/js$/, "ts"), `${target}.ts`, `${target}.js`].find(isFile);
      if (found) paths.add(found);
    }
  }
  return hash.digest("hex");
}

async function hashesOfCode({ reward, environment, agent }: RunConfig): Promise<Record<string, string>> {
  const hashes: Record<string, string> = {};
  const sources = [
    ...reward.map((source) => ["reward", source] as const),
    ["environment", environment ?? ""] as const,
    ["agent", agent ?? ""] as const,
  ];
  for (const [place, [role, source]] of sources.entries()) {
    if (typeof source !== "string")
      hashes[`${role} ${source.name || place + 1}`] = hashOf(
        String("scoreGroup" in source ? source.scoreGroup : source),
      );
    else if (USER_FILE_EXTENSIONS.includes(extname(source)))
      hashes[`${role} file ${parse(source).base}`] = await hashOfCode(source);
  }
  return hashes;
}

export async function fingerprintsOf(
  config: RunConfig,
  { model, dataset, evalDataset, task, frozen = [] }: Rows<ModelFolder> & Partial<Pick<Inputs, "frozen">>,
  comm: Communicator = SINGLE_RANK,
  signal?: AbortSignal,
): Promise<Fingerprints> {
  const teacher = frozen.find(({ wantedBy }) => wantedBy.length === 0);
  return {
    data: dataset.fingerprint,
    rows: task.data.length,
    model: await fingerprintOf(model, usesReference(config)),
    pictures: await hashOfPictures(task.pictureFiles, comm, signal),
    evalData: evalDataset?.fingerprint,
    code: { ...(await hashesOfCode(config)), ...(teacher && { teacher: await fingerprintOf(teacher.folder, true) }) },
  };
}
