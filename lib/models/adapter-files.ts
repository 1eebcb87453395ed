// PEFT's format: adapter_config.json and adapter_model.safetensors.
import { existsSync } from "node:fs";
import { join } from "node:path";
import { z } from "zod";
import { readModelJson } from "../chat/tokenizer-files.js";
import { badModel } from "../common/errors.js";
import { isRecord } from "../common/values.js";
import {
  type Adapter,
  adaptedPaths,
  adapterFor,
  type LoraSettings,
  PEFT_DEFAULTS,
  PEFT_PREFIX,
  targetPattern,
} from "./adapter.js";
import type { ModelShape } from "./folder.js";
import { adapterConfigFile, adapterWeightsFile } from "./hub/model-files.js";
import { locate } from "./locate.js";
import { readHeader } from "./safetensors.js";
import { inModuleLayout } from "./tensor-names.js";

export interface AdapterConfig {
  settings: LoraSettings;
  base: { name: string | null; revision: string | null };
}

/** Each of these, if set, would make PEFT compute something else from the same tensors, or train others. */
const UNSUPPORTED = [
  "lora_bias",
  "rank_pattern",
  "alpha_pattern",
  "modules_to_save",
  "trainable_token_indices",
  "layer_replication",
  "alora_invocation_tokens",
];
/** PEFT names each new variant in one of these ways. */
const VARIANT = /^use_(?!rslora$)|^(?!(loftq|eva|corda|astra|lora_ga|runtime|megatron)_config$).*_config$/;
/** Others, such as PiSSA and Astra, change the base weights, so their adapters are wrong on the published base. */
const SAFE_INITS = ["true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"];

const configSchema = z.object({
  peft_type: z.literal("LORA"),
  base_model_name_or_path: z.string().nullish(),
  revision: z.string().nullish(),
  r: z
    .int()
    .min(1)
    .max(2 ** 16)
    .default(PEFT_DEFAULTS.r),
  lora_alpha: z.number().default(PEFT_DEFAULTS.alpha),
  lora_dropout: z.number().min(0).lt(1).default(PEFT_DEFAULTS.dropout),
  bias: z.enum(["none", "all", "lora_only"]).default(PEFT_DEFAULTS.bias),
  target_parameters: z.array(z.string()).nullish(),
  use_rslora: z.boolean().default(false),
});

const isSet = (value: unknown) =>
  isRecord(value) || Array.isArray(value) ? Object.keys(value).length > 0 : Boolean(value);

export async function readAdapterConfig(folder: string): Promise<AdapterConfig> {
  const path = join(folder, adapterConfigFile);
  const refuse = (reason: string) => badModel(`${path}: ${reason}.`);
  if (!existsSync(path)) throw refuse("there is no such file, so the folder is not a PEFT adapter");
  const raw = await readModelJson(folder, adapterConfigFile);
  const { data, error } = configSchema.safeParse(raw);
  if (!data) throw refuse(`${error?.issues[0]?.path.join(".")}: ${error?.issues[0]?.message}`);
  const unsupported = SAFE_INITS.includes(String(raw.init_lora_weights ?? true).toLowerCase())
    ? Object.keys(raw).find((key) => (UNSUPPORTED.includes(key) || VARIANT.test(key)) && isSet(raw[key]))
    : `init_lora_weights ${JSON.stringify(raw.init_lora_weights)}`;
  if (unsupported)
    throw refuse(`its ${unsupported} is not supported. Merge the adapter with PEFT, and give the merged model`);
  const { r, lora_alpha: alpha, lora_dropout: dropout, bias, use_rslora: rslora } = data;
  return {
    settings: {
      r,
      alpha,
      dropout,
      bias,
      rslora,
      targetModules: null,
      targetParameters: data.target_parameters ?? undefined,
    },
    base: { name: data.base_model_name_or_path || null, revision: data.revision ?? null },
  };
}

/** The adapted modules are read from the tensor names, not from the config's target_modules. */
export async function readAdapter(
  folder: string,
  model: ModelShape,
  settings: LoraSettings,
  base: Adapter["base"],
): Promise<Adapter> {
  const file = join(folder, adapterWeightsFile);
  const refuse = (reason: string) => badModel(`${file}: ${reason}.`);
  if (existsSync(join(folder, "adapter_model.bin")) && !existsSync(file)) {
    throw refuse("there is only adapter_model.bin, a pickle, which can run code and is never loaded; convert it");
  }
  const renamed = (name: string) =>
    model.vision ? PEFT_PREFIX + inModuleLayout(name.replace(PEFT_PREFIX, "")) : name.replace(".language_model.", ".");
  const stored = new Map([...(await readHeader(file))].map(([name, tensor]) => [renamed(name), tensor]));
  const targetModules = adaptedPaths([...stored.keys()]);
  const adapter = adapterFor({ ...model, trainsTower: true }, { ...settings, targetModules }, base, refuse);
  const known = new Set(adapter.tensors.map(({ name }) => name));
  const unexpected = [...stored.keys()].find((name) => !known.has(name));
  if (unexpected) throw refuse(`it holds ${unexpected}, which a LoRA adapter of ${base.name} does not have`);
  // As in PEFT, a bias that the file lacks is the base's.
  const present = adapter.tensors.filter(({ name }) => stored.has(name) || !name.endsWith(".bias"));
  return { ...adapter, stored: locate(present, stored, file, `${adapterConfigFile} on ${base.name}`) };
}

export function adapterConfigOf(adapter: Adapter, model: ModelShape): Record<string, unknown> {
  const { settings, base } = adapter;
  const needsPattern = model.vision || model.tensors.some(({ fused }) => fused);
  return {
    peft_type: "LORA",
    task_type: "CAUSAL_LM",
    base_model_name_or_path: base.name,
    revision: base.revision,
    r: settings.r,
    lora_alpha: settings.alpha,
    lora_dropout: settings.dropout,
    target_modules: needsPattern && settings.targetModules.length > 0 ? targetPattern(adapter) : settings.targetModules,
    ...(settings.targetParameters && { target_parameters: settings.targetParameters }),
    bias: settings.bias,
    use_rslora: settings.rslora,
    fan_in_fan_out: model.tensors.some(({ place, isProjection, fused }) => place.transposed && isProjection && !fused),
    inference_mode: true,
  };
}
