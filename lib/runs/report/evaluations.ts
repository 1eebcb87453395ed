// Reads the scores of the eval command's folders, and compares two of them row by row.
import { createHash } from "node:crypto";
import { existsSync } from "node:fs";
import { isDeepStrictEqual } from "node:util";
import { counted } from "../../common/format.js";
import { type Interval, meanInterval, pairedDifference } from "../../common/intervals.js";
import { mean } from "../../common/statistics.js";
import { isRecord, type Row } from "../../common/values.js";
import { numberOrNull, readLog, turnsOf } from "./groups.js";
import { ownMetricIn, scoreNamesIn } from "./page/metric-names.js";
import type { Difference, Estimate, EvaluationData } from "./types.js";

/** A score for each row: the mean over its completions. */
type RowScores = Map<string, number>;

export interface ScoredEvaluation {
  scores: EvaluationData["scores"];
  byRow: Map<string, RowScores>;
  /** What the total reward is made of. Totals that differ in it cannot be compared. */
  weights: Map<string, unknown>;
}

function estimateOf(value: unknown, [low, high]: Interval): Estimate {
  return { value: numberOrNull(value), low: numberOrNull(low), high: numberOrNull(high) };
}

/** The last turn is the same with or without a chat template and a system prompt, and tells one data set from another. */
function rowKeyOf({ row, group, prompt }: Row): string {
  const question = turnsOf(prompt).at(-1)?.text ?? "";
  return `${row ?? group} ${createHash("sha256").update(question).digest("base64")}`;
}

const entriesOf = (value: unknown) => (isRecord(value) ? Object.entries(value) : []);

/**
 * A line has its rewards' own metrics by key alone. With several rewards, `metricNames` tells whose a key is, unless two
 * share it.
 */
function ownMetricsOf({ rewards, metrics }: Row, metricNames: readonly string[]): [name: string, value: unknown][] {
  const names = entriesOf(rewards).map(([name]) => name);
  return entriesOf(metrics).flatMap(([key, value]): [string, unknown][] => {
    const owned = names.map((reward) => `rewards/${reward}/${key}`).filter(ownMetricIn);
    const [name, ...others] = names.length === 1 ? owned : owned.filter((each) => metricNames.includes(each));
    return name !== undefined && others.length === 0 ? [[name, value]] : [];
  });
}

async function readRowScores(path: string, metricNames: readonly string[]): Promise<Map<string, RowScores>> {
  const all = new Map<string, Map<string, number[]>>();
  const linesWith = new Map<string, number>();
  let lines = 0;
  for await (const { record } of existsSync(path) ? readLog(path) : []) {
    if (!record) continue;
    lines++;
    const own = ownMetricsOf(record, metricNames);
    for (const [name] of own) linesWith.set(name, (linesWith.get(name) ?? 0) + 1);
    const values = [
      ["reward", record.reward] as const,
      ...entriesOf(record.rewards).map(([name, value]) => [`rewards/${name}/mean`, value] as const),
      ...own,
    ];
    const row = rowKeyOf(record);
    for (const [name, value] of values) {
      if (typeof value !== "number") continue;
      const rows = all.get(name) ?? new Map<string, number[]>();
      all.set(name, rows.set(row, [...(rows.get(row) ?? []), value]));
    }
  }
  // A metric that some completions lack may count there as 0 or as unknown, and a line does not say which.
  const whole = [...all].filter(([name]) => (linesWith.get(name) ?? lines) === lines);
  return new Map(whole.map(([name, rows]) => [name, new Map([...rows].map(([row, values]) => [row, mean(values)]))]));
}

/** `stated` is evaluation.json. The intervals come from the completions, so that a folder of any release or recipe gets them. */
export async function readEvaluation(stated: Row, completions: string, config: Row): Promise<ScoredEvaluation> {
  const byRow = await readRowScores(completions, Object.keys(stated));
  const names = new Set([...byRow.keys(), ...Object.keys(stated).filter((name) => typeof stated[name] === "number")]);
  const scores = scoreNamesIn([...names]).map((name): [string, Estimate] => {
    const values = [...(byRow.get(name)?.values() ?? [])];
    return [name, estimateOf(numberOrNull(stated[name]) ?? mean(values), meanInterval(values))];
  });
  const rewards = [...byRow.keys()].filter((name) => name !== "reward" && !ownMetricIn(name));
  const weights = Array.isArray(config.reward_weights) ? config.reward_weights : [];
  return { scores, byRow, weights: new Map(rewards.map((name, index) => [name, weights[index] ?? 1])) };
}

function differenceOf(before: RowScores, after: RowScores): Difference {
  const changes = [...after].flatMap(([row, score]) => (before.has(row) ? score - Number(before.get(row)) : []));
  const { value, low, high, ...counts } = pairedDifference(changes);
  return { ...estimateOf(value, [low, high]), ...counts };
}

/** `name` is that of `first`. The notes say what could not be compared. */
export function compareEvaluations(
  name: string,
  first: ScoredEvaluation,
  later: ScoredEvaluation,
): Pick<EvaluationData, "differences"> & { notes: string[] } {
  const [ours, theirs] = [later.byRow.get("reward"), first.byRow.get("reward")];
  if (!ours || !theirs) return { differences: [], notes: [`There are no rewards to pair with those of ${name}.`] };
  const shared = differenceOf(theirs, ours).rows;
  if (shared === 0) return { differences: [], notes: [`It has no row in common with ${name}, so nothing is paired.`] };
  const notes: string[] = [];
  if (shared < Math.max(ours.size, theirs.size))
    notes.push(`It is paired with ${name} on only the ${counted(shared, "row")} that both have scored.`);
  const hasSameTotal = isDeepStrictEqual(first.weights, later.weights);
  if (!hasSameTotal) notes.push(`Its rewards or their weights are not those of ${name}, so the totals are not paired.`);
  const metrics = hasSameTotal
    ? later.scores.map(([metric]) => metric)
    : [...later.byRow.keys()].filter((metric) => metric !== "reward");
  const differences = metrics.flatMap((metric): EvaluationData["differences"] => {
    const [before, after] = [first.byRow.get(metric), later.byRow.get(metric)];
    return before && after ? [[metric, differenceOf(before, after)]] : [];
  });
  return { differences, notes };
}
