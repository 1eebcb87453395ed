// A model's spec, and what its blocks declare. native/model/spec.h and native/blocks/block.h document each field.

export interface AttentionSpec {
  kind: "attention";
  heads: number;
  keyHeads: number;
  headSize: number;
  queryKeyNorm: boolean;
  qkvBias: boolean;
  outputBias: boolean;
}

export interface MlpSpec {
  kind: "mlp";
  width: number;
  gated: boolean;
  bias: boolean;
}

export interface LayerSpec {
  mixer: AttentionSpec;
  feedForward: MlpSpec;
}

export interface NormSpec {
  epsilon: number;
  layerNorm: boolean;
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
  /** The output rows of each of a layer's target modules, in order. */
  targets: Rows[];
}

export interface Parameter {
  slot: string;
  shape: number[];
  /** If it stacks the parameters of several modules, the rows of each. */
  modules: number[];
  /** Whether LoRA can adapt it. */
  isProjection: boolean;
}

/** One bucket's parameters, and its elements for each token. All but `savedFloats` have the activations' dtype. */
export interface Declaration {
  parameters: Parameter[];
  saved: number;
  savedFloats: number;
  cached: number;
  forwardScratch: number;
  backwardScratch: number;
  flopsPerKey: number;
}

export interface ModelQueries {
  /** The root bucket, each layer, and then each stage of a vision tower. An invalid spec is a RangeError. */
  describeModel(spec: ModelSpec): Declaration[];
}
