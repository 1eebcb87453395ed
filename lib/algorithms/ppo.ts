// PPO with a value head, as TRL 0.11 has it: a step samples one batch, and then makes several epochs of updates on it.
// The lists of an experience hold only sampled tokens, so one that an environment inserted is no step in time.

import { z } from "zod";
import type { StepResult, TokenScores } from "../../bindings/types.js";
import { counted } from "../common/format.js";
import { permutation } from "../common/random.js";
import { type Metrics, mean, std } from "../common/statistics.js";
import { at, chunks, sum } from "../common/values.js";
import { PPO_LEARNING_RATE, type PpoSettings, ppoOptions } from "../config/options/ppo.js";
import { optionNamesIn, type RunConfig, rowsPerStep, trainerCount } from "../config/schema.js";
import type { Describe } from "../config/usage.js";
import {
  overTokens,
  type RowLoss,
  type RowStatistics,
  scoredOf,
  type TokenRow,
  type TrainingRow,
} from "../policy/batch.js";
import { type Loss, lossSettingsOf } from "../policy/loss.js";
import type { PolicyMethods } from "../policy/policy.js";
import type { Episode } from "../rollout/groups.js";
import { type Algorithm, type Credit, clippedLossOf, groupsText, rowsOf, stored } from "./algorithm.js";
import { correctionMetrics } from "./loss-metrics.js";

// Rewards and advantages.

/** What one step hands to the next. */
export const ppoState = z.object({
  klCoefficient: z.number(),
  /** Of all scores so far, before any scaling. `squares` sums their squared distances from the mean. */
  scores: z.object({ count: stored.count, mean: z.number(), squares: z.number() }),
});
export type PpoState = z.infer<typeof ppoState>;

export interface Trajectory {
  score: number;
  penalties: readonly number[];
  values: readonly number[];
}

const FLOAT32_EPSILON = 2 ** -23;
const MAX_KL_ERROR = 0.2;

const clamp = (value: number, bound: number) => Math.max(-bound, Math.min(bound, value));

export function withScores(before: PpoState["scores"], scores: readonly number[]): PpoState["scores"] {
  let { count, mean, squares } = before;
  for (const score of scores) {
    const distance = score - mean;
    mean += distance / ++count;
    squares += distance * (score - mean);
  }
  return { count, mean, squares };
}

/** `seen` includes this score's batch. Scores that have all been alike have no scale, and are not divided. */
export function scaledScore(settings: PpoSettings, seen: PpoState["scores"], score: number): number {
  const spread = seen.squares > 0 ? Math.sqrt(seen.squares / (seen.count - 1)) + FLOAT32_EPSILON : 1;
  const scaled = settings.use_score_scaling ? (score - (settings.use_score_norm ? seen.mean : 0)) / spread : score;
  return clamp(scaled, settings.score_clip ?? Number.POSITIVE_INFINITY);
}

/** Of a token's log-prob less the reference's. */
export const PENALTIES: Record<Exclude<PpoSettings["kl_penalty"], "full">, (gap: number) => number> = {
  kl: (gap) => gap,
  abs: Math.abs,
  mse: (gap) => gap ** 2 / 2,
};

function whitened(rows: readonly number[][], keepsMean: boolean): number[][] {
  const all = rows.flat();
  const [center, scale] = [mean(all), Math.sqrt((std(all) || 0) ** 2 + 1e-8)];
  return rows.map((row) => row.map((value) => (value - center) / scale + (keepsMean ? center : 0)));
}

/** Generalized advantage estimation (Schulman et al., 2016). The value past a row's end is 0, even if it was cut off. */
export function gae(rewards: readonly number[], values: readonly number[], gamma: number, lambda: number): number[] {
  const advantages = rewards.map(() => 0);
  for (let token = rewards.length - 1; token >= 0; token--) {
    const delta = at(rewards, token) + gamma * (values[token + 1] ?? 0) - at(values, token);
    advantages[token] = delta + gamma * lambda * (advantages[token + 1] ?? 0);
  }
  return advantages;
}

