// What an exported model is prompted and sampled with.

import type { OptionName, OptionValues } from "../../config/schema.js";

export const EXPORTED_OPTIONS = [
  "chat",
  "system_prompt",
  "chat_template_kwargs",
  "stop_strings",
  "max_completion_length",
  "temperature",
  "top_p",
  "top_k",
  "min_p",
  "repetition_penalty",
] as const satisfies OptionName[];

export type ExportedOptions = Pick<OptionValues, (typeof EXPORTED_OPTIONS)[number]>;

/** A length limit that nobody chose is not passed on. */
export type ExportSettings = Omit<ExportedOptions, "max_completion_length"> & { max_completion_length?: number };

/** generation_config.json, with every filter spelled out: the base's file and each reader have defaults of their own. */
export function generationConfigOf(saved: Record<string, unknown>, settings: ExportSettings): Record<string, unknown> {
  const { temperature, top_p, top_k, min_p, repetition_penalty, max_completion_length } = settings;
  const ids = Object.entries(saved).filter(([name]) => name.endsWith("_token_id"));
  const sampling = temperature === 0 ? {} : { temperature, top_p, top_k, min_p: min_p ?? undefined };
  const rest = { repetition_penalty, max_new_tokens: max_completion_length };
  return { ...Object.fromEntries(ids), do_sample: temperature > 0, ...sampling, ...rest };
}
