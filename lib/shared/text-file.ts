import { createReadStream } from "node:fs";
import { readFile, stat } from "node:fs/promises";
import { buffer } from "node:stream/consumers";
import { gunzipSync } from "node:zlib";

export type TextEncoding = "utf-8" | "utf-16le" | "utf-16be";

/**
 * The encoding of text that starts with these bytes. UTF-16 without a byte-order mark is told by the zero byte of its
 * first character, which no UTF-8 text has.
 */
export function detectEncoding(start: Uint8Array): TextEncoding {
  const [first, second] = start;
  if (first === undefined || second === undefined) return "utf-8";
  if ((first === 0xff && second === 0xfe) || (first !== 0 && second === 0)) return "utf-16le";
  if ((first === 0xfe && second === 0xff) || (first === 0 && second !== 0)) return "utf-16be";
  return "utf-8";
}

/** Far above any file that is read whole. */
const MAX_BYTES = 256 * 2 ** 20;

const tooLarge = (maxBytes: number) =>
  new Error(`it is larger than ${maxBytes / 2 ** 20} MiB, the limit for such a file`);

/** All of a file or a pipe. Like the functions below, it leaves naming the file to the caller. */
export async function readWholeFile(path: string, maxBytes = MAX_BYTES): Promise<Buffer> {
  const status = await stat(path);
  if (!status.isFile() && !status.isFIFO()) throw new Error("it is not a file");
  if (status.size > maxBytes) throw tooLarge(maxBytes);
  const bytes = status.isFile() ? await readFile(path) : await buffer(createReadStream(path, { end: maxBytes }));
  if (bytes.length > maxBytes) throw tooLarge(maxBytes);
  return bytes;
}

function gunzipped(bytes: Buffer, maxBytes: number): Buffer {
  try {
    return gunzipSync(bytes, { maxOutputLength: maxBytes });
  } catch (cause) {
    throw cause instanceof RangeError
      ? tooLarge(maxBytes)
      : new Error("its gzip data is damaged or cut short", { cause });
  }
}

/** Text in UTF-8 or UTF-16, gzipped or not, without its byte-order mark. */
export function decodeText(stored: Buffer, maxBytes = MAX_BYTES): string {
  const bytes = stored[0] === 0x1f && stored[1] === 0x8b ? gunzipped(stored, maxBytes) : stored;
  try {
    return new TextDecoder(detectEncoding(bytes), { fatal: true }).decode(bytes);
  } catch (cause) {
    throw new Error("it is not UTF-8 or UTF-16 text; save it as UTF-8", { cause });
  }
}

export async function readTextFile(path: string, maxBytes = MAX_BYTES): Promise<string> {
  return decodeText(await readWholeFile(path, maxBytes), maxBytes);
}
