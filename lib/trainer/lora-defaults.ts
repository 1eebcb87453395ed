// The defaults of a run that trains an adapter. docs/lora.md has the measurements that chose them.
import { algorithmOf } from "../algorithms/index.js";
import type { Row } from "../common/values.js";
import { type Layer, mergeLayers } from "../config/layers.js";
import { options, type RunConfig } from "../config/schema.js";
import { isAdapterFolder } from "../models/hub/model-files.js";
import { resolveModel } from "../models/hub/resolve.js";
import { modelRequestOf } from "./config.js";

export type LoraDefaults = Partial<Pick<RunConfig, "learning_rate" | "lora_alpha" | "lora_target_modules">>;

/** With alpha fixed, the best learning rate hardly depends on the rank (Schulman, "LoRA Without Regret", 2025). */
const ALPHA = 32;

async function continuesAdapter({ model, model_revision, lora_adapter }: RunConfig, asksForLora: boolean) {
  if (lora_adapter !== null || isAdapterFolder(model)) return true;
  if (!asksForLora) return false;
  // A model that cannot be found is reported when it is opened.
  const finding = resolveModel(model, { revision: model_revision ?? undefined, configOnly: true });
  return finding.then(isAdapterFolder, () => false);
}

/** For the options that no layer sets. A null counts as set, so that a run_config.json repeats its run. */
export async function loraDefaultsOf(config: RunConfig, layers: readonly Layer[]): Promise<LoraDefaults> {
  if (config.use_peft !== null) return {};
  const asksForLora = modelRequestOf(config).lora !== undefined;
  const isSaved = await continuesAdapter(config, asksForLora);
  if (!asksForLora && !isSaved) return {};
  const { defaults, loraLearningRate } = algorithmOf(config);
  // A DeepSpeed config can set it too.
  const hasUsualRate = config.learning_rate === (defaults.learning_rate ?? options.learning_rate.default);
  const all: LoraDefaults = {
    ...(loraLearningRate && hasUsualRate && { learning_rate: loraLearningRate }),
    ...(!isSaved && !config.use_rslora && { lora_alpha: ALPHA }),
    ...(!isSaved && !config.lora_target_parameters && { lora_target_modules: ["all-linear"] }),
  };
  const { settings } = mergeLayers(layers);
  return Object.fromEntries(Object.entries(all).filter(([name]) => !settings.has(name)));
}

/** A resumed run keeps the values that it began with, whatever the defaults were then. */
export function asBegun(config: RunConfig, defaults: LoraDefaults = {}, earlier: Row | undefined): RunConfig {
  const kept = (Object.keys(defaults) as (keyof LoraDefaults)[]).flatMap((name) => {
    const { success, data } = options[name].type.schema.safeParse(earlier?.[name]);
    return success ? [[name, data]] : [];
  });
  return { ...config, ...Object.fromEntries(kept) };
}
