import { join } from "node:path";
import { CohortError, codeOf, messageOf } from "../shared/errors.js";
import { ModelCache, sizeOf } from "./cache.js";
import { HubClient } from "./client.js";
import { downloadBlob } from "./download.js";
import { HubUnreachableError, NetworkError, RefusalError } from "./errors.js";
import { adapterFiles, settingsFiles, shardFiles, singleWeightsFile, weightsIndexFile } from "./model-files.js";
import { checkRevision, kindOfModel, nearbyFolderHint } from "./model-name.js";
import { isCommit, type Listing, listRepository } from "./repository.js";
import { cacheRoot, type HubSettings, isOffline, readSettings } from "./settings.js";

export { HubUnreachableError };

export interface DownloadProgress {
  file: string;
  /** Bytes of this file so far, those of an earlier try included. */
  received: number;
  total: number;
}

export interface ResolveOptions {
  /** A branch, tag or commit; "main" by default. */
  revision?: string;
  onProgress?: (progress: DownloadProgress) => void;
  signal?: AbortSignal;
  /** Download nothing of a whole model but its config.json. */
  configOnly?: boolean;
  /** Download all of a whole model but its weights. */
  skipsWeights?: boolean;
  /** Where the HF_ and proxy variables are read; `process.env` by default. */
  env?: NodeJS.ProcessEnv;
}

async function fillSnapshot(
  id: string,
  listing: Listing,
  client: HubClient,
  cache: ModelCache,
  { onProgress, configOnly, skipsWeights }: ResolveOptions,
): Promise<string> {
  const folder = cache.snapshot(listing.commit);
  async function fetchAll(paths: string[]): Promise<void> {
    for (const file of paths.map(listing.file)) {
      const target = join(folder, file.path);
      if ((await sizeOf(target)) === file.size) continue;
      await downloadBlob(client, file, cache.blob(file.hash), (received) =>
        onProgress?.({ file: file.path, received, total: file.size }),
      );
      await cache.link(file.hash, target);
    }
  }
  // Weights come last, so a snapshot that has them has the rest too.
  const adapter = adapterFiles(listing.paths);
  if (adapter) return fetchAll(adapter).then(() => folder);
  const first = settingsFiles(id, listing.paths);
  await fetchAll(configOnly ? ["config.json"] : first);
  if (configOnly || skipsWeights) return folder;
  await fetchAll(first.includes(weightsIndexFile) ? await shardFiles(id, folder) : [singleWeightsFile]);
  return folder;
}

function explainRefusal(refusal: RefusalError, id: string, revision: string, { endpoint, token }: HubSettings): string {
  const tokenAdvice = token
    ? "check that your token is valid and may read it"
    : "set HF_TOKEN to a token that may read it";
  if (refusal.hubCode === "RevisionNotFound") return `${id} has no branch, tag or commit "${revision}".`;
  if (refusal.hubCode === "EntryNotFound") return `${endpoint} lists a file of ${id} that it does not serve.`;
  if (refusal.hubCode === "GatedRepo" || refusal.status === 403) {
    return `Access to ${id} is restricted. Accept its terms at ${endpoint}/${id}, and ${tokenAdvice}.`;
  }
  if (refusal.status === 401 || refusal.status === 404) {
    return `${id} was not found at ${endpoint} (${refusal.message}). Check the spelling; if it is private, ${tokenAdvice}.`;
  }
  return `${endpoint} refused to serve ${id} (${refusal.message}).`;
}

/** The folder that holds `model`: a local folder as it is, or the cached snapshot of a hub id, downloaded if need be. */
export async function resolveModel(model: string, options: ResolveOptions = {}): Promise<string> {
  const { revision = "main", signal, env = process.env } = options;
  signal?.throwIfAborted();
  if ((await kindOfModel(model)) === "folder") return model;
  checkRevision(revision);

  const root = cacheRoot(env);
  const cache = new ModelCache(root, model);
  const cached = await cache.findComplete(revision);
  if (cached && (isOffline(env) || isCommit(revision))) return cached;
  const unreachable = async (reason: string) =>
    new HubUnreachableError(
      `${model} is not complete in the cache at ${root}, and ${reason}${await nearbyFolderHint(model)}`,
    );
  if (isOffline(env)) throw await unreachable("HF_HUB_OFFLINE forbids a download. Unset it, or give a local folder.");

  const settings = await readSettings(env);
  const client = new HubClient(settings, signal);
  try {
    // With a copy at hand, a hub that does not answer is not worth a second wait.
    const listing = await client.retry(cached ? 1 : 3, () => listRepository(client, model, revision));
    const folder = await fillSnapshot(model, listing, client, cache, options);
    // A revision must go on naming a whole snapshot, for use offline.
    if (!options.configOnly && !options.skipsWeights) await cache.setRef(revision, listing.commit);
    return folder;
  } catch (error) {
    signal?.throwIfAborted();
    if (error instanceof NetworkError) {
      if (cached) return cached;
      throw await unreachable(
        `${settings.endpoint} cannot be reached (${error.message}). Check the network and try again; downloads resume.`,
      );
    }
    if (error instanceof RefusalError) {
      throw new CohortError(
        "BAD_MODEL",
        explainRefusal(error, model, revision, settings) + (await nearbyFolderHint(model)),
      );
    }
    if (!/^E[A-Z]+$/.test(codeOf(error) ?? "")) throw error;
    // A cache that an administrator filled may be read-only.
    if (cached && /^(EROFS|EACCES|EPERM)$/.test(codeOf(error) ?? "")) return cached;
    throw new CohortError(
      "BAD_MODEL",
      `Cannot store ${model} in ${root} (${messageOf(error)}). Set HF_HUB_CACHE to a writable folder with enough room.`,
      { cause: error },
    );
  } finally {
    await client.close();
  }
}
