// What a set of scored groups looked like, under TRL's names, and which calls failed.

import { counted } from "../common/format.js";
import { type Metrics, max, mean, min, std } from "../common/statistics.js";
import { at, sum } from "../common/values.js";
import { scoredLength } from "../policy/batch.js";
import type { EpisodeLog } from "./episode.js";
import type { Episode } from "./groups.js";

/** The part of an episode that metrics need, small enough to keep for a whole evaluation. */
export interface Outcome extends Pick<Episode, "finishReason" | "results" | "reward"> {
  /** Sampled tokens. */
  length: number;
  log?: Omit<EpisodeLog, "messages" | "prompt">;
}

export function outcomeOf(episode: Episode): Outcome {
  const { finishReason, results, reward, log } = episode;
  const outcome = { length: scoredLength(episode), finishReason, results, reward };
  if (!log) return outcome;
  const { messages: _, prompt: __, ...counts } = log;
  return { ...outcome, log: counts };
}

function episodeMetrics(logs: readonly NonNullable<Outcome["log"]>[]): Metrics {
  if (logs.length === 0) return {};
  const total = (name: "turns" | "calls" | "failedCalls" | "malformedCalls") => sum(logs.map((log) => log[name]));
  const ofModel = {
    "episodes/mean_turns": total("turns") / logs.length,
    "tools/call_frequency": total("calls") / logs.length,
    "tools/malformed_frequency": total("malformedCalls") / Math.max(1, total("calls")),
  };
  // An agent runs its tools itself, so their failures are not seen here.
  const branches = logs.flatMap((log) => log.branches ?? []);
  if (branches.length > 0) return { ...ofModel, "episodes/mean_branches": mean(branches) };
  return {
    ...ofModel,
    "tools/failure_frequency": total("failedCalls") / Math.max(1, total("calls")),
    "environment/faults": sum(logs.map(({ faults }) => faults.length)),
  };
}

function lengthMetrics(lengths: readonly number[], suffix: string): Metrics {
  const entries = Object.entries({ mean, min, max });
  return Object.fromEntries(entries.map(([name, of]) => [`completions/${name}_${suffix}`, of(lengths) || 0]));
}

function rewardMetrics(name: string, results: readonly Episode["results"][number][]): Metrics {
  const values = results.map(({ value }) => value ?? Number.NaN);
  const own = new Set(results.flatMap(({ metrics }) => Object.keys(metrics)));
  const ownValues = (key: string) =>
    results.map(({ metrics, isSummed }) =>
      Object.hasOwn(metrics, key) ? Number(metrics[key]) : isSummed ? 0 : Number.NaN,
    );
  return {
    ...Object.fromEntries([...own].map((key) => [`rewards/${name}/${key}`, mean(ownValues(key))])),
    [`rewards/${name}/mean`]: mean(values),
    [`rewards/${name}/std`]: std(values),
    [`rewards/${name}/failures`]: sum(results.map(({ failure }) => Number(failure !== undefined))),
  };
}

export function outcomeMetrics(outcomes: readonly Outcome[], rewardNames: readonly string[]): Metrics {
  const rewards = outcomes.map(({ reward }) => reward);
  const stopped = outcomes.filter(({ finishReason }) => finishReason === "stop");
  return Object.assign(
    rewardNames.length > 0 ? { reward: mean(rewards), reward_std: std(rewards) } : {},
    ...rewardNames.map((name, index) =>
      rewardMetrics(
        name,
        outcomes.map(({ results }) => at(results, index)),
      ),
    ),
    lengthMetrics(
      outcomes.map(({ length }) => length),
      "length",
    ),
    lengthMetrics(
      stopped.map(({ length }) => length),
      "terminated_length",
    ),
    { "completions/clipped_ratio": 1 - stopped.length / outcomes.length },
    episodeMetrics(outcomes.flatMap(({ log }) => log ?? [])),
  );
}

export interface RewardFailures {
  name: string;
  /** Whether no call of this reward succeeded. */
  all: boolean;
  message: string;
}

/** One entry for each reward that failed at least once. */
export function failuresIn(outcomes: readonly Outcome[], rewardNames: readonly string[]): RewardFailures[] {
  return rewardNames.flatMap((name, index) => {
    const failures = outcomes.flatMap(({ results }) => at(results, index).failure ?? []);
    if (failures.length === 0) return [];
    const message = `Reward ${name} failed on ${failures.length} of ${counted(outcomes.length, "completion")}. The first: ${failures[0]}`;
    return [{ name, all: failures.length === outcomes.length, message }];
  });
}

/** What to tell of an environment's calls that failed in episodes which went on. */
export function faultNotices(outcomes: readonly Outcome[]): string[] {
  const faults = outcomes.flatMap(({ log, results }) => (results[0]?.failure === undefined && log?.faults) || []);
  return faults.length > 0
    ? [
        `The environment failed in ${counted(faults.length, "call")}, and the model was told so. The first: ${faults[0]}`,
      ]
    : [];
}
