import { randomUUID } from "node:crypto";
import { existsSync } from "node:fs";
import { copyFile, mkdir, readFile, rename, rm, stat, symlink, writeFile } from "node:fs/promises";
import { dirname, join, relative } from "node:path";
import { adapterWeightsFile, hasAllWeights, isAdapterFolder } from "./model-files.js";
import { isCommit } from "./repository.js";

export async function sizeOf(path: string): Promise<number | undefined> {
  return (await stat(path).catch(() => undefined))?.size;
}

/** Other processes see the old file or the new one, never a part. */
async function replaceFile(path: string, create: (temporary: string) => Promise<void>): Promise<void> {
  const temporary = `${path}.${randomUUID()}.tmp`;
  await mkdir(dirname(path), { recursive: true });
  try {
    await create(temporary);
    await rename(temporary, path);
  } finally {
    await rm(temporary, { force: true });
  }
}

/** One model's part of the cache that all Hugging Face libraries share: blobs, snapshots of links to them, and refs. */
export class ModelCache {
  readonly #id: string;
  readonly #folder: string;

  constructor(root: string, id: string) {
    this.#id = id;
    this.#folder = join(root, `models--${id.replace("/", "--")}`);
  }

  blob(hash: string): string {
    return join(this.#folder, "blobs", hash);
  }

  snapshot(commit: string): string {
    return join(this.#folder, "snapshots", commit);
  }

  link(hash: string, path: string): Promise<void> {
    const blob = this.blob(hash);
    // Some file systems have no symbolic links, and Windows allows them only to some users.
    return replaceFile(path, (temporary) =>
      symlink(relative(dirname(path), blob), temporary).catch(() => copyFile(blob, temporary)),
    );
  }

  async #commitOf(revision: string): Promise<string> {
    if (isCommit(revision)) return revision;
    return (await readFile(join(this.#folder, "refs", revision), "utf8").catch(() => "")).trim();
  }

  async setRef(revision: string, commit: string): Promise<void> {
    if ((await this.#commitOf(revision)) === commit) return;
    await replaceFile(join(this.#folder, "refs", revision), (temporary) => writeFile(temporary, commit));
  }

  /** The snapshot of `revision`, if it is a whole adapter, or has a configuration, a tokenizer and all the weights. */
  async findComplete(revision: string): Promise<string | undefined> {
    const commit = await this.#commitOf(revision);
    if (!isCommit(commit)) return undefined;
    const folder = this.snapshot(commit);
    const has = (name: string) => existsSync(join(folder, name));
    if (isAdapterFolder(folder) && has(adapterWeightsFile)) return folder;
    if (!has("config.json") || !has("tokenizer.json")) return undefined;
    return (await hasAllWeights(this.#id, folder)) ? folder : undefined;
  }
}
