// Qwen3.5 and its later versions: gated DeltaNet in most layers and gated attention in the rest, dense or with experts.
import type { DeltaNetSpec, ExpertsSpec, ModelSpec } from "../../../bindings/model.js";
import type { ConfigFields } from "../config-fields.js";
import type { TensorNames } from "../tensor-names.js";
import { qwen3Vision } from "../vision.js";
import type { Family } from "./family.js";
import { LLAMA_NAMES, llamaLike } from "./llama.js";
import { qwen3Vl } from "./qwen.js";
import { balancingWeightOf, EXPERT_NAMES, expertsOf } from "./qwen-moe.js";

const layer: TensorNames["layer"] = {
  ...LLAMA_NAMES.layer,
  ...EXPERT_NAMES,
  deltaInput: ["linear_attn.in_proj_qkv", "linear_attn.in_proj_z"],
  deltaGates: ["linear_attn.in_proj_b", "linear_attn.in_proj_a"],
  convolution: {
    tensor: "linear_attn.conv1d.weight",
    transposed: true,
    shapeOf: ([taps = 0, channels = 0]) => [channels, 1, taps],
  },
  logRate: { tensor: "linear_attn.A_log", shapeOf: (shape) => shape.slice(0, 1) },
  timeBias: { tensor: "linear_attn.dt_bias" },
  deltaNorm: "linear_attn.norm",
  deltaOutput: "linear_attn.out_proj",
};

function deltaNetOf(config: ConfigFields): DeltaNetSpec {
  config.allowOnly("linear_conv_kernel_dim", 4);
  config.allowOnly("output_gate_type", "silu", "swish");
  config.allowOnly("mamba_ssm_dtype", "float32");
  const [keyHeads, valueHeads] = [config.size("linear_num_key_heads", 16), config.size("linear_num_value_heads", 32)];
  if (valueHeads % keyHeads !== 0)
    throw config.refusal(`linear_num_value_heads ${valueHeads} is not a multiple of linear_num_key_heads ${keyHeads}`);
  const [keySize, valueSize] = [config.size("linear_key_head_dim", 128), config.size("linear_value_head_dim", 128)];
  return { kind: "deltaNet", keyHeads, valueHeads, keySize, valueSize };
}

/** For each layer, whether it has attention. */
function attendingLayers(config: ConfigFields): boolean[] {
  const interval = config.size("full_attention_interval", 4);
  const byInterval = config
    .layers("num_hidden_layers", undefined, 0)
    .map((_, layer) => ((layer + 1) % interval > 0 ? "linear_attention" : "full_attention"));
  const types = config.raw("layer_types") ?? byInterval;
  const isKnown = (type: unknown) => type === "linear_attention" || type === "full_attention";
  if (!Array.isArray(types) || types.length !== byInterval.length || !types.every(isKnown))
    throw config.refusal(
      `layer_types must be linear_attention or full_attention for each of ${byInterval.length} layers`,
    );
  if (!types.includes("full_attention")) throw config.refusal("layer_types needs a full_attention layer");
  return types.map((type) => type === "full_attention");
}

function readDense(config: ConfigFields, experts?: ExpertsSpec): ModelSpec {
  config.allowOnly("attn_output_gate", true);
  const [deltaNet, attends] = [deltaNetOf(config), attendingLayers(config)];
  return llamaLike(config, {
    ...{ context: 32768, headSize: 256, rotaryShare: 0.25, queryKeyNorm: true, gated: true, zeroCentred: true },
    mixerAt: (layer) => (attends[layer] ? undefined : deltaNet),
    feedForwardAt: () => experts,
  });
}

function readMixture(config: ConfigFields): ModelSpec {
  config.allowOnly("norm_topk_prob", true);
  config.allowOnly("decoder_sparse_step", 1);
  if (config.indexes("mlp_only_layers", []).length > 0) throw config.refusal("mlp_only_layers is not supported");
  const experts = expertsOf(config, {
    renormalizes: true,
    sharedWidth: config.size("shared_expert_intermediate_size"),
  });
  return { ...readDense(config, experts), balancingWeight: balancingWeightOf(config) };
}

// The multi-token prediction head is not trained, but servers draft with it.
const textNames: TensorNames = {
  ...LLAMA_NAMES,
  layer,
  expertLayout: "fused",
  carried: /^(mtp|model\.visual)\./,
  savedName: (name) => name.replace(/^model\.language_model\./, "model."),
};

export const qwen35Text: Family = { names: textNames, readSpec: readDense };
export const qwen35MoeText: Family = { names: textNames, readSpec: readMixture };

export const qwen35: Family = {
  names: { ...qwen3Vl.names, layer, expertLayout: "fused", carried: /^mtp\./ },
  readSpec: readDense,
  textDefaults: {},
  readVision(config, text, spec) {
    const tokens = {
      vision_start_token_id: 248053,
      vision_end_token_id: 248054,
      image_token_id: 248056,
      video_token_id: 248057,
    };
    return qwen3Vision(config.over(tokens), text, spec, { sections: [11, 11, 10] });
  },
};
export const qwen35Moe: Family = { ...qwen35, readSpec: readMixture };
