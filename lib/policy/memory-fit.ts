// Finds the fastest plan that fits in memory.
import { at } from "../common/values.js";
import {
  estimateMemory,
  longestRow,
  type MemoryEstimate,
  type Plan,
  pictureTokens,
  rowsDecoded,
  rowsTrained,
  samplingScratch,
  tokensIn,
} from "./memory-estimate.js";
import {
  bytesPerToken,
  fetchesWeights,
  heldBytes,
  isScattered,
  type Job,
  onGpu,
  stateBytes,
  total,
  usableBytes,
} from "./memory-sizes.js";
import { passSeconds, samplingSeconds, stepSeconds } from "./step-time.js";

/**
 * GEMMs reach full speed with `fastPass` tokens, and nothing is gained beyond `amplePass`, except to keep a group
 * whole. `slice` and `logits` bound the positions whose logits exist at one time.
 */
const TARGET_SIZES = {
  cpu: { fastPass: 512, amplePass: 2048, prefill: 2048, decodeRows: 256, slice: 512, logits: 2 ** 25 },
  gpu: { fastPass: 4096, amplePass: 16384, prefill: 8192, decodeRows: 512, slice: 2048, logits: 2 ** 28 },
};
const MIN_SLICE = 32;
const MIN_PREFILL = 64;
/** The KV cache's share of its budget. The rest is for growing it, which copies one layer at a time. */
const CACHE_SHARE = 0.95;
/** Optional buffers may fill only this share of a host's memory, since the estimate leaves out fragmentation. */
const HOST_SHARE = 0.93;
/** The same for a GPU, as a share of what the smallest plan leaves free: fragmentation grows with temporary tensors. */
const GPU_SPARE_SHARE = 0.85;
/** A gain in estimated time that is smaller than this does not outweigh the order of preference. */
const NEGLIGIBLE_GAIN = 0.02;

const targetSizesOf = (job: Job) => TARGET_SIZES[onGpu(job) ? "gpu" : "cpu"];

/** A row with recurrent state is large however short it is. */
const fewestRows = (job: Job) => (stateBytes(job) > 0 ? 1 : MIN_SLICE);

export interface Fit {
  plan: Plan;
  estimate: MemoryEstimate;
  /** The most that any process needs, on its device and beside it on the host. */
  needs: { device: number; host: number };
  fits: boolean;
}

export function fitOf(job: Job, plan: Plan): Fit {
  const estimate = estimateMemory(job, plan);
  const needs = {
    device: Math.max(estimate.trainer.peak, estimate.sampler?.peak ?? 0),
    host: total(estimate.trainer.host),
  };
  return { plan, estimate, needs, fits: needs.device <= usableBytes(job) && needs.host <= job.hardware.hostMemory };
}

const fitsIn = (job: Job, room: number, plan: Plan) => fitOf(job, plan).needs.device <= room;

/** `plans` are in order of preference. */
function fastest(job: Job, secondsOf: typeof stepSeconds, plans: Plan[]): Plan {
  const seconds = plans.map((plan) => secondsOf(job, plan));
  const enough = (1 + NEGLIGIBLE_GAIN) * Math.min(...seconds);
  return at(
    plans,
    seconds.findIndex((own) => own <= enough),
  );
}

const halvings = (most: number, least: number): number[] =>
  most > least ? [most, ...halvings(most >> 1, least)] : [least];

/** The largest whole number from `least` to `most` that is allowed, or else `least`. */
function largest(least: number, most: number, isAllowed: (value: number) => boolean): number {
  if (isAllowed(most)) return most;
  let [enough, tooMany] = [least, most];
  while (tooMany - enough > 1) {
    const value = Math.floor((enough + tooMany) / 2);
    if (isAllowed(value)) enough = value;
    else tooMany = value;
  }
  return enough;
}

/** One row at a time. */
function leastPlan(job: Job, choices: Pick<Plan, "zeroStage" | "recompute" | "gatherForSampling">): Plan {
  return {
    headSlice: MIN_SLICE,
    decodeRows: job.options.max_decode_rows ?? fewestRows(job),
    passTokens: job.options.max_tokens_per_pass ?? 1,
    prefillTokens: MIN_PREFILL,
    cacheTokens: 0,
    keptTokens: 0,
    ...(job.work.tower && { pictureTokens: pictureTokens(job) }),
    zeroStage: choices.zeroStage,
    recompute: choices.recompute,
    gatherForSampling: choices.gatherForSampling,
  };
}