/** The advantages are whitened over the whole batch, after the returns have been taken from them. */
export function estimate(
  settings: PpoSettings,
  klCoefficient: number,
  batch: readonly Trajectory[],
): { advantages: number[]; returns: number[] }[] {
  const earned = batch.map(({ score, penalties }) =>
    penalties.map((penalty, token) => (token === penalties.length - 1 ? score : 0) - klCoefficient * penalty),
  );
  const rewards = settings.whiten_rewards ? whitened(earned, true) : earned;
  const raw = batch.map(({ values }, row) => gae(at(rewards, row), values, settings.gamma, settings.lam));
  return whitened(raw, false).map((advantages, row) => ({
    advantages,
    returns: at(batch, row).values.map((value, token) => value + at(at(raw, row), token)),
  }));
}

/** The mean over rows of each one's summed penalties. */
export const klOf = (batch: readonly Trajectory[]) => mean(batch.map(({ penalties }) => sum(penalties)));

/** The controller of Ziegler et al. (2019). A batch far larger than the horizon cannot turn the penalty into a bonus. */
export function nextKlCoefficient(settings: PpoSettings, coefficient: number, batch: readonly Trajectory[]): number {
  if (!settings.adap_kl_ctrl || batch.length === 0) return coefficient;
  const error = clamp(klOf(batch) / settings.target - 1, MAX_KL_ERROR);
  return coefficient * Math.max(MAX_KL_ERROR, 1 + (error * batch.length) / settings.horizon);
}

// From scored completions to experience: old log-probs, values, penalties, advantages and returns.

/** How one step is taken, in a run and in the library alike. */
export interface PpoPlan {
  settings: PpoSettings;
  /** The temperature, and any correction for the sampler. */
  loss: Loss & { temperature: number };
  /** Over all processes. */
  miniBatchSize: number;
  accumulationSteps: number;
  /** Decides the order of the rows in each epoch. */
  shuffleKey: number[];
  learningRate: number;
  step(): Promise<StepResult>;
}

export interface ScoredCompletion extends TokenRow {
  score: number;
  /** What the sampler saw, if that is what the trainer would. It saves a pass. */
  exact?: TokenScores;
  /** For the correction. */
  sampler?: Float32Array;
}

/** The lists hold only sampled tokens. Completions that are alike are one object, and are computed once. */
interface Experience extends Trajectory {
  old: number[];
  advantages: number[];
  returns: number[];
  row: Omit<TrainingRow, "weight">;
}

/** For each row, the first that is like it. Equal prompts become one array, so that the engine shares them. */
function firstAlike(rows: readonly ScoredCompletion[]): ScoredCompletion[] {
  const prompts = new Map<string | Int32Array, { prompt: Int32Array; rows: Map<string, ScoredCompletion> }>();
  return rows.map((row) => {
    const promptKey = row.pictures ? row.prompt : row.prompt.join();
    const same = prompts.get(promptKey) ?? { prompt: row.prompt, rows: new Map() };
    const key = `${row.score} ${row.tokens} ${row.mask} ${row.branches?.map(({ key, length }) => key + length)}`;
    const first = same.rows.get(key) ?? { ...row, prompt: same.prompt };
    prompts.set(promptKey, same);
    same.rows.set(key, first);
    return first;
  });
}

async function penaltiesOf(
  policy: PolicyMethods,
  { settings, loss: { temperature } }: PpoPlan,
  rows: readonly TokenRow[],
  old: readonly TokenScores[],
): Promise<Float32Array[]> {
  // Before the first update the policy is the reference, and no pass is needed to see that.
  if (settings.init_kl_coef === 0 || policy.updates === 0)
    return rows.map(({ tokens }) => new Float32Array(tokens.length));
  if (settings.kl_penalty === "full") return policy.divergences(rows, temperature);
  const penalty = PENALTIES[settings.kl_penalty];
  return (await policy.forward(rows, temperature, true)).map(({ logprobs }, row) =>
    logprobs.map((reference, token) => penalty(at(at(old, row).logprobs, token) - reference)),
  );
}

