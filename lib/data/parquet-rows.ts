import type { FileHandle } from "node:fs/promises";
import { parquetMetadataAsync, parquetReadObjects } from "hyparquet";
import { compressors } from "hyparquet-compressors";
import { CohortError, messageOf } from "../shared/errors.js";
import { readBytes } from "../shared/files.js";
import { isRecord } from "../shared/values.js";
import { badData } from "./errors.js";

/** A group is decoded whole, on the JavaScript heap. */
const MAX_GROUP_ROWS = 10_000_000;
const MAX_GROUP_GIB = 2;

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
      if (group.num_rows > MAX_GROUP_ROWS || group.total_byte_size > MAX_GROUP_GIB * 2 ** 30) {
        const limits = `${MAX_GROUP_ROWS / 1e6} million rows or ${MAX_GROUP_GIB} GiB`;
        throw badData(name, `a row group has more than ${limits}. Write the file with a smaller row_group_size`);
      }
      const rowEnd = rowStart + Number(group.num_rows);
      // Without `utf8: false`, columns of bytes, such as images, would be mangled into text.
      for (const row of await parquetReadObjects({ file, metadata, compressors, utf8: false, rowStart, rowEnd })) {
        yield plain(row);
      }
      rowStart = rowEnd;
    }
  } catch (error) {
    if (error instanceof CohortError) throw error;
    throw badData(name, `the Parquet file cannot be read (${messageOf(error)}). Is it damaged or cut short?`, error);
  }
}
