/** A value from SQLite. Its integers are bigints, so a number is always a REAL. */
export type Cell = string | number | bigint | null;

export function cellText(cell: Cell): string {
  if (cell === null) return "NULL";
  return typeof cell === "number" && Number.isSafeInteger(cell) ? cell.toFixed(1) : String(cell);
}

export const rowText = (row: readonly Cell[]) => row.map(cellText).join(" | ");
