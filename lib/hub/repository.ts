import { CohortError } from "../shared/errors.js";
import { isRecord } from "../shared/values.js";
import type { HubClient } from "./client.js";
import { NetworkError, RefusalError } from "./errors.js";

const maxAnswerBytes = 64 * 2 ** 20;
const maxPages = 100;

export interface RemoteFile {
  path: string;
  url: string;
  size: number;
  /** SHA-256 for a large file, Git's blob SHA-1 for a small one. It is also the file's name in the cache. */
  hash: string;
}

/** One commit of a model's repository. */
export interface Listing {
  commit: string;
  paths: string[];
  file(path: string): RemoteFile;
}

export function isCommit(text: string): boolean {
  return /^[0-9a-f]{40}$/.test(text);
}

async function getJson(client: HubClient, url: string): Promise<{ value: unknown; next: string | undefined }> {
  const response = await client.get(url);
  const chunks: Buffer[] = [];
  let size = 0;
  for await (const chunk of response.body) {
    size += chunk.length;
    if (size > maxAnswerBytes) throw new NetworkError("its answer does not end");
    chunks.push(chunk);
  }
  try {
    const next = /<([^>]+)>;\s*rel="?next/.exec(response.header("link") ?? "")?.[1];
    return { value: JSON.parse(Buffer.concat(chunks).toString()), next: next && new URL(next, url).href };
  } catch {
    throw new NetworkError("its answer is not JSON; a login page or a firewall may be in the way");
  }
}

/** Asks what `revision` holds. Commits and hashes become file names, so their form is checked. */
export async function listRepository(client: HubClient, id: string, revision: string): Promise<Listing> {
  const api = `${client.endpoint}/api/models/${id}`;
  const malformed = (what: string) =>
    new CohortError("BAD_MODEL", `${client.endpoint} gave no valid ${what} for ${id}. Check HF_ENDPOINT.`);

  const { value: info } = await getJson(client, `${api}/revision/${encodeURIComponent(revision)}`);
  const commit = isRecord(info) ? String(info.sha) : "";
  if (!isCommit(commit)) throw malformed("commit");

  const entries = new Map<string, Record<string, unknown>>();
  let url: string | undefined = `${api}/tree/${commit}`;
  for (let page = 0; url !== undefined; page++) {
    const { value, next } = await getJson(client, url);
    if (!Array.isArray(value) || page === maxPages) throw malformed("list of files");
    for (const entry of value.filter(isRecord)) if (entry.type === "file") entries.set(String(entry.path), entry);
    url = next;
  }

  function file(path: string): RemoteFile {
    const entry = entries.get(path);
    if (!entry) throw new CohortError("BAD_MODEL", `${id} has no ${path}, which the model needs.`);
    const { oid, size } = isRecord(entry.lfs) ? entry.lfs : entry;
    const hash = String(oid);
    // A gated repository may list its files to anyone, with their hashes blanked out.
    if (/^\*+$/.test(hash)) throw new RefusalError(403, "GatedRepo");
    if (!/^([0-9a-f]{40}|[0-9a-f]{64})$/.test(hash) || !Number.isSafeInteger(size) || Number(size) < 0) {
      throw malformed(`checksum and size of ${path}`);
    }
    const url = `${client.endpoint}/${id}/resolve/${commit}/${encodeURIComponent(path)}`;
    return { path, url, size: Number(size), hash };
  }
  return { commit, paths: [...entries.keys()], file };
}
