// The update that GRPO, RLOO and distillation share, with TRL's batching. They differ only in advantages and loss.
//
// A sampled batch gets its advantages once, is shuffled, and is then used up in micro-batches, perhaps over several
// steps. A step's micro-batches decide each row's weight, and then go to the policy together, so that the rows of a
// group share their prompt again.

import { z } from "zod";
import { CohortError } from "../common/errors.js";
import { counted } from "../common/format.js";
import { permutation, seedFrom } from "../common/random.js";
import { type Metrics, quantile } from "../common/statistics.js";
import { at, chunks, sum } from "../common/values.js";
import { type RunConfig, rowsPerStep } from "../config/schema.js";
import type { AlgorithmOptions } from "../config/usage.js";
import {
  type RowLoss,
  rowStatistics,
  scoredLength,
  scoredOf,
  type TokenRow,
  type TrainingRow,
} from "../policy/batch.js";
import { type Loss, lossWeights } from "../policy/loss.js";
import { type Episode, type Group, promptRoutesOf } from "../rollout/groups.js";
import type { Advantages } from "./advantages.js";
import {
  type Algorithm,
  type Credit,
  groupsText,
  rowsOf,
  type StepData,
  stored,
  type Update,
  type UpdateContext,
  withBalancingLoss,
} from "./algorithm.js";
import { microBatchMetrics, type RowReport } from "./loss-metrics.js";

const bufferedRow = z.object({
  /** Indexes the generation's prompts. */
  prompt: stored.count,
  tokens: stored.ints,
  mask: stored.bytes,
  routes: stored.bytes,
  branches: stored.branches,
  /** The sampler's. */
  logprobs: stored.floats,
  entropies: stored.floats,
  /** The trainer's, from the step that first used the row; null where the sampler's serve or none are needed. */
  old: stored.floats.nullable(),
  reference: stored.floats.nullable(),
  advantage: z.number(),
  tokenAdvantages: stored.floats.optional(),
  /** False for a truncated completion that is masked. */
  carriesLoss: z.boolean(),
});

/** A sampled batch, in the order in which it is trained on. */
const generation = z.object({
  firstUsedAfterSteps: stored.count,
  prompts: z.array(stored.ints),
  promptRoutes: z.array(stored.bytes).optional(),
  /** If any prompt has pictures: each one's position among the run's rows, where they are read again. */
  positions: z.array(stored.count).optional(),
  rows: z.array(bufferedRow),
});

const stateSchema = z.object({
  /** The batch that later steps still train on. */
  generation: generation.nullable(),
  /** Only an adaptive bonus ever changes. */
  entropyBonus: z.object({ coefficient: z.number(), applies: z.boolean() }),
});

/** `sampledBy` matters only in the step that sampled the row, so it is not read back from a checkpoint. */
export type BufferedRow = z.infer<typeof bufferedRow> & { sampledBy?: number };
type Generation = Omit<z.infer<typeof generation>, "rows"> & { rows: BufferedRow[] };
type State = z.infer<typeof stateSchema>;

/** All that tells one of these algorithms from another. */
interface Rule extends Partial<Algorithm> {
  options: AlgorithmOptions["options"];
  defaults: AlgorithmOptions["defaults"];
  loss(config: RunConfig): Loss;
  /** `rows` are the groups' completions in order, with their old and reference log-probs. */
  advantages(context: UpdateContext, groups: Group[], rows: BufferedRow[]): Advantages | Promise<Advantages>;
  /** The KL penalty is part of the reward and not of the loss. */
  penalizesReward?: boolean;
}

export const rewardsOf = (groups: readonly Group[]) =>
  groups.map(({ episodes }) => episodes.map(({ reward }) => reward));
export const lossLength = (row: BufferedRow) => (row.carriesLoss ? scoredLength(row) : 0);
const usesEntropyBonus = (config: RunConfig) => config.entropy_coef !== 0 || config.use_adaptive_entropy;

