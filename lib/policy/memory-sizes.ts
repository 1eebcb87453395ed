// What the memory planner is told about a job, and the bytes that the engine holds for each part of it. The model's blocks
// give the numbers of elements.

import type { ModelSpec } from "../../bindings/model.js";
import { type RunConfig, trainerCount } from "../config/schema.js";
import type { Adapter } from "../models/adapter.js";
import { blocksOf, type Sizes } from "../models/blocks.js";
import { type ModelShape, towerParametersOf } from "../models/folder.js";
import { CUDA_CONTEXT_BYTES, type Hardware } from "./hardware.js";

/** What a frozen model adds to its process: all the time, and while it works, which is never during an update. */
export interface FrozenBytes {
  heldBytes: number;
  workingBytes: number;
}

export interface Workload {
  spec: ModelSpec;
  parameters: number;
  adapter?: Pick<Adapter, "parameters" | "spec" | "stored">;
  /** A vision tower, whose parameters are among the model's, and the most tokens that a prompt's pictures take. */
  tower?: { parameters: number; isTrained: boolean; imageTokens: number };
  /** The loss needs all rows of a group in one micro-batch. */
  hasWholeGroups?: boolean;
  /** Its rows are given to it, and it samples nothing. */
  isSupervised?: boolean;
  /** A supervised run does sample if it evaluates with rewards. */
  samplesToEvaluate?: boolean;
  /** Rows keep their cache while they are out of the decode batch. */
  hasEpisodes?: boolean;
  /** The reward models and the teacher, which are in each process that samples. */
  frozen?: readonly FrozenBytes[];
  trains: boolean;
  hasReference: boolean;
  /** The flags that do without the reference, for advice. */
  withoutReference?: string;
  longestPrompt: number;
  longestCompletion: number;
  groupSize: number;
}

/** One process, with batches of any size that need not be trained on, and every other choice left to the plan. */
export const OPEN_OPTIONS = {
  gradient_checkpointing: null,
  reuse_activations: false,
  max_tokens_per_pass: null,
  max_decode_rows: null,
  zero_stage: null,
  ds3_gather_for_generation: null,
  offload: false,
  cast_lm_head_to_fp32: false,
  processes: 1,
  sampler_processes: 0,
  per_device_train_batch_size: 2 ** 20,
  gradient_accumulation_steps: 1,
  generation_batch_size: 2 ** 20,
};

/** What the user has fixed; null leaves it to the plan. */
export type PlanOptions = Pick<RunConfig, keyof typeof OPEN_OPTIONS>;
export type PlanHardware = Pick<Hardware, "device" | "dtype" | "memory" | "hostMemory" | "lacksKernels">;

export interface Job {
  work: Workload;
  hardware: PlanHardware;
  options: PlanOptions;
}

export type PlannedModel = Pick<Workload, "spec" | "parameters" | "adapter"> &
  Partial<Pick<ModelShape, "tensors" | "trainsTower">>;

/** Whether the device has memory of its own. MPS shares the host's. */
export const onGpu = ({ hardware }: Job) => hardware.device.startsWith("cuda");

/** A new adapter's reference is its base. */
export const needsOwnReference = ({ adapter }: PlannedModel) => !adapter || adapter.stored !== undefined;

export function towerWorkOf(model: PlannedModel, imageTokens: number): Workload["tower"] {
  const { spec, tensors = [], trainsTower = false } = model;
  return spec.tower && { parameters: towerParametersOf({ spec, tensors }), isTrained: trainsTower, imageTokens };
}

export const FLOAT = 4;
const MIB = 2 ** 20;

/** Bytes by the name of a part. */
export type Parts = Record<string, number>;

export const total = (parts: Parts) => Object.values(parts).reduce((sum, bytes) => sum + bytes, 0);

export const computeBytes = ({ hardware }: Job) => (hardware.dtype === "bfloat16" ? 2 : FLOAT);

/** Node, libtorch's code and the tokenizer. */
export function hostRuntimeBytes({ work }: Job): number {
  return 220 * MIB + 512 * work.spec.vocabulary;
}

/** The kernels that oneDNN keeps for recent shapes of GEMM. native/memory/onednn_caches.cpp bounds them. */
const ONEDNN_CACHE_BYTES = 48 * MIB;

