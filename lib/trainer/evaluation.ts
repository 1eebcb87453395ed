// Evaluates on held-out rows. Every evaluation of a run uses the same RNG keys, so two of them differ only by
// what the model has learned.

import { algorithmOf } from "../algorithms/index.js";
import { intervalMetrics } from "../common/intervals.js";
import { appendLines } from "../common/json-lines.js";
import { allEqual, type Metrics, mean, passAtK } from "../common/statistics.js";
import { at, sum } from "../common/values.js";
import { evalTemperatureOf } from "../config/derived.js";
import { scoredLength } from "../policy/batch.js";
import { type ExampleSet, withSharedPrefix } from "../rollout/example-set.js";
import { groupOf, type RolloutContext, startSampling } from "../rollout/groups.js";
import { failuresIn, faultNotices, type Outcome, outcomeMetrics, outcomeOf } from "../rollout/metrics.js";
import { findUndecodable } from "../rollout/pictures.js";
import type { PromptSet } from "../rollout/prompt-set.js";
import { type CompletionRecord, completionRecords } from "../runs/completions.js";
import { type MetricWindow, meansOf, sumCounts, withRates } from "../runs/window.js";
import type { RunHooks } from "./hooks.js";
import type { Session } from "./inputs.js";
import { scoredPartOf } from "./task.js";

/** Enough to keep the decode batch full, and few enough to hold in memory. */
const COMPLETIONS_AT_ONCE = 1024;
const PICTURES_AT_ONCE = 64;
const EXAMPLES_AT_ONCE = 256;
const SHOWN_COMPLETIONS = 8;
/** In place of a step number in the sampler's key; training steps count from 1. */
const EVALUATION_KEY = 0;

type Evaluating = Session & Pick<RunHooks, "emit">;

interface Evaluated {
  rows: number;
  metrics: Metrics;
  examples: CompletionRecord[];
}

function rewardIntervals(groups: readonly Outcome[][], names: readonly string[]): Metrics {
  const byRow = (scoreOf: (outcome: Outcome) => number) => groups.map((group) => mean(group.map(scoreOf)));
  return Object.assign(
    intervalMetrics(
      "reward",
      byRow(({ reward }) => reward),
    ),
    ...names.map((name, index) =>
      intervalMetrics(
        `rewards/${name}/mean`,
        byRow(({ results }) => results[index]?.value ?? Number.NaN),
      ),
    ),
  );
}

/** A completion passes a reward that gives it 1 or more. */
function passMetrics(groups: readonly Outcome[][], reward: number, prefix: string): Metrics {
  const samples = groups[0]?.length ?? 0;
  const passes = groups.map((group) => group.filter(({ results }) => (results[reward]?.value ?? 0) >= 1).length);
  const powersOfTwo = Array.from({ length: Math.ceil(Math.log2(samples)) }, (_, power) => 2 ** power);
  return Object.fromEntries(
    [...powersOfTwo, samples].map((k) => [
      `${prefix}pass@${k}`,
      mean(passes.map((count) => passAtK(samples, count, k))),
    ]),
  );
}

