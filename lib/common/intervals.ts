// 95% confidence intervals for a mean score over rows, and for the difference between two models on the same rows.
// The row is the unit, because the completions of one prompt are not independent.

import { formatNumber } from "./format.js";
import { type Metrics, mean, present, std } from "./statistics.js";

export type Interval = [low: number, high: number];

const LEVEL = 0.95;
const NORMAL_QUANTILE = 1.959963984540054;
const NO_INTERVAL: Interval = [Number.NaN, Number.NaN];

/** P(|T| < t) for Student's t, where t = sqrt(degrees) tan(angle). Abramowitz and Stegun, 26.7.3 and 26.7.4. */
function centralMass(angle: number, degrees: number): number {
  const [cosine, isOdd] = [Math.cos(angle), degrees % 2 === 1];
  let [series, term] = [0, isOdd ? cosine : 1];
  for (let power = Number(isOdd); power <= degrees - 2; power += 2) {
    series += term;
    term *= (cosine ** 2 * (power + 1)) / (power + 2);
  }
  return isOdd ? (2 / Math.PI) * (angle + Math.sin(angle) * series) : Math.sin(angle) * series;
}

function studentQuantile(degrees: number): number {
  let [low, high] = [0, Math.PI / 2];
  for (let round = 0; round < 50; round++) {
    const middle = (low + high) / 2;
    if (centralMass(middle, degrees) < LEVEL) low = middle;
    else high = middle;
  }
  return Math.sqrt(degrees) * Math.tan(low);
}

const around = (center: number, radius: number): Interval => [center - radius, center + radius];
const clamped = ([low, high]: Interval, least: number): Interval => [Math.max(least, low), Math.min(1, high)];

function student(values: readonly number[]): Interval {
  return around(mean(values), (studentQuantile(values.length - 1) * std(values)) / Math.sqrt(values.length));
}

/** Wilson's interval for a share of `count` trials. It has a width even at 0 and 1. */
export function shareInterval(share: number, count: number): Interval {
  const prior = NORMAL_QUANTILE ** 2 / count;
  const radius = Math.sqrt(prior * share * (1 - share) + prior ** 2 / 4);
  return clamped(around((share + prior / 2) / (1 + prior), radius / (1 + prior)), 0);
}

/** Scores of 0 and 1 get Wilson's interval, and others Student's. */
export function meanInterval(scores: readonly number[]): Interval {
  const known = present(scores);
  if (known.length < 2) return NO_INTERVAL;
  return known.every((score) => score === 0 || score === 1) ? shareInterval(mean(known), known.length) : student(known);
}

/** Of each row's change in score. Changes of -1, 0 and 1 get the interval of Bonett and Price (2012). */
export function differenceInterval(changes: readonly number[]): Interval {
  if (changes.length < 2) return NO_INTERVAL;
  if (!changes.every((change) => change === 0 || Math.abs(change) === 1)) return student(changes);
  const count = changes.length + 2;
  const shareOf = (value: number) => (changes.filter((change) => change === value).length + 1) / count;
  const [up, down] = [shareOf(1), shareOf(-1)];
  return clamped(around(up - down, NORMAL_QUANTILE * Math.sqrt((up + down - (up - down) ** 2) / count)), -1);
}

/** The mean of each row's change in score, with its interval and the number of rows that moved each way. */
export function pairedDifference(changes: readonly number[]) {
  const [low, high] = differenceInterval(changes);
  const count = (sign: number) => changes.filter((change) => Math.sign(change) === sign).length;
  return { value: mean(changes), low, high, rows: changes.length, rose: count(1), fell: count(-1) };
}

export function intervalMetrics(name: string, scores: readonly number[]): Metrics {
  const [low, high] = meanInterval(scores);
  return { [`${name}_ci_low`]: low, [`${name}_ci_high`]: high };
}

/** Such as "0.250 [0.102, 0.495]". */
export function withInterval(metrics: Metrics, name: string): string {
  const [low, high] = [metrics[`${name}_ci_low`], metrics[`${name}_ci_high`]];
  return formatNumber(metrics[name]) + (Number.isFinite(low) ? ` [${formatNumber(low)}, ${formatNumber(high)}]` : "");
}
