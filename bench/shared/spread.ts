import { at } from "../../lib/common/values.js";

export interface Spread {
  median: number;
  min: number;
  max: number;
}

export function spreadOf(values: readonly number[]): Spread {
  const sorted = values.toSorted((a, b) => a - b);
  const middle = (sorted.length - 1) / 2;
  return {
    median: (at(sorted, Math.floor(middle)) + at(sorted, Math.ceil(middle))) / 2,
    min: at(sorted, 0),
    max: at(sorted, sorted.length - 1),
  };
}

export function formatSpread({ median, min, max }: Spread): string {
  const range = min === max ? "" : ` (${min.toPrecision(3)} to ${max.toPrecision(3)})`;
  return median.toPrecision(3) + range;
}
