// `cohort export`
import { pickMembers } from "../common/json.js";
import { type Option, option } from "../config/option.js";
import { outputOptions } from "../config/options/output.js";
import { options } from "../config/schema.js";
import { nullable, path } from "../config/value-types.js";
import { EXPORTED_OPTIONS } from "../runs/export/settings.js";
import { exportModel } from "../trainer/export.js";
import type { CommandDefinition } from "../trainer/recipe-types.js";

const own = {
  model: option(
    path("a folder or a hub id"),
    "",
    "A run's folder, one of its checkpoints, or any model or adapter. Required.",
  ),
  output_dir: option(
    outputOptions.output_dir.type,
    "",
    "The folder to write, which must be empty or absent. Required.",
  ),
  lora_adapter: option(nullable(path("a folder or a hub id")), null, "An adapter to merge into model."),
  save_dtype: outputOptions.save_dtype,
};

/** Unset, each is what the run recorded. */
const overrides: Record<string, Option> = Object.fromEntries(
  EXPORTED_OPTIONS.map((name) => [name, { ...options[name], default: undefined }]),
);
overrides.temperature = option(options.temperature.type, undefined, "Divides the logits. 0 is greedy.");

export const exportCommand: CommandDefinition<typeof own> = {
  summary: "Write a merged model, with a model card and a Modelfile for Ollama that has the settings of its run.",
  options: { ...own, ...overrides },
  required: ["model", "output_dir"],
  async run({ model, lora_adapter, output_dir: folder, save_dtype: dtype, ...rest }, { print, notice }) {
    const given = pickMembers(rest, (_, value) => value !== undefined);
    await exportModel({ model, adapter: lora_adapter ?? undefined, folder, dtype, given }, notice);
    print(`saved the model, README.md and Modelfile in ${folder}`);
  },
};