/** Fills in `old` and `reference`, with a forward pass only where nothing at hand will do. */
async function addLogprobs(context: UpdateContext, rule: Rule, tokenRows: TokenRow[], rows: BufferedRow[]) {
  const { config, policy, samplerIsExact } = context;
  async function fill(field: "old" | "reference"): Promise<void> {
    const scores = await policy.forward(tokenRows, config.temperature, field === "reference");
    for (const [index, row] of rows.entries()) row[field] = at(scores, index).logprobs;
  }
  const outlivesStep = config.gradient_accumulation_steps % (config.steps_per_generation * config.num_iterations) !== 0;
  const needsOld = outlivesStep || (rule.penalizesReward && config.beta !== 0);
  if (needsOld && !samplerIsExact) await fill("old");
  if (config.beta === 0) return;
  // Before the first update the policy is the reference. This saves a pass, and RLOO's first penalty is exactly 0.
  if (policy.updates > 0 || !(needsOld || samplerIsExact)) return fill("reference");
  for (const row of rows) row.reference = row.old ?? row.logprobs;
}

async function makeGeneration(
  context: UpdateContext,
  rule: Rule,
  stepsDone: number,
  { groups, promptsTaken }: StepData["batches"][number],
) {
  const { config } = context;
  const completions = rowsOf(config, groups);
  const rows = completions.map(({ group: prompt, episode, carriesLoss }): BufferedRow => {
    const { tokens, mask, logprobs, entropies, sampledBy, routes } = episode;
    return {
      prompt,
      tokens,
      mask,
      ...(routes && { routes }),
      ...(episode.branches && { branches: episode.branches }),
      logprobs,
      entropies,
      old: null,
      reference: null,
      advantage: 0,
      carriesLoss,
      sampledBy,
    };
  });
  await addLogprobs(
    context,
    rule,
    completions.map(({ row }) => row),
    rows,
  );
  const { advantages, tokenAdvantages, zeroSpreadShare, metrics } = await rule.advantages(context, groups, rows);
  const credits = advantages.flat().map((advantage, index): [Episode, Credit] => {
    const perToken = tokenAdvantages?.[index];
    Object.assign(at(rows, index), { advantage }, perToken && { tokenAdvantages: perToken });
    return [at(completions, index).episode, { advantage, token_advantages: perToken && [...perToken] }];
  });

  const units = chunks(rows, rule.needsWholeGroups?.(config) ? config.num_generations : 1);
  const sources = groups.map(({ source }) => source);
  const generation: Generation = {
    firstUsedAfterSteps: stepsDone,
    prompts: sources.map(({ ids }) => ids),
    ...(groups.some(promptRoutesOf) && { promptRoutes: groups.map(promptRoutesOf) }),
    ...(sources.some(({ pictures }) => pictures) && { positions: sources.map(({ position }) => position) }),
    rows: [...permutation(units.length, "completions", config.seed, promptsTaken)].flatMap((unit) => at(units, unit)),
  };
  const spread: Metrics = zeroSpreadShare === undefined ? {} : { frac_reward_zero_std: zeroSpreadShare };
  return { generation, credits, metrics: { ...metrics, ...spread } };
}

/** A row as the policy takes it. Its entropies are under the current weights, where anything depends on them. */
interface WeightedRow extends TrainingRow {
  carriesLoss: boolean;
  entropies: Float32Array;
}

async function microBatchOf(
  { config, policy, picturesAt }: UpdateContext,
  loss: Loss,
  generation: Generation,
  { microBatch, place, count, onPolicy }: { microBatch: number; place: number; count: number; onPolicy: boolean },
): Promise<WeightedRow[]> {
  const processes = policy.world.trainers;
  const size = config.per_device_train_batch_size * processes;
  const rows = generation.rows.slice(microBatch * size, (microBatch + 1) * size);
  const groupTokens = generation.prompts.map(() => 0);
  for (const row of generation.rows) groupTokens[row.prompt] = at(groupTokens, row.prompt) + lossLength(row);
  const weights = lossWeights(loss.loss_type ?? "dapo", {
    lengths: rows.map(lossLength),
    meanLengthsInGroup: rows.map(({ prompt }) => Math.max(1, at(groupTokens, prompt)) / config.num_generations),
    generationTokens: sum(groupTokens),
    stepsPerGeneration: config.steps_per_generation,
    accumulationSteps: count,
    maxCompletionLength: config.max_completion_length,
    processes,
  });
  const pictures = await Promise.all((generation.positions ?? []).map(picturesAt));
  return rows.map((row, index) => ({
    tokens: row.tokens,
    mask: row.mask,
    branches: row.branches,
    entropies: row.entropies,
    advantage: row.advantage,
    tokenAdvantages: row.tokenAdvantages,
    carriesLoss: row.carriesLoss,
    prompt: at(generation.prompts, row.prompt),
    pictures: pictures[row.prompt],
    routes: row.routes,
    promptRoutes: generation.promptRoutes?.[row.prompt],
    microBatch: place * processes + Math.floor(index / config.per_device_train_batch_size),
    weight: at(weights, index),
    old: onPolicy ? undefined : (row.old ?? row.logprobs),
    sampler: config.vllm_importance_sampling_correction ? row.logprobs : undefined,
    reference: row.reference ?? undefined,
    sampledBy: onPolicy ? row.sampledBy : undefined,
  }));
}

