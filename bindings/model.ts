// A model's spec, and what its blocks declare. native/model/spec.h and native/blocks/block.h document each field.

export interface AttentionSpec {
  kind: "attention";
  heads: number;
  keyHeads: number;
  headSize: number;
  queryKeyNorm: boolean;
  qkvBias: boolean;
  outputBias: boolean;
  gated?: boolean;
}

export interface DeltaNetSpec {
  kind: "deltaNet";
  keyHeads: number;
  valueHeads: number;
  keySize: number;
  valueSize: number;
}

export interface MlpSpec {
  kind: "mlp";
  width: number;
  gated: boolean;
  bias: boolean;
}

export interface ExpertsSpec {
  kind: "experts";
  experts: number;
  perToken: number;
  width: number;
  renormalizes: boolean;
  sharedWidth: number;
}

export interface LayerSpec {
  mixer: AttentionSpec | DeltaNetSpec;
  feedForward: MlpSpec | ExpertsSpec;
}

export interface NormSpec {
  epsilon: number;
  layerNorm: boolean;
  zeroCentred?: boolean;
}

/** `block` values of a row share a scale. */
export interface Quantization {
  format: "nf4" | "fp8";
  block: number;
}

export interface ModelSpec {
  vocabulary: number;
  width: number;
  layers: LayerSpec[];
  context: number;
  norm: NormSpec;
  tiedHead: boolean;
  paddingToken: number;
  frequencies: Float32Array;
  rotaryScale: number;
  tower?: TowerSpec;
  /** The parameters that stay quantised in memory. A quantised model has this list even if it is empty. */
  quantized?: (Quantization & { bucket: number; slot: string })[];
  /** `router_aux_loss_coef`, for a model with experts. The engine does not read it. */
  balancingWeight?: number;
}

export interface TowerSpec {
  width: number;
  layers: LayerSpec[];
  norm: NormSpec;
  patch: number;
  patchBias: boolean;
  window: number;
  fullLayers: Int32Array;
  positionSide: number;
  deepstackLayers: Int32Array;
  frequencies: Float32Array;
  mean: Float32Array;
  std: Float32Array;
  axes: Int32Array;
  placeholders: Int32Array;
}

/** A model together with its trainable additions. */
export interface TrainedSpec extends ModelSpec {
  adapter?: AdapterSpec;
  tower?: TowerSpec & { trained: boolean; adapter?: AdapterSpec };
  valueHead?: boolean;
}

/** Some rows of one of a bucket's parameters. */
export interface Rows {
  slot: string;
  firstRow: number;
  rows: number;
}

export interface AdapterSpec {
  rank: number;
  scale: number;
  dropout: number;
  biases: "none" | "lora_only" | "all";
  /** The output rows of each of the layers' target modules, in order. For experts, only the slot counts. */
  targets: Rows[];
}

export interface Parameter {
  slot: string;
  shape: number[];
  /** If it stacks the parameters of several modules, the rows of each. */
  modules: number[];
  /** Whether LoRA can adapt it. */
  isProjection: boolean;
  /** If it stacks its modules for each of so many experts. */
  experts?: number;
}

/**
 * One bucket's parameters, and its elements for each token, or of state for each sequence. Those that are not
 * named floats have the activations' dtype.
 */
export interface Declaration {
  parameters: Parameter[];
  saved: number;
  savedFloats: number;
  cached: number;
  state: number;
  stateFloats: number;
  forwardScratch: number;
  backwardScratch: number;
  flopsPerKey: number;
}

export interface ModelQueries {
  /** The root bucket, each layer, and then each stage of a vision tower. An invalid spec is a RangeError. */
  describeModel(spec: ModelSpec): Declaration[];
}
