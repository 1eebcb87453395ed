import type { FileHandle } from "node:fs/promises";
import { parquetMetadataAsync, parquetReadObjects } from "hyparquet";
import { compressors } from "hyparquet-compressors";
import { messageOf } from "../shared/errors.js";
import { isRecord } from "../shared/values.js";
import { readBytes } from "./byte-file.js";
import { badData } from "./errors.js";

/** Gives values the form they have when read from JSON: 64-bit integers as numbers, or as text where those would round. */
function plain(value: unknown): unknown {
  if (value === undefined) return null;
  if (typeof value === "bigint") return Number.isSafeInteger(Number(value)) ? Number(value) : String(value);
  if (value instanceof Date) return value.toJSON();
  if (Array.isArray(value)) return value.map(plain);
  if (!isRecord(value) || value instanceof Uint8Array) return value;
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, plain(item)]));
}

/** Yields the rows of a Parquet file, holding one row group in memory at a time. */
export async function* readParquetRows(handle: FileHandle, name: string): AsyncGenerator<unknown> {
  const { size } = await handle.stat();
  const file = {
    byteLength: size,
    async slice(start: number, end = size): Promise<ArrayBuffer> {
      if (!(start >= 0 && start <= end && end <= size)) throw new Error("it points outside itself");
      const bytes = await readBytes(handle, start, end - start);
      if (bytes.length < end - start) throw new Error("it shrank while being read");
      return bytes.buffer;
    },
  };
  try {
    const metadata = await parquetMetadataAsync(file);
    let rowStart = 0;
    for (const group of metadata.row_groups) {
      const rowEnd = rowStart + Number(group.num_rows);
      // Without `utf8: false`, columns of bytes, such as images, would be mangled into text.
      for (const row of await parquetReadObjects({ file, metadata, compressors, utf8: false, rowStart, rowEnd })) {
        yield plain(row);
      }
      rowStart = rowEnd;
    }
  } catch (error) {
    throw badData(name, `the Parquet file cannot be read (${messageOf(error)}). Is it damaged or cut short?`, error);
  }
}
