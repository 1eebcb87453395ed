import { isUtf8 } from "node:buffer";
import { messageOf } from "../shared/errors.js";
import type { Row } from "../shared/values.js";
import { readChunks } from "./byte-file.js";
import { badData, notUtf8 } from "./errors.js";
import { JsonScanner } from "./json-scanner.js";
import { type Dataset, RowIndex } from "./row-index.js";
import type { UnpackedFile } from "./unpack.js";

const mayNeedRewriting = /[:,[]\s*-?(\d{16}|NaN|Infinity)/;
const stringOrNumber = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*|NaN|Infinity/g;

/** Quotes integers that a double would round, and respells the two words that Python's json module writes. */
function rewrite(token: string): string {
  if (token === "NaN") return "null";
  if (token === "Infinity") return "1e999";
  return /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token)) ? `"${token}"` : token;
}

function parseRow(bytes: Buffer): Row {
  const text = bytes.toString();
  return JSON.parse(mayNeedRewriting.test(text) ? text.replace(stringOrNumber, rewrite) : text);
}

/** Reads JSON lines, or a JSON list of objects. */
export async function openJsonRows({ file, start }: UnpackedFile, name: string): Promise<Dataset> {
  const index = new RowIndex(name, "line");
  const addRow = (bytes: Buffer, offset: number, line: number): void => {
    if (!isUtf8(bytes)) throw badData(index.describe(line), notUtf8);
    try {
      index.add(parseRow(bytes), offset, offset + bytes.length, line);
    } catch (error) {
      throw badData(index.describe(line), `the row is not valid JSON (${messageOf(error)})`, error);
    }
  };
  const scanner = new JsonScanner(start, (line) => index.describe(line), addRow);
  for await (const chunk of readChunks(file, start)) scanner.write(chunk);
  scanner.end();
  return index.toDataset(file, parseRow);
}