async function evaluatePrompts(
  context: Evaluating & RolloutContext,
  prompts: PromptSet,
  step: number,
  logFile: string | undefined,
): Promise<Evaluated> {
  const { emit } = context;
  const { names } = context.scorer;
  const size = context.config.num_generations_eval;
  const most = prompts.maxImageTokens > 0 ? PICTURES_AT_ONCE : COMPLETIONS_AT_ONCE;
  const promptsAtOnce = Math.min(most, Math.ceil(COMPLETIONS_AT_ONCE / size)) * context.world.samplers;
  const positionsFrom = (first: number) =>
    Array.from({ length: Math.min(promptsAtOnce, prompts.length - first) }, (_, offset) => first + offset);
  const outcomes: Outcome[][] = [];
  const examples: CompletionRecord[] = [];
  let entropy = 0;
  const ofAlgorithm: MetricWindow = {};
  for (let done = 0; done < prompts.length; done += promptsAtOnce) {
    emit({ type: "activity", activity: `evaluating, ${done} of ${prompts.length} rows done` });
    const read = await Promise.all(positionsFrom(done).map(prompts.get));
    const skipped = await findUndecodable(context, prompts, read, size);
    const sources = read.filter((_, place) => !skipped.has(place));
    if (sources.length === 0) continue;
    const keyOf = (place: number) => [EVALUATION_KEY, at(sources, place).index];
    const rollouts = await (await startSampling(context, sources, { size, keyOf, trainsNext: false }))();
    const groups = sources.map((source, place) => groupOf(context.config, source, at(rollouts, place)));
    const records = groups.map((group) => completionRecords(step, group.source.position, group, names));
    if (logFile && context.world.isRankZero) await appendLines(logFile, records.flat());
    emit({ type: "evaluated", records: records.flat() });
    examples.push(...records.slice(0, SHOWN_COMPLETIONS - examples.length).flatMap((group) => group.slice(0, 1)));
    outcomes.push(...groups.map(({ episodes }) => episodes.map(outcomeOf)));
    entropy += sum(groups.flatMap(({ episodes }) => episodes.map(({ entropies }) => sum(entropies))));
    const sums = (await algorithmOf(context.config).evaluate?.(context, groups)) ?? {};
    for (const [name, [total, count]] of Object.entries(sums)) {
      const [totalBefore, countBefore] = ofAlgorithm[name] ?? [0, 0];
      ofAlgorithm[name] = [totalBefore + total, countBefore + count];
    }
  }

  const all = outcomes.flat();
  for (const message of [...failuresIn(all, names).map(({ message }) => message), ...faultNotices(all)])
    emit({ type: "notice", message });
  const metrics: Metrics = Object.assign(
    withRates(outcomeMetrics(all, names), context.counters, sumCounts(context.counters, names, all)),
    names.length > 0 && { ...rewardIntervals(outcomes, names), ...passMetrics(outcomes, 0, "") },
    ...names.map((name, reward) => passMetrics(outcomes, reward, `rewards/${name}/`)),
    { entropy: entropy / sum(all.map(({ length }) => length)) },
    names.length > 0 && {
      frac_reward_zero_std: mean(outcomes.map((group) => Number(allEqual(group.map(({ reward }) => reward))))),
    },
    meansOf(ofAlgorithm),
  );
  return { rows: outcomes.length, metrics, examples };
}

async function evaluateExamples({ policy, emit }: Evaluating, examples: ExampleSet): Promise<Evaluated> {
  const totals = { loss: 0, entropy: 0, tokens: 0 };
  for (let done = 0; done < examples.length; done += EXAMPLES_AT_ONCE) {
    emit({ type: "activity", activity: `evaluating, ${done} of ${examples.length} done` });
    const length = Math.min(EXAMPLES_AT_ONCE, examples.length - done);
    const batch = (await Promise.all(Array.from({ length }, (_, offset) => examples.get(done + offset)))).flat();
    for (const { logprobs, entropies } of await policy.forward(withSharedPrefix(batch), 1)) {
      totals.loss -= sum(logprobs);
      totals.entropy += sum(entropies);
    }
    totals.tokens += sum(batch.map(scoredLength));
  }
  const metrics = { loss: totals.loss / totals.tokens, entropy: totals.entropy / totals.tokens };
  return { rows: examples.rows, metrics, examples: [] };
}

/** Appends a line for each completion to `logFile`, if one is given. With no such rows there are no metrics. */
export async function evaluate(
  context: Evaluating,
  rows: "data" | "evalData",
  step: number,
  logFile?: string,
): Promise<Metrics> {
  const { task } = context;
  const config = { ...context.config, temperature: evalTemperatureOf(context.config) };
  const imitated = task.kind === "examples" && task[rows] ? await evaluateExamples(context, task[rows]) : undefined;
  const scored = scoredPartOf(task);
  const prompts = scored?.[rows];
  const sampled = prompts && (await evaluatePrompts({ ...context, ...scored, config }, prompts, step, logFile));
  const result = sampled ?? imitated;
  if (!result) return {};
  // A supervised run's entropy is that of its rows, whether or not it also samples.
  const metrics = { ...sampled?.metrics, ...imitated?.metrics };
  context.emit({ type: "evaluation", step, ...result, metrics });
  return metrics;
}