const keptLength = (row: WeightedRow) =>
  row.surrogateScales ? sum(scoredOf(row.surrogateScales, row)) : scoredLength(row);

/** Keeps the loss of one micro-batch's most uncertain tokens, and adds their entropy bonus. */
function applyEntropyRules(rows: readonly WeightedRow[], topShare: number, bonus: number): void {
  if (topShare < 1) {
    const threshold = quantile(Float32Array.from(rows.flatMap((row) => scoredOf(row.entropies, row))), 1 - topShare);
    // Tokens with the same prefix tie, but their entropies can differ in the last bits if they were computed apart.
    const least = threshold * (1 - 2 ** -21);
    for (const row of rows) row.surrogateScales = row.entropies.map((entropy) => Number(entropy >= least));
  }
  if (bonus === 0) return;
  const perToken = bonus / Math.max(1, sum(rows.map(keptLength)));
  for (const row of rows)
    row.entropyWeights = row.entropies.map((_, token) => perToken * (row.surrogateScales?.[token] ?? 1));
}

/** An adaptive bonus grows, and acts, while the last step's mean entropy is at or below the target. */
function nextEntropyBonus(config: RunConfig, bonus: State["entropyBonus"], rows: readonly RowReport[]) {
  if (!config.use_adaptive_entropy) return bonus;
  const entropy = sum(rows.map((row) => row.keptEntropy)) / Math.max(1, sum(rows.map((row) => row.keptLength)));
  const applies = entropy <= config.entropy_target;
  const coefficient = applies
    ? Math.min(bonus.coefficient + config.entropy_coef_delta, config.entropy_coef_max)
    : Math.max(bonus.coefficient - config.entropy_coef_delta, config.entropy_coef_min);
  return { coefficient, applies };
}

/** In TRL, the prompt of a masked completion still counts in the balancing loss. */
function promptOf({ prompt, pictures, promptRoutes, microBatch, sampledBy }: WeightedRow): TrainingRow {
  return { prompt, pictures, promptRoutes, microBatch, sampledBy, tokens: new Int32Array(), advantage: 0, weight: 0 };
}

const NO_STATISTICS = rowStatistics(() => 0);

function reportOf(row: WeightedRow, computed: RowLoss | undefined): RowReport {
  if (!row.carriesLoss) return { ...NO_STATISTICS, length: 0, keptLength: 0, keptEntropy: 0 };
  const { entropies, surrogateScales: scales, sampler } = row;
  const length = scoredLength(row);
  const statistics = computed?.statistics ?? { ...NO_STATISTICS, entropy: sum(entropies), vespoWeight: length };
  const keptEntropy = scales ? sum(entropies.map((entropy, token) => entropy * at(scales, token))) : statistics.entropy;
  const old = computed && (row.old ?? computed.logprobs);
  const gaps = old && sampler && Array.from(sampler, (logprob, token) => at(old, token) - logprob);
  return { ...statistics, length, keptLength: keptLength(row), keptEntropy, samplerGaps: gaps && scoredOf(gaps, row) };
}

