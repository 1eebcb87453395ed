// The scores of evaluations side by side, and how each differs from the first on the same rows.
import type { Difference, Estimate, RunData } from "../types.js";
import { element, figure, table, tableRow } from "./elements.js";

const withSign = (value: number | null) => `${value !== null && value > 0 ? "+" : ""}${figure(value)}`;

export function estimateText({ value, low, high }: Estimate, format: typeof withSign = figure): string {
  return format(value) + (low === null || high === null ? "" : ` [${format(low)}, ${format(high)}]`);
}

export function differenceText(difference: Difference): string {
  const { low, high, rows, rose, fell } = difference;
  const verdict = Number(low) > 0 ? "higher" : Number(high) < 0 ? "lower" : "within noise";
  return `${estimateText(difference, withSign)}, ${verdict}: of ${rows} rows, ${rose} rose and ${fell} fell`;
}

export const evaluationsIn = (runs: readonly RunData[]) =>
  runs.flatMap(({ name, evaluation }) => (evaluation ? [{ name, ...evaluation }] : []));

export function scoresView(runs: readonly RunData[]): HTMLElement[] {
  const evaluated = evaluationsIn(runs);
  const [first] = evaluated;
  if (!first) return [];
  const paired = evaluated.filter(({ differences }) => differences.length > 0);
  const metrics = new Set(
    evaluated.flatMap(({ scores, differences }) => [...scores, ...differences].map(([name]) => name)),
  );
  const rows = [...metrics].map((metric) => {
    function cell<Value>(all: [string, Value][], text: (value: Value) => string): string {
      const found = all.find(([name]) => name === metric);
      return found ? text(found[1]) : "";
    }
    return tableRow("td", [
      metric,
      ...evaluated.map(({ scores }) => cell(scores, estimateText)),
      ...paired.map(({ differences }) => cell(differences, differenceText)),
    ]);
  });
  const header = [
    "Score",
    ...evaluated.map(({ name }) => name),
    ...paired.map(({ name }) => `${name} − ${first.name}`),
  ];
  const hint = `Brackets are 95% intervals over rows.${paired.length > 0 ? " A difference is paired: each row is compared with itself." : ""}`;
  return [element("div", "bar", element("h2", "", "Scores"), element("span", "faint", hint)), table(header, rows)];
}