export function runtimeBytes(job: Job): number {
  // On a GPU, besides the context: cuBLAS's workspaces, the graphs' pool, and blocks that are rounded up.
  return onGpu(job) ? CUDA_CONTEXT_BYTES + 256 * MIB : hostRuntimeBytes(job) + ONEDNN_CACHE_BYTES;
}

/**
 * Of a GPU, what is left to NCCL's buffers and to the kernels that CUDA loads as they are first used. Of a host, what
 * is left to the garbage in JavaScript's heap over a long run.
 */
export const marginBytes = (job: Job) => MIB * (!onGpu(job) ? 64 : job.options.processes > 1 ? 2048 : 512);

/** What a plan may fill. */
export const usableBytes = (job: Job) => job.hardware.memory - marginBytes(job);

const savedByQuantizing = (job: Job, { quantized, quantizedBytes }: Sizes) =>
  computeBytes(job) * quantized - quantizedBytes;

export const weightBytesOf = (job: Job, sizes: Sizes) =>
  computeBytes(job) * sizes.parameters - savedByQuantizing(job, sizes);

export function wholeWeightBytes(job: Job): number {
  const { layers, tower } = blocksOf(job.work.spec);
  return (
    computeBytes(job) * job.work.parameters - savedByQuantizing(job, layers.all) - savedByQuantizing(job, tower.all)
  );
}

/**
 * A large product dequantises its weight first: on a GPU all of a layer's experts at once. There, the experts' weight
 * gradient is a temporary too.
 */
export function weightScratchBytes(job: Job, hasWeightGradients: boolean): number {
  const { layers, tower } = blocksOf(job.work.spec);
  const largest = onGpu(job) ? "largestQuantized" : "largestQuantizedMatrix";
  const ofGradient = onGpu(job) && hasWeightGradients ? layers.most.largestExperts : 0;
  return computeBytes(job) * Math.max(layers.most[largest], tower.most[largest], ofGradient);
}

/** One sequence's recurrent state, in all layers or in the largest. */
export function stateBytes(job: Job, of: "all" | "most" = "all"): number {
  const { state, stateFloats } = blocksOf(job.work.spec).layers[of];
  return computeBytes(job) * state + FLOAT * stateFloats;
}

/** An adapter's weights are never sharded or offloaded. */
export const adapterBytes = (job: Job) => computeBytes(job) * (job.work.adapter?.parameters ?? 0);

function storedBytes(job: Job, stage: number): { device: Parts; host: Parts } {
  const { work, options } = job;
  const { adapter } = work;
  if (!work.trains) return { device: { weights: wholeWeightBytes(job) + adapterBytes(job) }, host: {} };
  const shareFrom = (first: number) => 1 / (stage >= first ? trainerCount(options) : 1);
  const model = wholeWeightBytes(job) * shareFrom(3);
  const weights = adapter ? adapterBytes(job) : model;
  const floats = FLOAT * (adapter ?? work).parameters;
  const trained = floats - (adapter || work.tower?.isTrained ? 0 : FLOAT * (work.tower?.parameters ?? 0));
  const weightsAreFloats = computeBytes(job) === FLOAT;
  const all = {
    ...(adapter && { base: model }),
    weights,
    masters: weightsAreFloats && !options.offload ? 0 : floats * shareFrom(1),
    gradients: trained * shareFrom(2),
    moments: 2 * trained * shareFrom(1),
    reference: work.hasReference ? weights : 0,
  };
  if (!options.offload || !onGpu(job)) return { device: all, host: {} };
  const staying = [
    ...(adapter ? ["weights", "reference"] : []),
    ...(stage < 3 ? ["weights", "base"] : []),
    ...(stage < 2 ? ["gradients"] : []),
  ];
  const entries = Object.entries(all);
  return {
    device: Object.fromEntries(entries.filter(([name]) => staying.includes(name))),
    host: Object.fromEntries(entries.filter(([name]) => !staying.includes(name))),
  };
}

/** What a trainer holds, and where. On a GPU it frees its gradients between steps, so that sampling has their room. */
export function heldBytes(job: Job, stage: number): { device: Parts; host: Parts; whileTraining: Parts } {
  const stored = storedBytes(job, stage);
  const { gradients, ...device } = stored.device;
  return onGpu(job) && gradients
    ? { ...stored, device, whileTraining: { gradients } }
    : { ...stored, whileTraining: {} };
}

