// The sizes in the config.json of published models, at least one of each family.
type Config = Record<string, unknown>;

export function decoder(
  family: string,
  layers: number,
  width: number,
  mlp: number,
  heads: number,
  keyHeads: number,
): Config {
  return {
    model_type: family,
    num_hidden_layers: layers,
    hidden_size: width,
    intermediate_size: mlp,
    num_attention_heads: heads,
    num_key_value_heads: keyHeads,
    max_position_embeddings: 32768,
    vocab_size: 151936,
  };
}

const tied = { tie_word_embeddings: true };
const qwen3 = (layers: number, width: number, mlp: number, heads: number) => ({
  ...decoder("qwen3", layers, width, mlp, heads, 8),
  head_dim: 128,
});
const qwen3b = { ...decoder("qwen2", 36, 2048, 11008, 16, 2), ...tied };
const qwen7b = { ...decoder("qwen2", 28, 3584, 18944, 28, 4), vocab_size: 152064 };

const linearHeads = (values: number) => ({ linear_num_key_heads: 16, linear_num_value_heads: values });
const qwen35 = (family: string, layers: number, width: number, mlp: number, heads: number, keyHeads: number) => ({
  ...decoder(family, layers, width, mlp, heads, keyHeads),
  head_dim: 256,
  vocab_size: 248320,
});
const experts = (count: number, width: number) => ({
  num_experts: count,
  num_experts_per_tok: 8,
  moe_intermediate_size: width,
  norm_topk_prob: true,
});
const qwen4b = { ...qwen35("qwen3_5_text", 32, 2560, 9216, 16, 4), ...linearHeads(32), ...tied };
const qwen30b = { ...decoder("qwen3_moe", 48, 2048, 6144, 32, 4), head_dim: 128, ...experts(128, 768) };
const qwen35b = {
  ...qwen35("qwen3_5_moe_text", 40, 2048, 512, 16, 2),
  ...linearHeads(32),
  ...experts(256, 512),
  shared_expert_intermediate_size: 512,
};

/** The sizes of a tower that are not named here are transformers' defaults. */
function withTower(family: string, text: Config, tower: Config = {}): Config {
  return { ...text, model_type: family, vision_config: { out_hidden_size: text.hidden_size, ...tower } };
}

export const SHAPES = {
  gpt2: { model_type: "gpt2", n_layer: 12, n_embd: 768, n_head: 12, n_positions: 1024, vocab_size: 50257 },
  "smollm2-135m": { ...decoder("llama", 30, 576, 1536, 9, 3), vocab_size: 49152, ...tied },
  "llama-3.1-8b": { ...decoder("llama", 32, 4096, 14336, 32, 8), vocab_size: 128256 },
  "qwen2.5-0.5b": { ...decoder("qwen2", 24, 896, 4864, 14, 2), ...tied },
  "qwen2.5-3b": qwen3b,
  "qwen2.5-7b": qwen7b,
  "qwen3-0.6b": { ...qwen3(28, 1024, 3072, 16), ...tied },
  "qwen3-1.7b": { ...qwen3(28, 2048, 6144, 16), ...tied },
  "qwen3-8b": qwen3(36, 4096, 12288, 32),
  "qwen3-30b-a3b": qwen30b,
  "qwen3.5-0.8b-text": { ...qwen35("qwen3_5_text", 24, 1024, 3584, 8, 2), ...linearHeads(16), ...tied },
  "qwen3.5-4b": {
    ...withTower("qwen3_5", tied, { depth: 24, hidden_size: 1024, intermediate_size: 4096, out_hidden_size: 2560 }),
    text_config: qwen4b,
  },
  "qwen3.5-35b-a3b": { ...withTower("qwen3_5_moe", {}, { out_hidden_size: 2048 }), text_config: qwen35b },
  "qwen3-vl-30b-a3b": withTower("qwen3_vl_moe", qwen30b),
  "qwen2.5-vl-3b": withTower("qwen2_5_vl", qwen3b, { hidden_size: 1280 }),
  "qwen2.5-vl-7b": withTower("qwen2_5_vl", qwen7b, { hidden_size: 1280 }),
  "qwen3-vl-8b": withTower("qwen3_vl", qwen3(36, 4096, 12288, 32)),
} satisfies Record<string, Config>;

export type ShapeName = keyof typeof SHAPES;