/** The bytes that it is safe to fill, given those that the least plan needs. */
function roomFor(job: Job, { needs: { device: least } }: Fit): number {
  const usable = usableBytes(job);
  return Math.max(least, onGpu(job) ? least + GPU_SPARE_SHARE * (usable - least) : HOST_SHARE * usable);
}

function idealSlice(job: Job): number {
  const { slice, logits } = targetSizesOf(job);
  return Math.floor(Math.min(slice, logits / job.work.spec.vocabulary));
}

function passBudget(job: Job, room: number, plan: Plan): number {
  const { longestPrompt, longestCompletion, groupSize } = job.work;
  const { amplePass, fastPass } = targetSizesOf(job);
  // A prompt is repeated in every pass that its group spills into, so that is worth memory only for long prompts.
  const wholeGroup = longestPrompt + groupSize * longestCompletion;
  const useful = Math.max(amplePass, Math.min(wholeGroup, 16 * longestPrompt));
  const budget = largest(1, useful, (passTokens) => fitsIn(job, room, { ...plan, passTokens }));
  // Passes are packed with whole groups, or else whole rows. At full length a remainder would be planned for and never
  // used. A CPU's passes hold too few rows to give up part of one.
  const inWholeGroups = budget - (budget % wholeGroup);
  const inWholeRows = budget - ((budget - longestPrompt) % longestCompletion);
  if (inWholeGroups >= fastPass) return inWholeGroups;
  return onGpu(job) && budget > longestRow(job) && inWholeRows >= fastPass ? inWholeRows : budget;
}

/** Logits and activations share the room of a pass. */
function widenPasses(job: Job, room: number, least: Plan): Plan {
  const plans = halvings(idealSlice(job), MIN_SLICE).map((headSlice) => {
    const plan = { ...least, headSlice };
    return { ...plan, passTokens: job.options.max_tokens_per_pass ?? passBudget(job, room, plan) };
  });
  return fastest(
    job,
    passSeconds,
    plans.filter((plan) => fitsIn(job, room, plan)),
  );
}

/** The room for the cache beyond one row. An evaluation may fill the decode batch even if no training batch does. */
function spareCacheBytes(job: Job, room: number, plan: Plan): number {
  const { trainer, sampler = trainer } = estimateMemory(job, { ...plan, cacheTokens: 0 });
  const scratch = samplingScratch(job, plan.decodeRows, plan.prefillTokens);
  return room - total(sampler.held) - total({ ...sampler.sampling, ...scratch });
}

function cacheCeiling(job: Job, room: number, plan: Plan): number {
  const spare = Math.max(0, spareCacheBytes(job, room, plan));
  return longestRow(job) + Math.floor((CACHE_SHARE * spare) / bytesPerToken(job).cached);
}

/** The decode batch's logits and a prefill pass take their room from the cache. */
function widenSampling(job: Job, room: number, least: Plan): Plan {
  const { decodeRows, prefill } = targetSizesOf(job);
  const fixed = job.options.max_decode_rows;
  const plans = (fixed === null ? halvings(Math.min(decodeRows, idealSlice(job)), fewestRows(job)) : [fixed])
    .flatMap((decodeRows) =>
      halvings(prefill, MIN_PREFILL).map((prefillTokens) => ({ ...least, decodeRows, prefillTokens })),
    )
    .filter((plan) => spareCacheBytes(job, room, plan) >= 0);
  return fastest(
    job,
    samplingSeconds,
    [...plans, least].map((plan) => ({ ...plan, cacheTokens: cacheCeiling(job, room, plan) })),
  );
}

/** Rows are worth keeping if the process that samples them trains on them all in the same step. */
function canReuse(job: Job, plan: Plan): boolean {
  const { work, options } = job;
  // Sampling has no dropout, so its activations are not those of a pass that has.
  if (work.isSupervised || work.adapter?.spec.dropout) return false;
  const wanted = options.reuse_activations ?? job.hardware.device === "cpu";
  const trainsAll = rowsTrained(job) * options.processes >= options.generation_batch_size;
  const isUseful = options.reuse_activations === true || trainsAll;
  return wanted && isUseful && work.trains && options.sampler_processes === 0 && !fetchesWeights(job, plan.zeroStage);
}

