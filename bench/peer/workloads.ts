export const PROMPTS_PER_STEP = 2;
export const GROUP_SIZE = 8;
export const COMPLETIONS_PER_STEP = PROMPTS_PER_STEP * GROUP_SIZE;

/** The fields of a `config.json`. The weights are random. */
export type Shape = Record<string, string | number>;

export type Workload =
  /** Every prompt and every completion has exactly the given length. An adapter is on every linear module. */
  | { kind: "fixed"; shape: Shape; promptTokens: number; completionTokens: number; loraRank?: number }
  /** A published model answers real questions, and stops when it likes, up to the given length. */
  | { kind: "natural"; model: string; completionTokens: number };

function shape(family: string, layers: number, width: number, mlp: number, heads: number, keyHeads: number): Shape {
  return {
    model_type: family,
    num_hidden_layers: layers,
    hidden_size: width,
    intermediate_size: mlp,
    num_attention_heads: heads,
    num_key_value_heads: keyHeads,
  };
}

const smol = { ...shape("llama", 30, 576, 1536, 9, 3), vocab_size: 49152 };
const qwen = { ...shape("qwen2", 24, 896, 4864, 14, 2), vocab_size: 151936 };
const tiny = { ...shape("llama", 2, 64, 128, 4, 2), vocab_size: 512 };

export const workloads = {
  "smol-128": { kind: "fixed", shape: smol, promptTokens: 128, completionTokens: 128 },
  "smol-128-lora": { kind: "fixed", shape: smol, promptTokens: 128, completionTokens: 128, loraRank: 16 },
  "smol-512": { kind: "fixed", shape: smol, promptTokens: 512, completionTokens: 64 },
  "qwen-128": { kind: "fixed", shape: qwen, promptTokens: 128, completionTokens: 64 },
  gsm8k: { kind: "natural", model: "HuggingFaceTB/SmolLM2-135M-Instruct", completionTokens: 256 },
  tiny: { kind: "fixed", shape: tiny, promptTokens: 16, completionTokens: 16 },
} satisfies Record<string, Workload>;
