// Samples a group for each prompt and scores it. A completion is scored while the others are still being sampled.
import type { SamplingSettings } from "../../bindings/types.js";
import type { Tokenizer } from "../chat/tokenizer.js";
import { parseTurn } from "../chat/tool-calls.js";
import { untilAborted } from "../common/deferred.js";
import type { RewardInput } from "../common/reward-types.js";
import { weightedSum } from "../common/statistics.js";
import { at, chunks } from "../common/values.js";
import type { OptionValues, RunConfig } from "../config/schema.js";
import type { World } from "../distributed/world.js";
import type { TokenPolicy } from "../policy/policy.js";
import type { SampledRow } from "../policy/rows-in-flight.js";
import type { AgentRunner } from "./agents/runner.js";
import type { Environment } from "./environments/types.js";
import { type EpisodeLog, type EpisodeRow, EpisodeRunner } from "./episode.js";
import type { PromptRow } from "./prompt-set.js";
import type { Score, Scorer } from "./rewards/scorer.js";

/** A completion and what each reward returned for it: all that crosses between ranks or waits in a checkpoint. */
export interface Rollout extends SampledRow, Pick<EpisodeRow, "branches"> {
  text: string;
  results: Score[];
  log?: EpisodeLog;
  /** The rank that may still hold its activations. It is not read back from a checkpoint. */
  sampledBy?: number;
}

export interface Episode extends Rollout {
  /** Each reward's value as it counts, and their weighted sum. NaN where there is none. */
  scores: number[];
  reward: number;
}

export interface Group {
  source: PromptRow;
  episodes: Episode[];
  /** Earlier draws that scored too low, and are not trained on. */
  replaced?: Episode[];
}

export const samplesOf = ({ episodes, replaced = [] }: Group) => [...episodes, ...replaced];

/** Only one completion carries them, so that they are sent and stored once. */
export const promptRoutesOf = (group: Group) => samplesOf(group).find(({ promptRoutes }) => promptRoutes)?.promptRoutes;

export interface RolloutContext {
  config: RunConfig;
  policy: Pick<TokenPolicy, "sample" | "engine">;
  world: World;
  tokenizer: Tokenizer;
  scorer: Scorer;
  environment: Environment | undefined;
  agentRunner?: AgentRunner;
}

/** With no score for failures, one failed call takes the whole completion out: a partial sum would rank it unfairly. */
function countedScores(results: readonly Score[], onFailure: number | null): number[] {
  const leftOut = onFailure === null && results.some(({ failure }) => failure !== undefined);
  return results.map(
    ({ value, failure }) => (leftOut ? null : failure === undefined ? value : onFailure) ?? Number.NaN,
  );
}

export function groupOf(config: RunConfig, source: PromptRow, rollouts: readonly Rollout[]): Group {
  const episodes = rollouts.map((rollout) => {
    const scores = countedScores(rollout.results, config.reward_on_failure);
    return { ...rollout, scores, reward: weightedSum(scores, config.reward_weights) };
  });
  return { source, episodes };
}

async function scoreGroup(
  { tokenizer, scorer }: RolloutContext,
  source: PromptRow,
  rows: readonly (EpisodeRow | Promise<EpisodeRow>)[],
): Promise<Rollout[]> {
  const decoded = rows.map(async (row) => ({
    ...(await row),
    text: await tokenizer.decode((await row).tokens),
  }));
  const inputs = decoded.map(async (row): Promise<RewardInput> => {
    const { text, tokens, mask, finishReason, log, lastTurn, startsInThinking = source.startsInThinking } = await row;
    // Rewards that read an answer must not find it in what a tool said.
    const completion = mask ? await tokenizer.decode(lastTurn ?? tokens.subarray(mask.lastIndexOf(0) + 1)) : text;
    const { thinking, reply } = parseTurn(completion, "tagged", startsInThinking);
    return {
      prompt: log?.prompt ?? source.prompt,
      completion,
      thinking,
      reply,
      completionIds: [...tokens],
      finishReason,
      row: source.row,
      ...(log && { messages: log.messages }),
    };
  });
  const [sampled, results] = await Promise.all([Promise.all(decoded), scorer.scoreGroup(inputs)]);
  return sampled.map(({ score, agentScore, lost, startsInThinking: _, lastTurn: __, ...row }, member) => {
    const all = [...(score ? [score] : []), ...at(results, member), ...(agentScore ? [agentScore] : [])];
    return { ...row, results: lost ? all.map(() => ({ value: null, metrics: {}, failure: lost })) : all };
  });
}

