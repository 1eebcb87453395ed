// The export command: a whole model in a folder of its own, with a model card and a Modelfile.

import { join } from "node:path";
import { badOption } from "../common/errors.js";
import { jsonText, readJsonObject, writeSynced } from "../common/files.js";
import { keyHider } from "../common/secrets.js";
import { FORMAT_VERSION } from "../config/layers.js";
import { flagOf } from "../config/names.js";
import { options } from "../config/schema.js";
import { openTokenizer } from "../models/chat-setup.js";
import { openModel } from "../models/open.js";
import type { SaveDtype } from "../models/save.js";
import { modelCardOf } from "../runs/export/model-card.js";
import { hasSplitPattern, modelfileOf } from "../runs/export/modelfile.js";
import {
  EXPORTED_OPTIONS,
  type ExportedOptions,
  type ExportSettings,
  generationConfigOf,
} from "../runs/export/settings.js";
import { OutputFolder } from "../runs/output-folder.js";
import {
  baseOptionsOf,
  EXPORTED_SETTINGS,
  needsTemplate,
  PROMPT_OPTIONS,
  readRecorded,
} from "../runs/prompt-settings.js";
import { loadPolicy } from "./load-policy.js";

export interface ExportRequest {
  model: string;
  adapter: string | undefined;
  folder: string;
  dtype: SaveDtype;
  /** These win over what the run recorded. */
  given: Partial<ExportedOptions>;
}

type Notice = (message: string) => void;

async function chooseSettings(source: string, given: ExportRequest["given"], hasTemplate: boolean, notice: Notice) {
  const unset = [...new Set([...EXPORTED_OPTIONS, ...PROMPT_OPTIONS])].filter((name) => !(name in given));
  const recorded = await readRecorded(source, [...unset, "eval_temperature", "environment"]);
  recorded?.notices.forEach(notice);
  const { eval_temperature, environment, ...ofRun } = recorded?.settings ?? {};
  const defaults = EXPORTED_OPTIONS.filter((name) => name !== "max_completion_length").map((name) => [
    name,
    options[name].default,
  ]);
  const settings: ExportSettings = {
    ...Object.fromEntries(defaults),
    chat: !recorded && hasTemplate,
    ...ofRun,
    // The run's scores were measured at this temperature.
    ...(typeof eval_temperature === "number" && { temperature: eval_temperature }),
    ...given,
  };
  const asksForChat = needsTemplate(given);
  if (given.chat === false) Object.assign(settings, { system_prompt: null, chat_template_kwargs: null });
  else if (asksForChat || settings.system_prompt !== null) settings.chat = true;
  else if (!settings.chat && hasTemplate)
    notice("The run records no chats, so the Modelfile passes prompts on as plain text. To change that, give --chat.");
  if (environment) notice("The run had an environment, but the Modelfile's template has no tools.");
  const hideKeys = keyHider();
  for (const [name, value] of Object.entries(settings)) {
    const text = JSON.stringify(value);
    if (hideKeys(text) !== text) throw badOption(`${flagOf(name)} holds a secret, which the export would publish.`);
  }
  return { settings, runFolder: recorded?.runFolder };
}

export async function exportModel({ model: name, adapter, folder, dtype, given }: ExportRequest, notice: Notice) {
  await new OutputFolder(folder).check(false, "Choose another folder");
  const { model, tokenizer } = await openTokenizer(await openModel({ model: name, adapter }, { onNotice: notice }), {});
  const source = adapter ?? name;
  const { settings, runFolder } = await chooseSettings(source, given, tokenizer.hasChatTemplate, notice);
  const texts = {
    Modelfile: await modelfileOf(model, tokenizer, settings),
    [EXPORTED_SETTINGS]: jsonText({ format_version: FORMAT_VERSION, ...settings }),
    "README.md": await modelCardOf({ source, runFolder, base: model.adapter?.base.name, settings }),
  };
  if (!hasSplitPattern(model))
    notice("Ollama has no rule for how this tokenizer splits text, so some prompts get other tokens there.");

  // An adapter is merged in float32, because bfloat16 would round its small changes away.
  const precision = dtype === "bfloat16" && !model.adapter ? dtype : "float32";
  const base = (await readRecorded(source, baseOptionsOf(source)))?.settings;
  const quantization = { loadIn4bit: base?.load_in_4bit, useBnbNestedQuant: base?.use_bnb_nested_quant };
  await using policy = await loadPolicy(name, { adapter, ...quantization, device: "cpu", dtype: precision });
  await policy.save(folder, { dtype, merged: model.adapter !== undefined });
  const generation = join(folder, "generation_config.json");
  const saved = (await readJsonObject(generation)) ?? model.config;
  await writeSynced(generation, jsonText(generationConfigOf(saved, settings)));
  for (const [file, text] of Object.entries(texts)) await writeSynced(join(folder, file), text);
}
