// The types of the addon's engine. The headers under native/ document each field.
import type { DeviceQueries } from "./devices.js";
import type { ModelQueries, Quantization, Rows, TrainedSpec } from "./model.js";

export interface Picture {
  key: string;
  frames: number;
  height: number;
  width: number;
  pixels: Uint8Array;
}

export interface Visuals {
  pictures: Picture[];
  places: Int32Array;
  positions: Int32Array;
}

/** Batch sizes and memory settings. They change speed, memory use and rounding, and nothing else. */
export interface WorkPlan {
  /** Maximum decode batch size. */
  decodeRows: number;
  /** The most that the KV cache may grow to. */
  cacheTokens: number;
  /** Token budget of a prefill pass, 2048 by default. A longer prompt goes in chunks of a quarter of it. */
  prefillTokens?: number;
  /** Token budget of a micro-batch. */
  passTokens: number;
  /** Logit chunk size: the number of positions whose logits exist at once. */
  headSlice: number;
  /** Tokens whose activations are kept from sampling; under `recompute`, only each layer's input. */
  keptTokens: number;
  /** Capacity of the vision feature cache, in vision tokens. It does not affect rounding. */
  pictureTokens?: number;
  /** Activation checkpointing. */
  recompute: boolean;
  zeroStage: number;
  /** Gathers sharded or offloaded weights once per rollout instead of once per token. */
  gatherForSampling: boolean;
  /** Several calls may add to one gradient. Below ZeRO stage 2, the ranks then sum it in the step, with no overlap. */
  accumulates?: boolean;
  /** On a GPU, training's memory is not freed for sampling, which would take tens of milliseconds in each step. */
  keepsGradients?: boolean;
  /** GPU memory that libtorch's caching allocator may reserve. The rest is a safety margin. */
  allocatorBytes?: number;
}

export interface Placement {
  /** As libtorch names it. */
  device: string;
  dtype: "float32" | "bfloat16";
  trains: boolean;
  offload: boolean;
  float32Head: boolean;
  tf32: boolean;
}

/** The parts of the plan that shrink after an OOM. */
export type EngineLimits = Omit<
  Required<WorkPlan>,
  "pictureTokens" | "zeroStage" | "allocatorBytes" | "accumulates" | "keepsGradients"
>;

export type HeldBytes = Record<"weights" | "masters" | "gradients" | "moments" | "reference" | "base", number>;

export type Part = "weights" | "reference" | "gradients" | "firstMoments" | "secondMoments" | "base" | "merged";
export type StoredType = "F32" | "BF16" | "F16";

/** The bucket of a tensor that the model does not use, and only carries over into what it saves. */
export const CARRIED = -1;

export interface Place extends Rows {
  bucket: number;
  transposed: boolean;
  /** The rows are a stack of so many matrices, which are transposed one by one. */
  matrices?: number;
  /** For a carried tensor. */
  columns?: number;
}

/** U8 stands for any quantised type. */
export interface Stored {
  file: string;
  offset: number;
  dtype: StoredType | "U8";
}

export interface StoredQuantization extends Pick<Quantization, "format"> {
  scales: Stored;
  blockRows: number;
  blockColumns: number;
  nested?: { levels: Stored; scales: Stored; block: number; offset: number };
}

export interface Region extends Place, Stored {
  quantization?: StoredQuantization;
  /** Whether it becomes NF4 as it is read, and with double quantisation. */
  quantizes?: boolean;
  quantizesScales?: boolean;
}

/** The experts that tokens have used: for each token, each layer with experts and each choice, an index. */
export interface Routes {
  routes?: Uint8Array;
  promptRoutes?: Uint8Array;
}

export interface SamplingSettings {
  temperature: number;
  topK: number;
  topP: number;
  minP: number;
  repetitionPenalty: number;
  stopStrings: readonly string[];
}

export interface SampleRequest extends SamplingSettings {
  id: number;
  prompt: Int32Array;
  firstMember: number;
  members: number;
  key: readonly number[];
  maxTokens: number;
  stopTokens: Int32Array;
  keepsActivations: boolean;
  turnTokens: number;
  streams: boolean;
  sharesCache: boolean;
  recordsRoutes?: boolean;
  visuals?: Visuals;
}

export interface TokenScores {
  logprobs: Float32Array;
  entropies: Float32Array;
  /** The value of the state before each token, if the model has a value head. */
  values?: Float32Array;
}

export interface Completion extends TokenScores, Routes {
  request: number;
  member: number;
  tokens: Int32Array;
  stopped: boolean;
  isPartial: boolean;
}

/** With an entry for each prompt and for each row. */
export type BatchRoutes = Record<keyof Routes, (Uint8Array | undefined)[]>;

