import type { ModelSpec } from "../../../bindings/model.js";
import type { ConfigFields } from "../config-fields.js";
import type { TensorNames } from "../tensor-names.js";
import type { Vision } from "../vision.js";
import type { Family } from "./family.js";
import { gpt2 } from "./gpt2.js";
import { llama } from "./llama.js";
import { qwen2, qwen3, qwen3Vl, qwen25Vl } from "./qwen.js";

/** By `model_type`. */
const FAMILIES: Record<string, Family> = { qwen2, qwen3, qwen2_5_vl: qwen25Vl, qwen3_vl: qwen3Vl, llama, gpt2 };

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
  if (config.raw("quantization_config")) throw config.refusal("the model is quantized; use its unquantized weights");
  const text = found.textDefaults ? (config.section("text_config") ?? config).over(found.textDefaults) : config;
  const spec = found.readSpec(text);
  if (!found.readVision) return { family, spec, names: found.names };
  const { tower, vision } = found.readVision(config, text, spec);
  const tiedHead = spec.tiedHead || config.flag("tie_word_embeddings", false);
  return { family, spec: { ...spec, tiedHead, tower }, names: found.names, vision };
}
