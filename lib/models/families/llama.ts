import type { AttentionSpec, LayerSpec, ModelSpec } from "../../../bindings/model.js";
import type { ConfigFields } from "../config-fields.js";
import type { TensorNames } from "../tensor-names.js";
import type { Family } from "./family.js";
import { rotaryOf } from "./rope.js";

export const LLAMA_NAMES: TensorNames = {
  prefix: "model.",
  root: { embedding: "embed_tokens", finalNorm: "norm" },
  layers: "layers",
  layer: {
    mixerNorm: "input_layernorm",
    qkv: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    queryNorm: "self_attn.q_norm",
    keyNorm: "self_attn.k_norm",
    output: "self_attn.o_proj",
    feedForwardNorm: "post_attention_layernorm",
    up: ["mlp.gate_proj", "mlp.up_proj"],
    down: "mlp.down_proj",
  },
};

function refuseSlidingWindows(config: ConfigFields, layers: number): void {
  const types = config.raw("layer_types");
  const slides = Array.isArray(types)
    ? types.some((type) => type !== "full_attention")
    : config.flag("use_sliding_window", false) && Number(config.raw("max_window_layers") ?? 28) < layers;
  if (slides) throw config.refusal("sliding-window attention is not supported");
}

/** -1 for none. As in PyTorch, a negative id counts from the end, and one outside the embedding is an error. */
function paddingTokenOf(config: ConfigFields, vocabulary: number): number {
  const id = config.raw("pad_token_id");
  if (id === undefined) return -1;
  if (typeof id === "number" && Number.isInteger(id) && id >= -vocabulary && id < vocabulary)
    return (id + vocabulary) % vocabulary;
  throw config.refusal(
    `pad_token_id ${JSON.stringify(id)} is not in the vocabulary of ${vocabulary}; correct it, or set it to null`,
  );
}

/** What a family changes in Llama's blocks. `context` and `headSize` are defaults for config.json. */
interface Variation
  extends Partial<Pick<AttentionSpec, "headSize" | "queryKeyNorm" | "qkvBias" | "outputBias" | "gated">> {
  context: number;
  mlpBias?: boolean;
  zeroCentred?: boolean;
  /** The default `partial_rotary_factor`, if the family has one. */
  rotaryShare?: number;
  /** A layer's block, where it is not attention or not the dense feed-forward. */
  mixerAt?(layer: number): LayerSpec["mixer"] | undefined;
  feedForwardAt?(layer: number): LayerSpec["feedForward"] | undefined;
}

export function llamaLike(config: ConfigFields, own: Variation): ModelSpec {
  config.allowOnly("hidden_act", "silu", "swish");
  const vocabulary = config.size("vocab_size");
  const width = config.size("hidden_size");
  const heads = config.size("num_attention_heads");
  const keyHeads = config.size("num_key_value_heads", heads);
  const headSize = config.size("head_dim", own.headSize ?? Math.floor(width / heads));
  const context = config.size("max_position_embeddings", own.context);
  if (!own.mixerAt) refuseSlidingWindows(config, config.size("num_hidden_layers"));
  if (heads % keyHeads !== 0)
    throw config.refusal(`${heads} attention heads are not a multiple of ${keyHeads} key-value heads`);
  const bias = config.flag("attention_bias", false);
  const { queryKeyNorm = false, qkvBias = bias, outputBias = bias, mlpBias = false, gated, zeroCentred } = own;
  const attention: AttentionSpec = {
    kind: "attention",
    heads,
    keyHeads,
    headSize,
    queryKeyNorm,
    qkvBias,
    outputBias,
    ...(gated && { gated }),
  };
  return {
    vocabulary,
    width,
    layers: config.layers("num_hidden_layers", undefined, 0).map(
      (_, layer): LayerSpec => ({
        mixer: own.mixerAt?.(layer) ?? attention,
        feedForward: own.feedForwardAt?.(layer) ?? {
          kind: "mlp",
          width: config.size("intermediate_size"),
          gated: true,
          bias: mlpBias,
        },
      }),
    ),
    context,
    norm: { epsilon: config.number("rms_norm_eps", 1e-6), layerNorm: false, ...(zeroCentred && { zeroCentred }) },
    tiedHead: config.flag("tie_word_embeddings", false),
    paddingToken: paddingTokenOf(config, vocabulary),
    ...rotaryOf(config, headSize, context, own.rotaryShare),
  };
}

export const llama: Family = {
  names: LLAMA_NAMES,
  readSpec: (config) => llamaLike(config, { context: 2048, mlpBias: config.flag("mlp_bias", false) }),
};
