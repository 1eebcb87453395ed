// A roofline estimate of the time that one sampled batch takes under a plan. It only ranks plans: nothing is timed, so
// every rank and every resume comes to the same choice.
import { trainerCount } from "../config/schema.js";
import { blocksOf } from "../models/blocks.js";
import { longestRow, type Plan, promptTokensIn, rowsDecoded, rowsTrained } from "./memory-estimate.js";
import {
  bytesPerToken,
  computeBytes,
  FLOAT,
  fetchesWeights,
  type Job,
  onGpu,
  stateBytes,
  weightBytesOf,
  wholeWeightBytes,
} from "./memory-sizes.js";

/**
 * Nominal rates, as listed in docs/scaling.md. `flops` is per second, and `memory`, `network` and `host` are bytes per
 * second. `launches` is the seconds that a layer takes with no tokens, and `collective` those of an empty collective.
 */
const RATES = {
  cpu: { flops: 200e9, memory: 30e9, network: 2e9, host: Number.POSITIVE_INFINITY, launches: 50e-6, collective: 2e-4 },
  gpu: { flops: 500e12, memory: 2.5e12, network: 100e9, host: 25e9, launches: 100e-6, collective: 3e-5 },
};
/** Without tensor cores. */
const GPU_FLOAT32_FLOPS = 50e12;

function ratesOf(job: Job) {
  if (!onGpu(job)) return RATES.cpu;
  return job.hardware.dtype === "float32" ? { ...RATES.gpu, flops: GPU_FLOAT32_FLOPS } : RATES.gpu;
}

/** Few completions reach their limit, so the mean is taken to be half of it. */
const meanCompletion = (job: Job) => Math.max(1, (longestRow(job) - job.work.longestPrompt) / 2);
const meanKeys = (job: Job) => job.work.longestPrompt + meanCompletion(job) / 2;

function partsOf({ work: { spec } }: Job) {
  const { count, all } = blocksOf(spec).layers;
  return {
    layers: count,
    body: all.parameters,
    active: all.active,
    head: spec.vocabulary * spec.width,
    flopsPerKey: all.flopsPerKey,
  };
}

/** The arithmetic of one token's forward pass through the layers. */
function tokenSeconds(job: Job): number {
  const { active, flopsPerKey } = partsOf(job);
  return (2 * active + flopsPerKey * meanKeys(job)) / ratesOf(job).flops;
}

/** To gather or to reduce-scatter so many bytes, a layer at a time, when the shards may be offloaded. */
function exchangeSeconds(job: Job, bytes: number): number {
  const { network, host, collective } = ratesOf(job);
  const ranks = trainerCount(job.options);
  const betweenRanks = ranks > 1 ? (bytes * (1 - 1 / ranks)) / network + partsOf(job).layers * collective : 0;
  return betweenRanks + (job.options.offload ? bytes / ranks / host : 0);
}

function gatherSeconds(job: Job, { zeroStage }: Plan): number {
  return fetchesWeights(job, zeroStage) ? exchangeSeconds(job, wholeWeightBytes(job)) : 0;
}

/** The rows of mean length that are decoded together. */
export function decodeBatch(job: Job, { decodeRows, cacheTokens }: Plan): number {
  const perRow = meanCompletion(job) + job.work.longestPrompt / job.work.groupSize;
  return Math.min(rowsDecoded(job, decodeRows), Math.max(1, Math.floor(cacheTokens / perRow)));
}

export function samplingSeconds(job: Job, plan: Plan): number {
  const { flops, memory, launches } = ratesOf(job);
  const { layers, body, active, head } = partsOf(job);
  const rows = rowsDecoded(job, Number.POSITIVE_INFINITY);
  const [prompts, sampled] = [promptTokensIn(job, rows), rows * meanCompletion(job)];
  // The longest row ends about a mean completion after the others.
  const steps = sampled / decodeBatch(job, plan) + meanCompletion(job);
  const forwards = steps + Math.ceil(prompts / plan.prefillTokens);
  const gathers = job.options.sampler_processes > 0 ? 0 : plan.gatherForSampling ? 1 : forwards;
  const arithmetic = (prompts + sampled) * tokenSeconds(job) + (sampled * 2 * head) / flops;
  // A small batch reads only the experts that its rows use.
  const bodyBytes =
    weightBytesOf(job, blocksOf(job.work.spec).layers.all) * Math.min(1, (decodeBatch(job, plan) * active) / body);
  const weights = (forwards * (bodyBytes + computeBytes(job) * head)) / memory;
  const cache = (sampled * (meanKeys(job) * bytesPerToken(job).cached + 2 * stateBytes(job))) / memory;
  return arithmetic + weights + cache + forwards * layers * launches + gathers * gatherSeconds(job, plan);
}

/** A group that does not fit one pass has its prompt computed in each pass that it spills into. */
function packing(job: Job, { passTokens }: Plan) {
  const { longestPrompt, groupSize, hasWholeGroups } = job.work;
  const [rows, completion] = [rowsTrained(job), meanCompletion(job)];
  const perPass = Math.max(passTokens, longestPrompt + (hasWholeGroups ? groupSize : 1) * completion);
  const repeats = Math.max(1, (Math.min(rows, groupSize) * completion) / (perPass - longestPrompt));
  const tokens = repeats * promptTokensIn(job, rows) + rows * completion;
  return { tokens, scored: rows * completion, passes: Math.max(1, tokens / perPass) };
}

/** The passes of one step, which only go forward for a model that is not trained. */
export function passSeconds(job: Job, plan: Plan): number {
  const { trains, adapter, hasReference, parameters } = job.work;
  const { flops, memory, launches } = ratesOf(job);
  const { layers, body, head } = partsOf(job);
  const { tokens, scored, passes } = packing(job, plan);
  // A sweep is a walk through the model, and a product is a GEMM with each weight.
  const sweeps = 1 + Number(trains) + Number(hasReference);
  const hasWeightGradients = trains && !adapter;
  const products = sweeps + Number(hasWeightGradients);
  const layerProducts = products + Number(plan.recompute) - Math.min(1, plan.keptTokens / tokens);
  const arithmetic = tokens * layerProducts * tokenSeconds(job) + (scored * products * 2 * head) / flops;
  const bytesPerWeight = sweeps * computeBytes(job) + (hasWeightGradients ? 2 * FLOAT : 0);
  const weights = (bytesPerWeight * (passes * body + Math.max(passes, scored / plan.headSlice) * head)) / memory;
  // Every stage reduces the gradients and gathers the updated weights once. From stage 2, each pass reduces them.
  const reductions = trains ? 1 + (plan.zeroStage >= 2 ? passes : 1) : 0;
  const collectives =
    reductions * exchangeSeconds(job, FLOAT * (adapter?.parameters ?? parameters)) +
    passes * sweeps * gatherSeconds(job, plan);
  return arithmetic + weights + passes * layerProducts * layers * launches + collectives;
}

/** Seconds to sample a batch and to train on it, at the nominal rates. */
export function stepSeconds(job: Job, plan: Plan): number {
  if (job.work.isSupervised) return passSeconds(job, plan);
  const steps = job.options.generation_batch_size / (rowsTrained(job) * trainerCount(job.options));
  return samplingSeconds(job, plan) + steps * passSeconds(job, plan);
}
