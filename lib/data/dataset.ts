import { dirname, resolve } from "node:path";
import { CohortError, codeOf, messageOf } from "../shared/errors.js";
import type { Row } from "../shared/values.js";
import { badData } from "./errors.js";
import { openJsonRows } from "./json-rows.js";
import { openListedRows, openStreamedRows } from "./object-rows.js";
import { readParquetRows } from "./parquet-rows.js";
import type { Dataset } from "./row-index.js";
import { openTableRows } from "./table-rows.js";
import { type UnpackedFile, unpack } from "./unpack.js";

export type { Dataset };

const givenRowsName = "the data";

/** Takes over the file. */
export async function openUnpacked(unpacked: UnpackedFile, path: string): Promise<Dataset> {
  const { file, format } = unpacked;
  // Parquet stores columns in large compressed blocks, so a shuffled read from it would decode a block for each row.
  if (format === "parquet") return openStreamedRows(readParquetRows(file, path), path).finally(() => file.close());
  try {
    return await (format === "json" ? openJsonRows : openTableRows)(unpacked, path);
  } catch (error) {
    await file.close();
    throw error;
  }
}

export function explainFileError(error: unknown, path: string): unknown {
  if (error instanceof CohortError || codeOf(error) === undefined) return error;
  if (codeOf(error) !== "ENOENT") return badData(path, `the file cannot be read (${messageOf(error)})`, error);
  return badData(path, `there is no such file${resolve(path) === path ? "" : ` in ${process.cwd()}`}`, error);
}

/** Checks every row of a JSONL, JSON, CSV, TSV or Parquet file, a list or a finite stream, and gives access by number. */
export async function openDataset(source: string | readonly Row[] | AsyncIterable<Row>): Promise<Dataset> {
  if (typeof source === "string") {
    const dataset = await unpack(source)
      .then((unpacked) => openUnpacked(unpacked, source))
      .catch((error: unknown) => {
        throw explainFileError(error, source);
      });
    return { ...dataset, folder: dirname(source) };
  }
  if (typeof source === "object" && source !== null) {
    if (Symbol.asyncIterator in source) return openStreamedRows(source, givenRowsName);
    if (Symbol.iterator in source) return openListedRows(source, givenRowsName);
  }
  throw new CohortError("BAD_DATA", "The data must be a file's path, a list of rows or an async iterable of rows.");
}
