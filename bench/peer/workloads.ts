import { decoder, SHAPES } from "../shared/shapes.js";

/** The default, which a workload may override. */
export const PROMPTS_PER_STEP = 2;
export const GROUP_SIZE = 8;

/** The fields of a `config.json`. The weights are random. */
export type Shape = Record<string, unknown>;

/** Each prompt has a square image of its own, whose tokens count among the prompt's. The tower is trained. */
interface Image {
  side: number;
  /** The prompt's tokens that are neither the image's nor the chat template's. */
  textTokens: number;
}

export type Workload = {
  promptsPerStep?: number;
} /** Every prompt and every completion has exactly the given length. An adapter is on every linear module. */ & (
  | { kind: "fixed"; shape: Shape; promptTokens: number; completionTokens: number; loraRank?: number; image?: Image }
  /** A published model answers real questions, and stops at its EOS or at the given length. */
  | { kind: "natural"; model: string; completionTokens: number }
);

const { "smollm2-135m": smol, "qwen2.5-0.5b": qwen, "qwen3-1.7b": qwen3 } = SHAPES;
const tiny = { ...decoder("llama", 2, 64, 128, 4, 2), vocab_size: 512 };

/** Qwen2.5-VL's design at SmolLM2's size. As in the 3B model, the tower has about a fifth as many parameters as the text. */
const smolVision = {
  model_type: "qwen2_5_vl",
  text_config: {
    ...smol,
    model_type: "qwen2_5_vl_text",
    rope_parameters: { rope_type: "default", rope_theta: 1e6, mrope_section: [8, 12, 12] },
  },
  vision_config: {
    depth: 8,
    hidden_size: 480,
    intermediate_size: 1280,
    num_heads: 6,
    fullatt_block_indexes: [7],
    out_hidden_size: 576,
  },
};

/** A third of Qwen3.5-0.8B's layers, and Qwen3-30B-A3B's design at a quarter of its width, with SmolLM2's vocabulary. */
const hybrid = { ...SHAPES["qwen3.5-0.8b-text"], num_hidden_layers: 8, vocab_size: smol.vocab_size };
const mixture = {
  ...SHAPES["qwen3-30b-a3b"],
  ...decoder("qwen3_moe", 8, 512, 1536, 8, 1),
  num_experts: 64,
  moe_intermediate_size: 192,
  vocab_size: smol.vocab_size,
};

const forGpu = { promptsPerStep: 32, promptTokens: 256, completionTokens: 256 };

export const workloads = {
  "smol-128": { kind: "fixed", shape: smol, promptTokens: 128, completionTokens: 128 },
  "smol-128-lora": { kind: "fixed", shape: smol, promptTokens: 128, completionTokens: 128, loraRank: 16 },
  "smol-512": { kind: "fixed", shape: smol, promptTokens: 512, completionTokens: 64 },
  "qwen-128": { kind: "fixed", shape: qwen, promptTokens: 128, completionTokens: 64 },
  "hybrid-128": { kind: "fixed", shape: hybrid, promptTokens: 128, completionTokens: 64 },
  "experts-128": { kind: "fixed", shape: mixture, promptTokens: 128, completionTokens: 64 },
  "smol-image": {
    kind: "fixed",
    shape: smolVision,
    promptTokens: 953,
    completionTokens: 64,
    image: { side: 840, textTokens: 32 },
  },
  "qwen2.5-0.5b-256": { kind: "fixed", shape: qwen, ...forGpu },
  "qwen3-1.7b-256": { kind: "fixed", shape: qwen3, ...forGpu },
  "qwen3-1.7b-256-lora": { kind: "fixed", shape: qwen3, ...forGpu, loraRank: 16 },
  gsm8k: { kind: "natural", model: "HuggingFaceTB/SmolLM2-135M-Instruct", completionTokens: 256 },
  tiny: { kind: "fixed", shape: tiny, promptTokens: 16, completionTokens: 16 },
} satisfies Record<string, Workload>;

export const promptsOf = (workload: Workload) => workload.promptsPerStep ?? PROMPTS_PER_STEP;
export const rowsOf = (workload: Workload) => promptsOf(workload) * GROUP_SIZE;

/** The sizes to try for TRL, from the smallest. */
export const microBatchesOf = (workload: Workload) => (rowsOf(workload) > 16 ? [16, 32, 64] : [2, 4, 8, 16]);

export const imageOf = (workload: Workload) => (workload.kind === "fixed" ? workload.image : undefined);
