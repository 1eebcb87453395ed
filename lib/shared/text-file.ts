import { readFile } from "node:fs/promises";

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

/**
 * The text of a small file in UTF-8 or UTF-16, without its byte-order mark. Errors of the file system pass through.
 * Bytes that are not text in either encoding are an error, whose message leaves naming the file to the caller.
 */
export async function readTextFile(path: string): Promise<string> {
  const bytes = await readFile(path);
  try {
    return new TextDecoder(detectEncoding(bytes), { fatal: true }).decode(bytes);
  } catch (cause) {
    throw new Error("it is not UTF-8 or UTF-16 text; save it as UTF-8", { cause });
  }
}
