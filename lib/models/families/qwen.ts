import { inModuleLayout } from "../tensor-names.js";
import { qwen3Vision, qwen25Vision } from "../vision.js";
import type { Family } from "./family.js";
import { LLAMA_NAMES, llamaLike } from "./llama.js";

export const qwen2: Family = {
  names: LLAMA_NAMES,
  readSpec: (config) => llamaLike(config, { context: 32768, qkvBias: true, outputBias: false }),
};

export const qwen3: Family = {
  names: LLAMA_NAMES,
  readSpec: (config) => llamaLike(config, { context: 32768, headSize: 128, queryKeyNorm: true }),
};

const PATCHES = { embedding: "patch_embed.proj", positions: "pos_embed" };
const TOWER_ATTENTION = { mixerNorm: "norm1", qkv: "attn.qkv", output: "attn.proj", feedForwardNorm: "norm2" };

export const qwen25Vl: Family = {
  names: {
    ...LLAMA_NAMES,
    // Saved in the layout that it was published in, which every version of transformers and vLLM loads.
    savedName: (name) => name.replace(/^model\.visual\./, "visual.").replace(/^model\.language_model\./, "model."),
    tower: {
      prefix: "visual.",
      patches: PATCHES,
      block: { ...TOWER_ATTENTION, up: ["mlp.gate_proj", "mlp.up_proj"], down: "mlp.down_proj" },
      merger: { norm: "ln_q", up: "mlp.0", down: "mlp.2" },
    },
  },
  readSpec: qwen2.readSpec,
  textDefaults: { rope_theta: 1e6, rms_norm_eps: 1e-5, max_window_layers: 80 },
  readVision: qwen25Vision,
};

export const qwen3Vl: Family = {
  names: {
    ...LLAMA_NAMES,
    prefix: "model.language_model.",
    savedName: inModuleLayout,
    tower: {
      prefix: "model.visual.",
      patches: PATCHES,
      block: { ...TOWER_ATTENTION, up: "mlp.linear_fc1", down: "mlp.linear_fc2" },
      merger: { norm: "norm", up: "linear_fc1", down: "linear_fc2" },
    },
  },
  readSpec: qwen3.readSpec,
  textDefaults: { rope_theta: 5e5, max_position_embeddings: 128_000 },
  readVision: qwen3Vision,
};