function withSampler<Row extends SampledRow>(rows: readonly Row[], rank: number): Row[] {
  return rows.map((row) => ({ ...row, sampledBy: rank }));
}

export interface GroupSettings {
  size: number;
  /** The key of a group's counter-based RNG; see `GroupRequest`. */
  keyOf(place: number): number[];
  trainsNext: boolean;
}

type FilterName = "temperature" | "top_k" | "top_p" | "min_p" | "repetition_penalty" | "stop_strings";

export function filtersOf(config: Pick<OptionValues, FilterName>): SamplingSettings {
  return {
    temperature: config.temperature,
    topK: config.top_k,
    topP: config.top_p,
    minP: config.min_p ?? 0,
    repetitionPenalty: config.repetition_penalty,
    stopStrings: config.stop_strings,
  };
}

/** This rank's completions, by group. With an environment or an agent, each is a whole episode. */
async function sampleParts(
  { config, policy, world, tokenizer, environment, agentRunner }: RolloutContext,
  sources: readonly PromptRow[],
  { size, keyOf, trainsNext }: GroupSettings,
): Promise<{ group: number; rows: Promise<EpisodeRow>[] }[]> {
  const maxReplies = config.max_tool_calling_iterations ?? Number.POSITIVE_INFINITY;
  const runners = sources.map((): EpisodeRunner[] => []);
  const prompts = sources.map((source, group) => ({
    prompt: source.ids,
    pictures: source.pictures,
    key: [config.seed, ...keyOf(group)],
    responder:
      environment &&
      (() => {
        const runner = new EpisodeRunner(environment, tokenizer, source, maxReplies);
        at(runners, group).push(runner);
        return runner.respond;
      }),
  }));
  const settings = {
    n: size,
    maxTokens: config.max_completion_length,
    turnTokens: config.max_turn_length ?? undefined,
    ...filtersOf(config),
    keepsActivations: trainsNext,
    recordsRoutes: trainsNext && config.router_replay !== false,
  };
  if (agentRunner) {
    const groups = prompts.map(({ key }, group) => ({ key, row: at(sources, group).row }));
    return agentRunner.sample({ engine: policy.engine, world }, groups, settings);
  }
  return (await policy.sample(prompts, settings, world.signal)).map(({ group, rows }) => ({
    group,
    rows: rows.map((row, member) => {
      const finished = at(runners, group)[member]?.run(row) ?? row;
      finished.catch(() => {});
      return finished;
    }),
  }));
}

/**
 * Starts this rank's share of the sampling. The function that it returns waits for all ranks, and gives each of them
 * every group's rollouts.
 */
export async function startSampling(
  context: RolloutContext,
  sources: readonly PromptRow[],
  settings: GroupSettings,
): Promise<() => Promise<Rollout[][]>> {
  const { world } = context;
  const { samplers, samplerIndex, signal } = world;
  const parts = await sampleParts(context, sources, settings);
  const rows = parts.map((part) => part.rows);

  function scoreAll(places: readonly number[], groups: readonly (EpisodeRow | Promise<EpisodeRow>)[][]) {
    const scored = places.map(async (place, index) => ({
      place,
      rollouts: await scoreGroup(context, at(sources, place), at(groups, index)),
    }));
    const all = untilAborted(Promise.all(scored), signal);
    all.catch(() => {});
    return all;
  }
  const scoring =
    sources.length >= samplers
      ? scoreAll(
          parts.map(({ group }) => group),
          rows,
        )
      : undefined;

  /** A reward may need its whole group, so a group that spans ranks is put together first, and one rank scores it. */
  function scoreSpanningGroups(sampled: EpisodeRow[][]) {
    const groups = chunks(sampled.flatMap(withSampler), settings.size);
    const mine = samplerIndex !== undefined && samplerIndex < groups.length ? [samplerIndex] : [];
    return scoreAll(
      mine,
      mine.map((place) => at(groups, place)),
    );
  }

  return async () => {
    const scored = scoring ?? scoreSpanningGroups(await world.gatherOrStop(Promise.all(rows.flat())));
    const all = (await world.gatherOrStop(scored)).flatMap((groups, rank) =>
      groups.map(({ place, rollouts }) => ({ place, rollouts: scoring ? withSampler(rollouts, rank) : rollouts })),
    );
    return all.sort((a, b) => a.place - b.place).map(({ rollouts }) => rollouts);
  };
}