/** The sum over what a pass needs whole at one time: the embedding and head, and two layers. */
function inUse({ work: { spec } }: Job, measure: (sizes: Sizes) => number): number {
  const { root, layers, tower } = blocksOf(spec);
  return measure(root) + Math.min(2, layers.count) * Math.max(measure(layers.most), measure(tower.most));
}

/** Whether a stage's shards lie anywhere but on this process's device. */
export const isScattered = ({ options }: Job) => trainerCount(options) > 1 || options.offload;

/** On the CPU, offloaded weights are used where they lie. */
export const fetchesWeights = (job: Job, stage: number) =>
  stage >= 3 && (onGpu(job) ? isScattered(job) : trainerCount(job.options) > 1);

/** Whole copies of parts that are kept elsewhere, which exist only during a pass. */
export function passCopyBytes(job: Job, stage: number) {
  if (!isScattered(job)) return { weights: 0, gradients: 0 };
  const fetchesReference = onGpu(job) && job.options.offload && job.work.hasReference && !job.work.adapter;
  return {
    weights: fetchesWeights(job, stage) || fetchesReference ? inUse(job, (sizes) => weightBytesOf(job, sizes)) : 0,
    gradients: stage >= 2 && !job.work.adapter ? inUse(job, ({ parameters }) => FLOAT * parameters) : 0,
  };
}

export function bytesPerToken(job: Job) {
  const { root, layers } = blocksOf(job.work.spec);
  const { all, most } = layers;
  const element = computeBytes(job);
  const saved = element * all.saved + FLOAT * all.savedFloats;
  const inputs = element * layers.count * job.work.spec.width;
  const oneLayer = element * (most.saved + most.backwardScratch);
  return {
    taped: saved + element * most.backwardScratch,
    recomputed: inputs + oneLayer,
    /** From sampling, for the training pass: everything, or each layer's input. */
    kept: saved + element * root.saved,
    keptInputs: inputs + element * root.saved,
    /** In a pass over kept activations, which holds one layer's at a time. */
    recalled: oneLayer,
    /** In a pass that has no backward. */
    forward: element * (most.saved + most.forwardScratch),
    cached: element * all.cached,
  };
}

/** Bytes for each logit. Cohort's own kernels work in place, where the portable ones make float32 copies. */
function bytesPerLogit(job: Job, use: "draw" | "score"): number {
  const product = job.options.cast_lm_head_to_fp32 ? FLOAT : computeBytes(job);
  if (job.hardware.lacksKernels) return 3 * FLOAT;
  return product + (onGpu(job) && use === "draw" ? FLOAT : 0);
}

/** The logits of so many positions, with what is made from them. */
export function logitBytes(job: Job, positions: number, use: "draw" | "score"): number {
  const { spec, hasWholeGroups, groupSize } = job.work;
  const castsHead = job.options.cast_lm_head_to_fp32 && computeBytes(job) < FLOAT;
  const forWeights = positions * spec.vocabulary + 5 * Math.max(2 ** 22, groupSize * spec.vocabulary);
  const floats = (castsHead ? spec.vocabulary * spec.width : 0) + (hasWholeGroups && use === "score" ? forWeights : 0);
  return bytesPerLogit(job, use) * spec.vocabulary * positions + FLOAT * floats;
}

/** For each token that a picture becomes, which is four of the tower's. */
export function bytesPerCell(job: Job) {
  const { tower, width } = job.work.spec;
  if (!tower) return { features: 0, gradient: 0, waiting: 0, forward: 0, taped: 0, recomputed: 0 };
  const element = 4 * computeBytes(job);
  const { all, most } = blocksOf(job.work.spec).tower;
  const features = width * (1 + tower.deepstackLayers.length);
  return {
    features: computeBytes(job) * features,
    gradient: FLOAT * features,
    /** While other pictures have their turn in a block. */
    waiting: element * tower.width,
    forward: element * (most.saved + most.backwardScratch),
    taped: element * (all.saved + most.backwardScratch),
    recomputed: element * (tower.layers.length * tower.width + most.saved + most.backwardScratch),
  };
}
