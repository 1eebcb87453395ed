import type { Family } from "./family.js";

export const gpt2: Family = {
  names: {
    prefix: "transformer.",
    root: { embedding: "wte", positions: "wpe", finalNorm: "ln_f" },
    layers: "h",
    layer: {
      mixerNorm: "ln_1",
      qkv: "attn.c_attn",
      output: "attn.c_proj",
      feedForwardNorm: "ln_2",
      up: "mlp.c_fc",
      down: "mlp.c_proj",
    },
    transposed: true,
  },
  readSpec(config) {
    config.allowOnly("activation_function", "gelu_new", "gelu_pytorch_tanh");
    config.allowOnly("scale_attn_weights", true);
    config.allowOnly("scale_attn_by_inverse_layer_idx", false);
    const width = config.size("n_embd", 768);
    const heads = config.size("n_head", 12);
    if (width % heads !== 0) throw config.refusal(`n_embd ${width} is not a multiple of n_head ${heads}`);
    const attention = { heads, keyHeads: heads, headSize: width / heads };
    return {
      vocabulary: config.size("vocab_size", 50257),
      width,
      layers: config.layers("n_layer", 12, {
        mixer: { kind: "attention", ...attention, queryKeyNorm: false, qkvBias: true, outputBias: true },
        feedForward: { kind: "mlp", width: config.size("n_inner", 4 * width), gated: false, bias: true },
      }),
      context: config.size("n_positions", 1024),
      norm: { epsilon: config.number("layer_norm_epsilon", 1e-5), layerNorm: true },
      tiedHead: config.flag("tie_word_embeddings", true),
      paddingToken: -1,
      frequencies: new Float32Array(),
      rotaryScale: 1,
    };
  },
};
