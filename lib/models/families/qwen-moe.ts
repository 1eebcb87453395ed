// Qwen3's mixtures of experts.
import type { ExpertsSpec, ModelSpec } from "../../../bindings/model.js";
import type { ConfigFields } from "../config-fields.js";
import type { TensorNames } from "../tensor-names.js";
import type { Family } from "./family.js";
import { LLAMA_NAMES, llamaLike } from "./llama.js";
import { qwen3Vl } from "./qwen.js";

const MAX_EXPERTS = 1024;

export const EXPERT_NAMES: TensorNames["layer"] = {
  router: "mlp.gate",
  expertsUp: { experts: "mlp.experts", modules: ["gate_proj", "up_proj"], fused: "gate_up_proj" },
  expertsDown: { experts: "mlp.experts", modules: ["down_proj"], fused: "down_proj" },
  sharedUp: ["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"],
  sharedDown: "mlp.shared_expert.down_proj",
  sharedGate: "mlp.shared_expert_gate",
};

export function expertsOf(config: ConfigFields, own: Pick<ExpertsSpec, "renormalizes" | "sharedWidth">): ExpertsSpec {
  const experts = config.size(config.raw("num_local_experts") === undefined ? "num_experts" : "num_local_experts");
  const perToken = config.size("num_experts_per_tok");
  if (experts > MAX_EXPERTS) throw config.refusal(`${experts} experts are more than the ${MAX_EXPERTS} allowed`);
  if (perToken > experts) throw config.refusal(`num_experts_per_tok ${perToken} is more than the ${experts} experts`);
  return { kind: "experts", experts, perToken, width: config.size("moe_intermediate_size"), ...own };
}

export function balancingWeightOf(config: ConfigFields): number {
  return config.raw("router_aux_loss_coef") === 0 ? 0 : config.number("router_aux_loss_coef", 0.001);
}

function readSpec(config: ConfigFields, renormalizes: boolean): ModelSpec {
  const experts = expertsOf(config, { renormalizes, sharedWidth: 0 });
  const [dense, stride] = [config.indexes("mlp_only_layers", []), config.size("decoder_sparse_step", 1)];
  // Unlike dense Qwen3, it then slides in every layer.
  config.allowOnly("use_sliding_window", false);
  const feedForwardAt = (layer: number) => (dense.includes(layer) || (layer + 1) % stride > 0 ? undefined : experts);
  const spec = llamaLike(config, { context: 32768, queryKeyNorm: true, feedForwardAt });
  return { ...spec, balancingWeight: balancingWeightOf(config) };
}

const layer = { ...LLAMA_NAMES.layer, ...EXPERT_NAMES };

export const qwen3Moe: Family = {
  names: { ...LLAMA_NAMES, layer, expertLayout: "separate" },
  readSpec: (config) => readSpec(config, config.flag("norm_topk_prob", false)),
};

export const qwen3VlMoe: Family = {
  ...qwen3Vl,
  names: { ...qwen3Vl.names, layer, expertLayout: "transposed" },
  readSpec(config) {
    config.allowOnly("norm_topk_prob", true);
    return readSpec(config, true);
  },
};
