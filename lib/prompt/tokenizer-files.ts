import { join } from "node:path";
import { CohortError, codeOf, messageOf } from "../shared/errors.js";
import { readTextFile } from "../shared/text-file.js";
import { isRecord } from "../shared/values.js";

/** Every file that a tokenizer may consist of, at the top of a model's folder. */
export const tokenizerFiles: readonly string[] = [
  "tokenizer.json",
  "tokenizer_config.json",
  "special_tokens_map.json",
  "added_tokens.json",
  "vocab.json",
  "vocab.txt",
  "merges.txt",
  "tokenizer.model",
  "chat_template.jinja",
  "chat_template.json",
];

/** A vision model's settings for pictures: for both kinds, for images, and for video. */
export const processorFiles = ["processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"];

/** Where a model keeps a separate chat template for prompts with tools. */
export const toolTemplateFile = "additional_chat_templates/tool_use.jinja";

/** The text of one of a model's files, or undefined if the model does not have it. */
export async function readModelText(folder: string, name: string): Promise<string | undefined> {
  const path = join(folder, name);
  try {
    return await readTextFile(path);
  } catch (error) {
    if (codeOf(error) === "ENOENT") return undefined;
    throw new CohortError("BAD_MODEL", `Cannot read ${path}: ${messageOf(error)}`, { cause: error });
  }
}

export function parseModelJson(text: string, path: string): Record<string, unknown> {
  let reason = "it does not hold an object";
  try {
    const value: unknown = JSON.parse(text);
    if (isRecord(value)) return value;
  } catch (error) {
    reason = text.startsWith("version https://git-lfs")
      ? "it is a Git LFS pointer; run `git lfs pull`"
      : messageOf(error);
  }
  throw new CohortError("BAD_MODEL", `${path} is damaged: ${reason}.`);
}

/** The object in one of a model's JSON files; empty if the model does not have the file. */
export async function readModelJson(folder: string, name: string): Promise<Record<string, unknown>> {
  return parseModelJson((await readModelText(folder, name)) ?? "{}", join(folder, name));
}