/** Every row needs a sampled token. `seen` is the state's scores with these added. */
async function gatherExperience(
  policy: PolicyMethods,
  plan: PpoPlan,
  state: PpoState,
  given: readonly ScoredCompletion[],
): Promise<{ batch: Experience[]; seen: PpoState["scores"] }> {
  const { settings, loss } = plan;
  const alike = firstAlike(given);
  const rows = [...new Set(alike)];
  const exact = rows.flatMap((row) => row.exact ?? []);
  const old = exact.length === rows.length ? exact : await policy.forward(rows, loss.temperature);
  const penalties = await penaltiesOf(policy, plan, rows, old);
  const seen = withScores(
    state.scores,
    given.map(({ score }) => score),
  );

  const placeOf = new Map(rows.map((row, place) => [row, place]));
  const places = alike.map((row) => placeOf.get(row) ?? -1);
  const trajectories = rows.map((row, place) => ({
    score: scaledScore(settings, seen, row.score),
    penalties: scoredOf(at(penalties, place), row),
    values: scoredOf(at(old, place).values ?? [], row),
  }));
  const estimates = estimate(
    settings,
    state.klCoefficient,
    places.map((place) => at(trajectories, place)),
  );
  const estimateAt = new Map(places.map((place, index) => [place, at(estimates, index)]));
  const experiences = rows.map((row, place): Experience => {
    const { advantages = [], returns = [] } = estimateAt.get(place) ?? {};
    const { logprobs, values } = at(old, place);
    const targets = { tokenAdvantages: overTokens(advantages, row), valueTargets: overTokens(returns, row) };
    return {
      ...at(trajectories, place),
      old: scoredOf(logprobs, row),
      advantages,
      returns,
      row: { ...row, ...targets, advantage: 0, old: logprobs, oldValues: values },
    };
  });
  return { batch: places.map((place) => at(experiences, place)), seen };
}

// Metrics, under the names of TRL 0.11.

/** A row as one pass saw it, with a weight of 1. */
interface RowResult {
  experience: Experience;
  statistics: RowStatistics;
  logprobs: number[];
  values: number[];
}

const logRatiosOf = (results: readonly RowResult[]) =>
  results.flatMap(({ experience, logprobs }) => logprobs.map((logprob, token) => logprob - at(experience.old, token)));

const meanRatioOf = (results: readonly RowResult[]) => mean(logRatiosOf(results).map(Math.exp));

/** As in TRL, one that adds no gradient reports losses of 0. */
function miniBatchMetrics(results: readonly RowResult[], valueWeight: number, isIgnored: boolean) {
  const logRatios = logRatiosOf(results);
  const tokenMean = (name: keyof RowStatistics) =>
    sum(results.map(({ statistics }) => statistics[name])) / logRatios.length;
  const all = (name: "advantages" | "returns" | "values") => results.flatMap(({ experience }) => experience[name]);
  const [returns, oldValues, values] = [all("returns"), all("values"), results.flatMap(({ values }) => values)];
  const [policyLoss, valueLoss] = isIgnored ? [0, 0] : [tokenMean("policyLoss"), tokenMean("valueLoss")];
  return {
    "ppo/loss/policy": policyLoss,
    "ppo/loss/value": valueLoss,
    "ppo/loss/total": policyLoss + valueWeight * valueLoss,
    "ppo/policy/entropy": tokenMean("entropy"),
    "ppo/policy/approxkl": mean(logRatios.map((logRatio) => logRatio ** 2 / 2)),
    "ppo/policy/policykl": 0 - mean(logRatios),
    "ppo/policy/clipfrac": tokenMean("clippedLow") + tokenMean("clippedHigh"),
    "ppo/policy/advantages_mean": mean(all("advantages")),
    "ppo/returns/mean": mean(returns),
    "ppo/returns/var": std(returns) ** 2,
    "ppo/val/vpred": mean(values),
    "ppo/val/error": mean(values.map((value, token) => (value - at(returns, token)) ** 2)),
    "ppo/val/clipfrac": tokenMean("valueClipped"),
    "ppo/val/mean": mean(oldValues),
    "ppo/val/var": std(oldValues) ** 2,
  };
}

