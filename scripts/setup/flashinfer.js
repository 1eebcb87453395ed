// FlashInfer's C++ headers, which have the paged attention kernel. They come from its Python wheel.
import { createHash } from "node:crypto";
import { createReadStream, existsSync } from "node:fs";
import { join } from "node:path";
import { pipeline } from "node:stream/promises";
import { cacheFolder, fillCache } from "./cache.js";
import { reasonOf, say } from "./programs.js";
import { pipWheel, unpack } from "./wheel.js";

/** native/kernels/cuda/gpu/flashinfer.cu uses the library's internals, so no other version will do. */
const PINNED = { version: "0.7.8.post1", sha256: "aff70527aa7f44c7d149883375d12b2809bf400664160e9eae144872821558e5" };
/** The attention headers, those that they include, and the libcu++ that they were written for. */
const HEADERS = /^flashinfer\/data\/(include\/flashinfer\/(?:attention\/)?[^/]+|cccl\/libcudacxx\/include\/.*[^/])$/;

/**
 * Puts the headers in a cache, unless they are there.
 * @param {string} cache
 * @returns {Promise<string>} Their folder.
 */
export async function fetchFlashInfer(cache, { version, sha256 } = PINNED) {
  const target = join(cache, `flashinfer-${version}`);
  const isWhole = () => existsSync(join(target, "include/flashinfer/attention/prefill.cuh"));
  /** @type {Parameters<typeof fillCache>[1]} */
  const fill = async (contents, scratch) => {
    const wheel = await pipWheel(`flashinfer-python==${version}`, scratch);
    const hash = createHash("sha256");
    await pipeline(createReadStream(wheel), hash);
    if (hash.digest("hex") !== sha256) throw new Error("the wheel has the wrong checksum");
    await unpack(wheel, HEADERS, contents);
    await unpack(wheel, /^[^/]+\.dist-info\/licenses\/(LICENSE|NOTICE)$/, contents);
  };
  if (!isWhole()) await fillCache(target, fill, isWhole);
  return target;
}

/** The headers' folder, or "" to build without them. */
export async function findFlashInfer() {
  if (process.env.COHORT_FLASHINFER === "0") return "";
  try {
    return await fetchFlashInfer(cacheFolder());
  } catch (error) {
    say(
      `pip could not fetch FlashInfer (${reasonOf(error)}), so sampling gets slower attention kernels. ` +
        "To stop trying, set COHORT_FLASHINFER=0",
    );
    return "";
  }
}
