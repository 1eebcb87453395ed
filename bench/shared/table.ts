type Cells = readonly string[];

export function markdownTable(header: Cells, rows: readonly Cells[]): string {
  return [header, header.map(() => "---"), ...rows].map((cells) => `| ${cells.join(" | ")} |`).join("\n");
}

/** The same, with columns that line up in a terminal too. */
export function formatTable(header: Cells, rows: readonly Cells[]): string {
  const widths = header.map((title, column) => Math.max(title.length, ...rows.map((row) => row[column]?.length ?? 0)));
  const padded = (row: Cells) => widths.map((width, column) => (row[column] ?? "").padEnd(width));
  return markdownTable(padded(header), rows.map(padded));
}
