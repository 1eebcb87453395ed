// The Modelfile with which Ollama prompts and samples a model as Cohort does.

import { Renderer } from "../../chat/renderer.js";
import type { Tokenizer } from "../../chat/tokenizer.js";
import { readModelJson } from "../../chat/tokenizer-files.js";
import { badOption } from "../../common/errors.js";
import { show } from "../../common/secrets.js";
import type { ModelFolder } from "../../models/folder.js";
import { chatTemplateFor, literal } from "./ollama-template.js";
import type { ExportSettings } from "./settings.js";

/** Ollama's smallest default context. It drops the start of a chat that outgrows its context. */
const DEFAULT_CONTEXT = 4096;

/** A Modelfile has no escapes. Three quotes end a value, and its parser drops what Go does not call printable. */
const canQuote = (text: string) => !text.includes('"""') && /^[\p{L}\p{M}\p{N}\p{P}\p{S} \t\r\n]*$/u.test(text);
const quoted = (text: string) => `"""${text}"""`;

/** Ollama recognises a tokenizer by the pattern of its Split step, and gives any other a generic one. */
export const hasSplitPattern = ({ sideFiles }: ModelFolder) =>
  /"type":\s*"Split"/.test(String(sideFiles.get("tokenizer.json")));

async function templateOf(model: ModelFolder, tokenizer: Tokenizer, renderer: Renderer, settings: ExportSettings) {
  const [plain, whole] = await Promise.all([tokenizer.encode("a"), tokenizer.encodePrompt("a")]);
  const start = await tokenizer.decodeWhole(whole.subarray(0, whole.indexOf(plain[0] ?? -1)));
  // Ollama goes by this key alone, and not by tokenizer.json.
  const addsStart = (await readModelJson(model.path, "tokenizer_config.json")).add_bos_token === true;
  if (settings.chat) return chatTemplateFor(renderer, settings.system_prompt, addsStart ? start : "");
  return `${literal(addsStart ? "" : start)}{{ .Prompt }}`;
}

export async function modelfileOf(model: ModelFolder, tokenizer: Tokenizer, settings: ExportSettings): Promise<string> {
  const { chat, system_prompt: system, max_completion_length: length, repetition_penalty: penalty } = settings;
  const renderer = new Renderer(tokenizer, { variables: settings.chat_template_kwargs });
  const ids = [...model.eosTokens, tokenizer.eosTokenId, chat ? renderer.endToken : undefined];
  const ends = await Promise.all(ids.flatMap((id) => (id === undefined ? [] : tokenizer.decodeWhole([id]))));
  const stops = new Set([...ends.filter(Boolean), ...settings.stop_strings]);
  const unquotable = [...stops].find((stop) => !canQuote(stop));
  if (unquotable !== undefined)
    throw badOption(`A Modelfile cannot hold the stop string ${show(unquotable)}. Give others with --stop-strings.`);
  const parameters = {
    temperature: settings.temperature,
    top_k: settings.top_k,
    top_p: settings.top_p,
    min_p: settings.min_p ?? 0,
    repeat_penalty: penalty,
    // Cohort's penalty covers the whole context, and Ollama's only the last 64 tokens.
    repeat_last_n: penalty === 1 ? undefined : -1,
    num_predict: length,
    num_ctx:
      length && 2 * length > DEFAULT_CONTEXT ? Math.min(model.spec.context, DEFAULT_CONTEXT + length) : undefined,
  };
  return [
    "FROM .",
    `TEMPLATE ${quoted(await templateOf(model, tokenizer, renderer, settings))}`,
    // The template has the system prompt too, so one that cannot be quoted still applies.
    ...(system && canQuote(system) ? [`SYSTEM ${quoted(system)}`] : []),
    ...[...stops].map((stop) => `PARAMETER stop ${quoted(stop)}`),
    ...Object.entries(parameters).flatMap(([name, value]) => (value === undefined ? [] : `PARAMETER ${name} ${value}`)),
    "",
  ].join("\n");
}
