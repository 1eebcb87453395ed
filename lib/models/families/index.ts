import type { ModelSpec } from "../../../bindings/model.js";
import type { ConfigFields } from "../config-fields.js";
import type { TensorNames } from "../tensor-names.js";
import type { Vision } from "../vision.js";
import type { Family } from "./family.js";
import { gpt2 } from "./gpt2.js";
import { llama } from "./llama.js";
import { qwen2, qwen3, qwen3Vl, qwen25Vl } from "./qwen.js";
import { qwen3Moe, qwen3VlMoe } from "./qwen-moe.js";
import { qwen35, qwen35Moe, qwen35MoeText, qwen35Text } from "./qwen3-5.js";

/** By `model_type`. */
const FAMILIES: Record<string, Family> = {
  qwen2,
  qwen3,
  qwen3_moe: qwen3Moe,
  qwen2_5_vl: qwen25Vl,
  qwen3_vl: qwen3Vl,
  qwen3_vl_moe: qwen3VlMoe,
  qwen3_5: qwen35,
  qwen3_5_text: qwen35Text,
  qwen3_5_moe: qwen35Moe,
  qwen3_5_moe_text: qwen35MoeText,
  llama,
  gpt2,
};

interface Architecture {
  family: string;
  spec: ModelSpec;
  names: TensorNames;
  vision?: Vision;
}

export function readArchitecture(config: ConfigFields): Architecture {
  const family = String(config.raw("model_type"));
  const found = Object.hasOwn(FAMILIES, family) ? FAMILIES[family] : undefined;
  if (!found) {
    throw config.refusal(`model_type ${JSON.stringify(family)} is not one of ${Object.keys(FAMILIES).join(", ")}`);
  }
  const text = found.textDefaults ? (config.section("text_config") ?? config).over(found.textDefaults) : config;
  const spec = found.readSpec(text);
  if (!found.readVision) return { family, spec, names: found.names };
  const { tower, vision } = found.readVision(config, text, spec);
  const tiedHead = spec.tiedHead || config.flag("tie_word_embeddings", false);
  return { family, spec: { ...spec, tiedHead, tower }, names: found.names, vision };
}