/** The tokens whose activations from sampling fit in the room that is left. */
function mostKept(job: Job, room: number, plan: Plan): number {
  if (!canReuse(job, plan)) return 0;
  const all = tokensIn(job, Math.max(rowsDecoded(job, Number.POSITIVE_INFINITY), rowsTrained(job)));
  const kept = largest(0, all, (keptTokens) => fitsIn(job, room, { ...plan, keptTokens }));
  return kept >= longestRow(job) - 1 ? kept : 0;
}

/** Where a GPU has room for training and sampling at once. An evaluation's cache must then leave the gradients theirs. */
function withKeptGradients(job: Job, room: number, plan: Plan): Plan {
  const { gradients } = heldBytes(job, plan.zeroStage).whileTraining;
  if (!gradients || job.work.isSupervised || job.options.sampler_processes > 0) return plan;
  const kept = { ...plan, keepsGradients: true };
  if (!fitsIn(job, room, kept)) return plan;
  return { ...kept, cacheTokens: plan.cacheTokens - Math.ceil(gradients / bytesPerToken(job).cached) };
}

function widen(job: Job, least: Fit): Plan {
  const room = roomFor(job, least);
  // Scoring gains little from long passes, and may run while rows are being sampled.
  const passRoom = job.work.trains ? room : (room + least.needs.device) / 2;
  const plan = widenSampling(job, room, widenPasses(job, passRoom, least.plan));
  return withKeptGradients(job, room, { ...plan, keptTokens: mostKept(job, room, plan) });
}

function stagesOf(job: Job): number[] {
  const { work, options } = job;
  if (!work.trains) return [0];
  if (options.zero_stage !== null) return [options.zero_stage];
  // At stage 0 every process would offload the whole optimizer, and run it on the same CPUs.
  if (options.offload) return [1, 2, 3];
  return isScattered(job) ? [0, 1, 2, 3] : [0];
}

/** The least plan for each way to run the job, simplest first. */
function leastFits(job: Job): Fit[] {
  const { gradient_checkpointing: recompute, sampler_processes: samplers } = job.options;
  const gather = job.options.ds3_gather_for_generation ?? (samplers > 0 ? false : null);
  return (gather === null ? [true, false] : [gather]).flatMap((gatherForSampling) =>
    (recompute === null ? [false, true] : [recompute]).flatMap((recompute) =>
      stagesOf(job)
        .filter((zeroStage) => gather !== null || gatherForSampling || fetchesWeights(job, zeroStage))
        .map((zeroStage) => fitOf(job, leastPlan(job, { zeroStage, recompute, gatherForSampling }))),
    ),
  );
}

export const canFit = (job: Job) => leastFits(job).some(({ fits }) => fits);

/** One row, or a whole group, can fill the memory by itself. Then recomputing is safer than a plan that only just fits. */
function hasRoomForFragmentation(job: Job, { estimate: { trainer }, needs }: Fit): boolean {
  if (!onGpu(job)) return needs.device <= HOST_SHARE * usableBytes(job);
  const gaps = (1 - GPU_SPARE_SHARE) * (trainer.training.activations ?? 0);
  return total(trainer.held) + total(trainer.training) + gaps <= usableBytes(job);
}

/** If no plan fits, the one that comes nearest. */
export function bestFit(job: Job): Fit {
  const least = leastFits(job);
  const fitting = least.filter(({ fits }) => fits);
  if (fitting.length === 0) return least.reduce((best, fit) => (fit.needs.device < best.needs.device ? fit : best));
  const safe = fitting.filter((fit) => hasRoomForFragmentation(job, fit));
  const plans = (safe.length > 0 ? safe : fitting).map((fit) => widen(job, fit));
  return fitOf(job, fastest(job, stepSeconds, plans));
}

/** `plan` with its cache and kept activations cut to this job's memory, or undefined if its passes do not fit. */
export function refitted(job: Job, plan: Plan): Plan | undefined {
  const least = fitOf(job, leastPlan(job, plan));
  const room = roomFor(job, least);
  const bare = { ...least.plan, ...plan, cacheTokens: 0, keptTokens: 0 };
  if (!least.fits || !fitsIn(job, room, bare)) return undefined;
  const cached = { ...bare, cacheTokens: Math.min(plan.cacheTokens, cacheCeiling(job, room, bare)) };
  return { ...cached, keptTokens: Math.min(plan.keptTokens, mostKept(job, room, cached)) };
}
