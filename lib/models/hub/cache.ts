// The cache that all Hugging Face libraries share, and resumable downloads into it.
import { createHash } from "node:crypto";
import {
  constants,
  copyFile,
  type FileHandle,
  mkdir,
  open,
  readFile,
  rename,
  rm,
  stat,
  symlink,
  writeFile,
} from "node:fs/promises";
import { basename, dirname, join, relative } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { z } from "zod";
import { addon } from "../../common/addon.js";
import { CohortError } from "../../common/errors.js";
import { readJsonObject, replaceFile } from "../../common/files.js";
import { chunksOf, type HubClient, NetworkError } from "./client.js";
import { isCommit, type RemoteFile, type Repo, type Tree, treeSchema } from "./repository.js";

const storedTree = z.object({ format_version: z.literal(1), files: treeSchema });

export async function sizeOf(path: string): Promise<number | undefined> {
  return (await stat(path).catch(() => undefined))?.size;
}

async function putFile(path: string, create: (temporary: string) => Promise<void>): Promise<void> {
  await mkdir(dirname(path), { recursive: true });
  await replaceFile(path, create);
}

/** One repository's folder in the cache: blobs, snapshots of symlinks, refs and trees. */
export class RepositoryCache {
  readonly #folder: string;

  constructor(
    readonly root: string,
    readonly repo: Repo,
  ) {
    this.#folder = join(root, `${repo.type}s--${repo.name.replace("/", "--")}`);
  }

  /** Whether anything of the repository has been downloaded. */
  async exists(): Promise<boolean> {
    return (await sizeOf(this.#folder)) !== undefined;
  }

  lock(hash: string): string {
    return join(this.root, ".locks", basename(this.#folder), `${hash}.lock`);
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
    return putFile(path, (temporary) =>
      symlink(relative(dirname(path), blob), temporary).catch(() => copyFile(blob, temporary)),
    );
  }

  async commitOf(revision: string): Promise<string> {
    if (isCommit(revision)) return revision;
    return (await readFile(join(this.#folder, "refs", revision), "utf8").catch(() => "")).trim();
  }

  async setRef(revision: string, commit: string): Promise<void> {
    if ((await this.commitOf(revision)) === commit) return;
    await putFile(join(this.#folder, "refs", revision), (temporary) => writeFile(temporary, commit));
  }

  async tree(commit: string): Promise<Tree | undefined> {
    return storedTree.safeParse(await readJsonObject(join(this.#folder, "trees", `${commit}.json`))).data?.files;
  }

  setTree(commit: string, files: Tree): Promise<void> {
    const text = JSON.stringify({ format_version: 1, files });
    return putFile(join(this.#folder, "trees", `${commit}.json`), (temporary) => writeFile(temporary, text));
  }
}

const ATTEMPTS_WITHOUT_PROGRESS = 5;
const LOCK_POLL_MS = 100;

type OnReceived = (bytes: number) => void;

/**
 * Downloads what `partial` still lacks. Each byte is written at its own offset, so a second writer or a server that
 * ignores `Range` does no harm. @huggingface/hub's stream would append such a server's whole file.
 */
async function fetchRest(client: HubClient, file: RemoteFile, partial: FileHandle, onReceived: OnReceived) {
  let received = (await partial.stat()).size;
  let furthest = received;
  const attempt = async (): Promise<void> => {
    if (received >= file.size) return;
    const response = await client.get(file.url, received > 0 ? { range: `bytes=${received}-` } : {});
    const start = response.status === 206 ? Number(/\d+/.exec(response.headers.get("content-range") ?? "")?.[0]) : 0;
    if (!(start <= received)) {
      await response.body?.cancel();
      throw new NetworkError(`it sent the wrong part of ${file.path}`);
    }
    received = start;
    for await (const chunk of chunksOf(response)) {
      if (received + chunk.length > file.size) throw new NetworkError(`it sent more than ${file.path} holds`);
      for (let done = 0; done < chunk.length; ) {
        done += (await partial.write(chunk, done, chunk.length - done, received + done)).bytesWritten;
      }
      received += chunk.length;
      furthest = Math.max(furthest, received);
      onReceived(received);
    }
    if (received < file.size) throw new NetworkError(`${file.path} broke off`);
  };
  onReceived(Math.min(received, file.size));
  await client.retry(ATTEMPTS_WITHOUT_PROGRESS, attempt, () => furthest);
}

async function isIntact(file: RemoteFile, partial: FileHandle, signal: AbortSignal | undefined): Promise<boolean> {
  const hash = file.hash.length === 64 ? createHash("sha256") : createHash("sha1").update(`blob ${file.size}\0`);
  for await (const chunk of partial.createReadStream({ start: 0, autoClose: false, highWaterMark: 2 ** 20 })) {
    signal?.throwIfAborted();
    hash.update(chunk);
  }
  return hash.digest("hex") === file.hash;
}

/** Downloads `file` into the blobs and verifies its checksum, resuming an earlier partial download. */
export async function downloadBlob(
  client: HubClient,
  file: RemoteFile,
  cache: RepositoryCache,
  onReceived: OnReceived,
) {
  const blob = cache.blob(file.hash);
  const isThere = async () => (await sizeOf(blob)) === file.size;
  if (await isThere()) return;
  // Python appends to its own partial file and does not check it, so ours has another name.
  const partialPath = `${blob}.cohort.incomplete`;

  async function fetchAndCheck(): Promise<boolean> {
    await using partial = await open(partialPath, constants.O_RDWR | constants.O_CREAT);
    await fetchRest(client, file, partial, onReceived);
    await partial.sync();
    return await isIntact(file, partial, client.signal);
  }

  // The lock that huggingface_hub takes. It only avoids duplicate work, so a file system without locks is fine.
  const lockPath = cache.lock(file.hash);
  for (const path of [blob, lockPath]) await mkdir(dirname(path), { recursive: true });
  await using lock = await open(lockPath, "a").catch((error) => open(lockPath).catch(() => Promise.reject(error)));
  while (addon().tryLock(lock.fd) === "busy") {
    onReceived((await sizeOf(partialPath)) ?? (await sizeOf(blob)) ?? 0);
    await sleep(LOCK_POLL_MS, undefined, { signal: client.signal });
  }

  // A partial file from an earlier run may be corrupt, so a checksum mismatch restarts the download once.
  for (let round = 0; round < 2; round++) {
    if (await isThere()) return;
    if (await fetchAndCheck()) {
      return await rename(partialPath, blob).catch(async (error: unknown) => {
        if (!(await isThere())) throw error;
      });
    }
    await rm(partialPath, { force: true });
  }
  throw new CohortError(
    cache.repo.errorCode,
    `${file.url} did not match its checksum in two downloads. A proxy or mirror may be changing it.`,
  );
}
