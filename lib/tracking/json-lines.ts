import { createReadStream, existsSync } from "node:fs";
import { appendFile, truncate } from "node:fs/promises";
import { createInterface } from "node:readline";
import { isRecord } from "../shared/values.js";

/** NaN becomes null. */
export function appendLines(path: string, records: readonly object[]): Promise<void> {
  return appendFile(path, records.map((record) => `${JSON.stringify(record)}\n`).join(""));
}

function stepOf(line: string): number {
  try {
    const record: unknown = JSON.parse(line);
    return isRecord(record) ? Number(record.step) : Number.NaN;
  } catch {
    return Number.NaN;
  }
}

/** Cuts a log at its first line that is torn or later than `step`, so that a resumed run repeats nothing. */
export async function dropLinesAfter(path: string, step: number): Promise<void> {
  if (!existsSync(path)) return;
  const input = createReadStream(path);
  let kept = 0;
  for await (const line of createInterface({ input })) {
    if (!(stepOf(line) <= step)) break;
    kept += Buffer.byteLength(line) + 1;
  }
  input.destroy();
  await truncate(path, kept);
}