type MiniBatchMetrics = ReturnType<typeof miniBatchMetrics>;

/** `klCoefficient` is the one that the step used. At 0, the KL was not measured. */
function stepMetrics(
  batch: readonly Experience[],
  miniBatches: readonly MiniBatchMetrics[],
  klCoefficient: number,
): Record<string, number> {
  const averaged = (name: keyof MiniBatchMetrics) => mean(miniBatches.map((metrics) => metrics[name]));
  const names = Object.keys(miniBatches[0] ?? {}) as (keyof MiniBatchMetrics)[];
  const scores = batch.map(({ score }) => score);
  const queries = batch.map(({ row }) => row.prompt.length);
  const responses = batch.map(({ row }) => row.tokens.length);
  return {
    ...(klCoefficient !== 0 && { "objective/kl": klOf(batch) }),
    "objective/kl_coef": klCoefficient,
    "objective/entropy": -mean(batch.map(({ old }) => sum(old))),
    "ppo/mean_scores": mean(scores),
    "ppo/std_scores": std(scores),
    "ppo/mean_non_score_reward": 0 - klCoefficient * mean(batch.flatMap(({ penalties }) => penalties)),
    ...Object.fromEntries(names.map((name) => [name, averaged(name)])),
    "ppo/val/var_explained": 1 - averaged("ppo/val/error") / averaged("ppo/returns/var"),
    "tokens/queries_len_mean": mean(queries),
    "tokens/queries_len_std": std(queries),
    "tokens/responses_len_mean": mean(responses),
    "tokens/responses_len_std": std(responses),
  };
}

// The updates.

const EARLY_STOP_FACTOR = 1.5;

/** Each mini-batch adds the mean over its tokens, divided by `shares`. They go to the engine together. */
async function addGradient(
  policy: PolicyMethods,
  loss: Loss,
  miniBatches: readonly Experience[][],
  shares: number,
  isFirstUpdate: boolean,
): Promise<RowResult[][]> {
  const weights = new Map<Experience, number>();
  for (const miniBatch of miniBatches) {
    const weight = 1 / (shares * sum(miniBatch.map(({ old }) => old.length)));
    for (const experience of miniBatch) weights.set(experience, (weights.get(experience) ?? 0) + weight);
  }
  // After an update, the activations that a rank kept from sampling are out of date.
  const rows = [...weights].map(([{ row }, weight]) => ({
    ...row,
    weight,
    sampledBy: isFirstUpdate || row.pictures ? row.sampledBy : undefined,
  }));
  const losses = await policy.forwardBackward(rows, { ...loss, router_aux_loss_coef: 0 }, { computesAll: true });
  const results = [...weights].map(([experience, weight], index): RowResult => {
    const { statistics, logprobs, values } = at(losses, index) as RowLoss;
    return {
      experience,
      statistics: { ...statistics, policyLoss: statistics.policyLoss / weight },
      logprobs: scoredOf(logprobs, experience.row),
      values: scoredOf(values, experience.row),
    };
  });
  const resultOf = new Map(results.map((result) => [result.experience, result]));
  return miniBatches.map((miniBatch) => miniBatch.flatMap((experience) => resultOf.get(experience) ?? []));
}

