// Builds evaluation.json from the episodes of any policy.
import { shareInterval, sum } from "../../utils.js";
import type { Episode } from "./policies.js";
import type { GoldKind, Problem } from "./problems.js";

export type EpisodeResult = ReturnType<typeof episodeResult>;

export function episodeResult(
  index: number,
  { question, kind }: Problem,
  { reward, metrics, faults }: Omit<Episode, "messages">,
) {
  return {
    episode_index: index,
    question_id: question.question_id ?? null,
    difficulty: question.difficulty,
    gold: kind,
    correct: metrics.correctness === 1,
    total_reward: Number.isFinite(reward) ? reward : 0,
    steps: metrics.steps ?? 0,
    error: faults[0] ?? null,
  };
}

/** An episode that failed counts as wrong, and is left out of the two averages. */
function totals(episodes: readonly EpisodeResult[]) {
  const completed = episodes.filter(({ error }) => error === null);
  const correct = episodes.filter((episode) => episode.correct).length;
  const average = (values: number[]) => sum(values) / Math.max(1, values.length);
  return {
    success_rate: correct / episodes.length,
    success_interval: shareInterval(correct / episodes.length, episodes.length),
    avg_reward: average(completed.map(({ total_reward }) => total_reward)),
    avg_steps: average(completed.map(({ steps }) => steps)),
    n_correct: correct,
    n_episodes: episodes.length,
    n_completed: completed.length,
  };
}

export function evaluationOf(episodes: readonly EpisodeResult[]) {
  const kinds: GoldKind[] = ["regular", "empty", "long"];
  const apart = kinds
    .map((kind) => [kind, episodes.filter(({ gold }) => gold === kind)] as const)
    .filter(([, some]) => some.length > 0);
  return {
    ...totals(episodes),
    by_gold: Object.fromEntries(apart.map(([kind, some]) => [kind, totals(some)])),
    episodes,
  };
}

export function evaluationText(evaluation: ReturnType<typeof evaluationOf>): string {
  const percent = (share: number) => `${(100 * share).toFixed(1)}%`;
  return Object.entries({ all: evaluation, ...evaluation.by_gold })
    .map(([name, { success_rate, success_interval, n_correct, n_episodes, avg_reward, avg_steps }]) => {
      const right = `${percent(success_rate)} right (${n_correct} of ${n_episodes}; ${success_interval.map(percent).join(" to ")})`;
      return `${`${name}:`.padStart(10)} ${right}, reward ${avg_reward.toFixed(3)}, ${avg_steps.toFixed(1)} steps`;
    })
    .join("\n");
}
