// Gets a PyTorch wheel, and takes libtorch out of it.
import { execFile } from "node:child_process";
import { createHash } from "node:crypto";
import { createWriteStream, mkdirSync, readdirSync } from "node:fs";
import { dirname, join } from "node:path";
import { pipeline } from "node:stream/promises";
import { promisify } from "node:util";
import { findProgram, say } from "./programs.js";

const CONNECT_MS = 5000;
const SILENCE_MS = 20_000;

/**
 * @param {NonNullable<import("./variants.js").Variant["archive"]>} archive
 * @param {string} folder
 * @returns {Promise<string>} The wheel's path.
 */
export async function downloadWheel({ base, file, sha256 }, folder) {
  const address = `${(process.env.COHORT_LIBTORCH_MIRROR || base).replace(/\/$/, "")}/${encodeURIComponent(file)}`;
  if (!/^https?:/.test(address) || !URL.canParse(address)) throw new Error("COHORT_LIBTORCH_MIRROR is not an HTTP URL");
  const { origin, pathname, username, password } = new URL(address);
  const login = Buffer.from(decodeURIComponent(`${username}:${password}`)).toString("base64");

  // Node's own fetch ignores HTTPS_PROXY.
  const { EnvHttpProxyAgent, fetch } = await import("undici");
  const dispatcher = new EnvHttpProxyAgent({ connectTimeout: CONNECT_MS, bodyTimeout: SILENCE_MS });
  const unanswered = new AbortController();
  const timer = setTimeout(() => unanswered.abort(new Error(`${origin} did not answer`)), SILENCE_MS);
  try {
    const headers = username ? { authorization: `Basic ${login}` } : {};
    const response = await fetch(origin + pathname, { dispatcher, headers, signal: unanswered.signal });
    clearTimeout(timer);
    if (!response.ok || !response.body) throw new Error(`${origin} answered with status ${response.status}`);
    const mebibytes = Math.round(Number(response.headers.get("content-length")) / 2 ** 20);
    say(`Downloading libtorch${mebibytes ? ` (${mebibytes} MiB)` : ""} from ${origin}...`);

    const path = join(folder, "archive.zip");
    const hash = createHash("sha256");
    /** @param {AsyncIterable<Uint8Array>} chunks */
    async function* hashed(chunks) {
      for await (const chunk of chunks) {
        hash.update(chunk);
        yield chunk;
      }
    }
    await pipeline(hashed(response.body), createWriteStream(path));
    if (hash.digest("hex") !== sha256) throw new Error(`the file from ${origin} has the wrong checksum`);
    return path;
  } finally {
    clearTimeout(timer);
    await dispatcher.destroy();
  }
}

/**
 * @param {string} requirement
 * @param {string} folder
 * @returns {Promise<string>} The wheel's path.
 */
export async function pipWheel(requirement, folder) {
  const pip = findProgram("pip3", "pip");
  if (!pip) throw new Error("it is not on the PATH");
  say(`Fetching ${requirement} with pip...`);
  const args = ["download", "--quiet", "--no-input", "--no-deps", "--only-binary=:all:", "--retries=1"];
  await promisify(execFile)(pip, [...args, "--dest", folder, requirement]).catch((error) => {
    throw new Error(
      String(error.stderr)
        .match(/^ERROR: .*/gm)
        ?.at(-1) ?? `it ended with status ${error.code}`,
    );
  });
  const wheel = readdirSync(folder).find((name) => name.endsWith(".whl"));
  if (!wheel) throw new Error("it saved no wheel");
  return join(folder, wheel);
}

/**
 * Unpacks a wheel's torch/lib and torch/include as lib and include. yauzl refuses names that leave the folder.
 * @param {string} wheel
 * @param {string} folder
 */
export async function unpackLibtorch(wheel, folder) {
  say("Unpacking libtorch...");
  const { openPromise } = await import("yauzl");
  const zip = await openPromise(wheel, { lazyEntries: true });
  for await (const entry of zip.eachEntry()) {
    if (!/^torch\/(lib|include)\/.*[^/]$/.test(entry.fileName)) continue;
    const path = join(folder, entry.fileName.slice("torch/".length));
    mkdirSync(dirname(path), { recursive: true });
    await pipeline(await zip.openReadStreamPromise(entry), createWriteStream(path));
  }
}