/** The gradient of one update. A ratio is known only after its pass, so one that is too high means starting again. */
async function gatherGradient(
  policy: PolicyMethods,
  plan: PpoPlan,
  miniBatches: readonly Experience[][],
  isFirstUpdate: boolean,
): Promise<MiniBatchMetrics[]> {
  const { ratio_threshold: threshold, vf_coef: valueWeight, cliprange, cliprange_value: clip } = plan.settings;
  const loss = { ...plan.loss, epsilon: cliprange, epsilon_high: cliprange, value: { weight: valueWeight, clip } };
  const add = (some: readonly Experience[][]) => addGradient(policy, loss, some, miniBatches.length, isFirstUpdate);
  const results = await add(miniBatches);
  const isIgnored = results.map((miniBatch) => meanRatioOf(miniBatch) > threshold);
  if (isIgnored.includes(true)) {
    await policy.zeroGrad();
    await add(miniBatches.filter((_, index) => !isIgnored[index]));
  }
  return results.map((miniBatch, index) => miniBatchMetrics(miniBatch, valueWeight, at(isIgnored, index)));
}

/** All the epochs of PPO on one batch. */
export async function ppoStep(policy: PolicyMethods, plan: PpoPlan, state: PpoState | null, rows: ScoredCompletion[]) {
  const { settings } = plan;
  const before = state ?? { klCoefficient: settings.init_kl_coef, scores: { count: 0, mean: 0, squares: 0 } };
  const { batch, seen } = await gatherExperience(policy, plan, before, rows);
  const gradNorms: number[] = [];
  const ofMiniBatches: MiniBatchMetrics[] = [];
  for (let epoch = 0; epoch < settings.ppo_epochs; epoch++) {
    const order = permutation(batch.length, "ppo", ...plan.shuffleKey, epoch);
    const shuffled = Array.from(order, (place) => at(batch, place));
    for (const miniBatches of chunks(chunks(shuffled, plan.miniBatchSize), plan.accumulationSteps)) {
      ofMiniBatches.push(...(await gatherGradient(policy, plan, miniBatches, gradNorms.length === 0)));
      gradNorms.push((await plan.step()).gradNorm);
    }
    const moved = ofMiniBatches.at(-1)?.["ppo/policy/policykl"] ?? 0;
    if (settings.early_stopping && moved > EARLY_STOP_FACTOR * settings.target_kl) break;
  }
  const samplerGaps = batch.flatMap(({ row, old }) =>
    row.sampler ? [scoredOf(row.sampler, row).map((logprob, token) => at(old, token) - logprob)] : [],
  );
  const metrics: Metrics = {
    ...stepMetrics(batch, ofMiniBatches, before.klCoefficient),
    ...(samplerGaps.length > 0 && correctionMetrics(lossSettingsOf(plan.loss), samplerGaps)),
    "ppo/learning_rate": plan.learningRate,
    "ppo/updates": gradNorms.length,
    grad_norm: mean(gradNorms),
  };
  const klCoefficient = nextKlCoefficient(settings, before.klCoefficient, batch);
  return { state: { klCoefficient, scores: seen }, batch, metrics };
}

/** TRL's bound. Below it, the policy is earning reward from the penalty itself. */
const LOWEST_SANE_KL = -1;
const DEFAULT_MINI_BATCH = 128;

export function miniBatchSizeOf(given: number | null, batchSize: number, accumulationSteps: number): number {
  return given ?? Math.min(DEFAULT_MINI_BATCH, Math.ceil(batchSize / accumulationSteps));
}

function checkBatch(config: RunConfig, describe: Describe): string | undefined {
  const { batch_size: size, per_device_train_batch_size: miniBatch, gradient_accumulation_steps: steps } = config;
  if (size % (miniBatch * steps) !== 0) {
    const ofMiniBatch =
      config.mini_batch_size === null ? `mini_batch_size ${miniBatch} (default)` : describe("mini_batch_size");
    const update = steps > 1 ? `${ofMiniBatch} × ${describe("gradient_accumulation_steps")}` : ofMiniBatch;
    return `${describe("batch_size")} must be a multiple of ${update}`;
  }
  if (config.generation_batch_size % config.num_generations === 0) return undefined;
  const trainers = trainerCount(config) > 1 ? ` × ${trainerCount(config)} training processes` : "";
  return `${describe("batch_size")}${trainers} must be a multiple of ${describe("num_generations")}`;
}

