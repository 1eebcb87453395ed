import { strip } from "../text/characters.js";
import { type Grid, layOut, Room, type WrittenCell } from "./grid.js";

function runsOfLinesWithBar(text: string): string[][] {
  const runs: string[][] = [[]];
  for (const line of text.split("\n")) {
    if (line.includes("|")) runs.at(-1)?.push(line);
    else if (runs.at(-1)?.length) runs.push([]);
  }
  return runs.filter((run) => run.length >= 2);
}

function rowOf(line: string, row: number): WrittenCell[] {
  const texts = line.split("|").map(strip);
  return texts
    .slice(texts[0] === "" ? 1 : 0, texts.at(-1) === "" ? -1 : undefined)
    .map((text, column) => ({ text, isHeading: row === 0 || column === 0, rowspan: 1, colspan: 1 }));
}

/** As the benchmark reads them: no separator row is needed, and a bar cannot be escaped. Undefined is too large. */
export function markdownTables(text: string): (Grid | undefined)[] {
  const room = new Room();
  return runsOfLinesWithBar(text)
    .map((lines) => lines.filter((line) => !/^[-:| ]*$/.test(strip(line))).map(rowOf))
    .filter((rows) => rows.length > 0)
    .map((rows) => layOut(rows, room));
}