async function update(
  rule: Rule,
  context: UpdateContext,
  data: StepData,
  before: State | null,
): Promise<Update<State>> {
  const { config, policy } = context;
  const { stepsDone, microSteps } = data;
  const loss = { ...rule.loss(config), router_aux_loss_coef: policy.balancingWeightOf(config) };
  const bonus = before?.entropyBonus ?? { coefficient: config.entropy_coef, applies: !config.use_adaptive_entropy };

  const fresh: Awaited<ReturnType<typeof makeGeneration>>[] = [];
  const generations: Generation[] = [];
  for (const { samples } of microSteps) {
    if (samples) fresh.push(await makeGeneration(context, rule, stepsDone, at(data.batches, fresh.length)));
    const current = fresh.at(-1)?.generation ?? before?.generation;
    if (!current) throw new CohortError("BAD_CHECKPOINT", "The checkpoint lacks the batch that this step trains on.");
    generations.push(current);
  }
  const onPolicy = generations.every(({ firstUsedAfterSteps }) => firstUsedAfterSteps === stepsDone);
  const count = microSteps.length;
  const microBatches = await Promise.all(
    microSteps.map(({ microBatch }, index) =>
      microBatchOf(context, loss, at(generations, index), { microBatch, place: index, count, onPolicy }),
    ),
  );

  const live = microBatches.map((rows) => rows.filter(({ carriesLoss }) => carriesLoss));
  const rows = live.flat();
  if (config.top_entropy_quantile < 1 && (!onPolicy || config.max_staleness > 0)) {
    const scores = await policy.forward(rows, config.temperature);
    for (const [index, row] of rows.entries()) row.entropies = at(scores, index).entropies;
  }
  for (const some of live)
    applyEntropyRules(some, config.top_entropy_quantile, bonus.applies ? bonus.coefficient / count : 0);

  const masked =
    loss.router_aux_loss_coef > 0
      ? microBatches.flat().filter(({ carriesLoss, branches }) => !carriesLoss && !branches)
      : [];
  const hasBonus = usesEntropyBonus(config);
  const dropoutSeed = seedFrom("dropout", config.seed, stepsDone);
  // An adaptive bonus goes by the entropy of every row, even while it does not act.
  const results = await policy.forwardBackward([...rows, ...masked.map(promptOf)], loss, {
    dropoutSeed,
    computesAll: hasBonus,
  });
  const { gradNorm } = await context.step();
  if (config.sync_ref_model && (stepsDone + 1) % config.ref_model_sync_steps === 0)
    await policy.mixReference(config.ref_model_mixup_alpha);

  const resultOf = new Map(rows.map((row, index) => [row, results[index]]));
  const reports = microBatches.map((some) => some.map((row) => reportOf(row, resultOf.get(row))));
  const entropyBonus = nextEntropyBonus(config, bonus, reports.flat());
  return {
    state: { generation: data.keepsBatch ? at(generations, count - 1) : null, entropyBonus },
    credits: new Map(fresh.flatMap(({ credits }) => credits)),
    observations: [
      withBalancingLoss(context, sum(reports.flat().map((report) => report.loss)), results),
      ...fresh.map(({ metrics }) => metrics),
      ...reports.map((some) => microBatchMetrics(loss, some, count, hasBonus)),
      ...(hasBonus ? [{ entropy_coef: entropyBonus.coefficient }] : []),
    ],
    latest: { grad_norm: gradNorm },
  };
}

function describeStep(config: RunConfig): string {
  const { generation_batch_size: batch, num_iterations: iterations } = config;
  const perStep = rowsPerStep(config);
  const limit = `of up to ${counted(config.max_completion_length, "token")}`;
  if (perStep % batch === 0 && iterations === 1) return `${groupsText(config, perStep)} ${limit}`;
  const passes = iterations > 1 ? `, each used ${iterations} times` : "";
  return `${counted(perStep, "completion")} ${limit}, from batches of ${groupsText(config, batch)}${passes}`;
}

export function policyGradient(rule: Rule): Algorithm<State> {
  return {
    learnsFrom: "rewards",
    klOption: "beta",
    comparesGroups: () => true,
    describeStep,
    ...rule,
    state: stateSchema,
    update: (context, data, state) => update(rule, context, data, state),
  };
}
