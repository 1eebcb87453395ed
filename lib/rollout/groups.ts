// Samples a group for each prompt and scores it. A completion is scored while the others are still being sampled.
import type { RunConfig } from "../config/index.js";
import { weightedSum } from "../objective/advantages.js";
import type { Engine, SampledRow } from "../policy/engine.js";
import type { Score, Scorer } from "../rewards/scorer.js";
import { untilAborted } from "../shared/deferred.js";
import { at } from "../shared/values.js";
import type { PromptRow } from "./prompt-set.js";

export interface Episode extends SampledRow {
  text: string;
  /** What each reward returned. */
  results: Score[];
  /** Each reward's value as it counts, and their weighted sum. NaN where there is none. */
  scores: number[];
  reward: number;
}

export interface Group {
  source: PromptRow;
  episodes: Episode[];
}

export interface RolloutContext {
  config: RunConfig;
  engine: Engine;
  scorer: Scorer;
  signal?: AbortSignal;
}

/** With no score for failures, one failed call takes the whole completion out: a partial sum would rank it unfairly. */
function countedScores(results: readonly Score[], onFailure: number | null): number[] {
  const leftOut = onFailure === null && results.some(({ failure }) => failure !== undefined);
  return results.map(
    ({ value, failure }) => (leftOut ? null : failure === undefined ? value : onFailure) ?? Number.NaN,
  );
}

async function scoreGroup(context: RolloutContext, source: PromptRow, rows: Promise<SampledRow>[]): Promise<Group> {
  const { config, engine, scorer } = context;
  const decoded = rows.map((row) =>
    row.then(async (sampled) => ({ ...sampled, text: await engine.tokenizer.decode(sampled.tokens) })),
  );
  const inputs = decoded.map(async (row) => {
    const { text, tokens, finishReason } = await row;
    return { prompt: source.prompt, completion: text, completionIds: [...tokens], finishReason, row: source.row };
  });
  const [sampled, allResults] = await Promise.all([Promise.all(decoded), scorer.scoreGroup(inputs)]);
  const episodes = sampled.map((row, member) => {
    const results = at(allResults, member);
    const scores = countedScores(results, config.reward_on_failure);
    return { ...row, results, scores, reward: weightedSum(scores, config.reward_weights) };
  });
  return { source, episodes };
}

/** `keyOf` names each group's randomness; see `GroupRequest`. */
export function sampleGroups(
  context: RolloutContext,
  sources: readonly PromptRow[],
  size: number,
  keyOf: (source: PromptRow, place: number) => number[],
): Promise<Group[]> {
  const { config, engine, signal } = context;
  const rows = engine.sample(
    sources.map((source, place) => ({ prompt: source.ids, size, key: [config.seed, ...keyOf(source, place)] })),
    {
      maxTokens: config.max_completion_length,
      temperature: config.temperature,
      topK: config.top_k,
      topP: config.top_p,
      minP: config.min_p ?? 0,
      repetitionPenalty: config.repetition_penalty,
      stopStrings: config.stop_strings,
    },
    signal,
  );
  return untilAborted(
    Promise.all(sources.map((source, place) => scoreGroup(context, source, at(rows, place)))),
    signal,
  );
}