export const ppo: Algorithm<PpoState> = {
  learnsFrom: "rewards",
  options: optionNamesIn(ppoOptions),
  // It has options of its own for most of these, and its passes have no dropout.
  ignores: [
    "router_aux_loss_coef",
    "beta",
    "epsilon",
    "epsilon_high",
    "sync_ref_model",
    "ref_model_mixup_alpha",
    "ref_model_sync_steps",
    "per_device_train_batch_size",
    "steps_per_generation",
    "generation_batch_size",
    "num_iterations",
    "lora_dropout",
  ],
  defaults: {
    num_generations: 1,
    learning_rate: PPO_LEARNING_RATE,
    lr_scheduler_type: "constant",
    max_grad_norm: 0,
    seed: 0,
  },
  batch: {
    flag: "--batch-size",
    check: checkBatch,
    sizes({ mini_batch_size, batch_size, gradient_accumulation_steps }) {
      const size = miniBatchSizeOf(mini_batch_size, batch_size, gradient_accumulation_steps);
      return { per_device_train_batch_size: size, steps_per_generation: Math.ceil(batch_size / size) };
    },
  },
  state: ppoState,
  klOption: "init_kl_coef",
  hasValueHead: true,
  updatesInEpochs: true,
  explorationFlags: "--init-kl-coef",
  describeStep(config) {
    const { generation_batch_size: completions, max_completion_length: length } = config;
    const epochs = `${counted(config.ppo_epochs, "epoch")} of ${counted(completions / rowsPerStep(config), "update")}`;
    return `${groupsText(config, completions)} of up to ${counted(length, "token")}, then ${epochs}`;
  },

  async update({ config, policy, samplerIsExact, learningRate, step }, { batches, stepsDone }, before) {
    // A completion with no reward has nothing to teach.
    const live = rowsOf(config, at(batches, 0).groups).filter(
      ({ episode, carriesLoss }) => carriesLoss && !Number.isNaN(episode.reward) && episode.tokens.length > 0,
    );
    const rows = live.map(({ row, episode }) => ({
      ...row,
      score: episode.reward,
      exact: samplerIsExact ? episode : undefined,
      sampler: config.vllm_importance_sampling_correction ? episode.logprobs : undefined,
    }));
    const plan = {
      settings: config,
      loss: { ...clippedLossOf(config), temperature: config.temperature },
      miniBatchSize: config.per_device_train_batch_size * policy.world.trainers,
      accumulationSteps: config.gradient_accumulation_steps,
      shuffleKey: [config.seed, stepsDone],
      learningRate,
      step,
    };
    const { state, batch, metrics } = await ppoStep(policy, plan, before, rows);
    const credits = batch.map(({ advantages, values, row }, index): [Episode, Credit] => [
      at(live, index).episode,
      {
        advantage: mean(advantages),
        values: [...overTokens(values, row)],
        token_advantages: [...overTokens(advantages, row)],
      },
    ]);
    const {
      "ppo/loss/total": loss = Number.NaN,
      "ppo/policy/entropy": entropy = Number.NaN,
      "objective/kl": kl = 0,
    } = metrics;
    const advice = "Filters such as top_k and top_p can cause that, and the policy may exploit it";
    return {
      state,
      credits: new Map(credits),
      observations: [{ loss, entropy }, metrics],
      notice:
        kl < LOWEST_SANE_KL ? `objective/kl is ${kl.toFixed(2)}, so its penalty is a reward. ${advice}.` : undefined,
    };
  },
};