export interface Batch extends Partial<BatchRoutes> {
  promptTokens: Int32Array;
  promptOffsets: Int32Array;
  tokens: Int32Array;
  offsets: Int32Array;
  promptOfRow: Int32Array;
  mask?: Uint8Array;
  visuals?: (Visuals | undefined)[];
}

export interface LossTargets {
  advantages: Float32Array;
  weights: Float32Array;
  old?: Float32Array;
  reference?: Float32Array;
  sampler?: Float32Array;
  surrogateScales?: Float32Array;
  entropyWeights?: Float32Array;
  tokenAdvantages?: Float32Array;
  oldValues?: Float32Array;
  valueTargets?: Float32Array;
  balancing?: Float32Array;
  dropoutSeed: number;
}

interface BySign {
  positive: number;
  negative: number;
}

export interface LossSettings {
  temperature: number;
  surrogate: "clipped" | "cispo" | "sapo" | "vespo";
  ratioLevel: "token" | "rowMean" | "rowSum";
  epsilonLow: number;
  epsilonHigh: number;
  delta: number;
  sapoTemperature: BySign;
  vespoPower: BySign;
  vespoDecay: BySign;
  beta: number;
  klBiasCorrection: boolean;
  offPolicyThreshold: number;
  correction: "none" | `${"token" | "sequence"}_${"truncate" | "mask"}`;
  correctionMin: number;
  correctionMax: number;
  tokenWeightSpan: number;
  valueWeight: number;
  valueClip: number;
}

/** What `forwardBackward` gives for each row, in this order. */
export const ROW_STATISTICS = [
  "loss",
  "policyLoss",
  "kl",
  "entropy",
  "clippedLow",
  "clippedHigh",
  "vespoWeight",
  "valueLoss",
  "valueClipped",
  "balancing",
] as const;

export interface BatchLoss {
  statistics: Float32Array;
  logprobs: Float32Array;
  /** Empty without a value loss. */
  values: Float32Array;
  tokens: number;
  reusedTokens: number;
}

export interface TimedPhase {
  name: string;
  start: number;
  end: number;
  own: number;
}

export interface StepSettings {
  step: number;
  learningRate: number;
  beta1: number;
  beta2: number;
  epsilon: number;
  weightDecay: number;
  maxGradNorm: number;
}

export interface StepResult {
  gradNorm: number;
  applied: boolean;
}

/** Calls run in order on the engine's own thread. A caller's mistake is a TypeError or a RangeError. */
export interface NativeEngine {
  /** Allocates the weights, and resolves to a description of the kernels in use. */
  open(
    spec: TrainedSpec,
    plan: WorkPlan,
    placement: Placement & { hostBytes: number },
    trainers: object | undefined,
  ): Promise<string>;
  startAdapter(start: { seed: number }): Promise<void>;
  startValueHead(start: { seed: number }): Promise<void>;
  reserve(): Promise<HeldBytes>;
  limits(): Promise<EngineLimits>;
  broadcastWeights(everyone: object): Promise<void>;
  read(transfer: { part: Part; regions: Region[] }): Promise<void>;
  write(transfer: { part: Part; regions: Region[] }): Promise<void>;
  setTokenBytes(table: { bytes: Uint8Array; offsets: Int32Array }): Promise<void>;
  /** Settles when the requests are queued. Their rows reach the listener as they finish a turn. */
  submit(work: { requests: SampleRequest[] }): Promise<void>;
  abort(request: number): void;
  /** Inserts these tokens and continues the episode. With no tokens, it ends the episode. */
  reply(reply: { request: number; member: number; tokens?: Int32Array }): void;
  interrupt(): void;
  score(batch: Batch, options: { temperature: number; reference: boolean }): Promise<TokenScores>;
  divergences(batch: Batch, options: { temperature: number }): Promise<Float32Array>;
  route(batch: Batch): Promise<BatchRoutes>;
  discardGradient(): Promise<void>;
  forwardBackward(batch: Batch & LossTargets, loss: LossSettings): Promise<BatchLoss>;
  step(settings: StepSettings): Promise<StepResult>;
  mixReference(mix: { share: number }): Promise<void>;
  startProfile(): Promise<void>;
  takeProfile(): Promise<TimedPhase[]>;
  /** Whether the engine keeps the process from exiting. */
  keepAlive(on: boolean): void;
  unload(): Promise<void>;
  close(): void;
}

export interface Addon extends DeviceQueries, ModelQueries {
  /** 0 threads leaves the choice to libtorch. After an Error, the sampler has dropped every request. */
  Engine: new (
    threads: number,
    listener: (event: Completion[] | Error) => void,
  ) => NativeEngine;
  /** Takes an exclusive flock. Some file systems do not support it. */
  tryLock(descriptor: number): "locked" | "busy" | "unsupported";
}
