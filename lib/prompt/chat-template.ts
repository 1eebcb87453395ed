import { existsSync } from "node:fs";
import { join } from "node:path";
import { CohortError, messageOf } from "../shared/errors.js";
import type { ChatMessage } from "../shared/messages.js";
import { isRecord } from "../shared/values.js";
import { compileBounded } from "./bounded-template.js";
import { processorFiles, readModelJson, readModelText, toolTemplateFile } from "./tokenizer-files.js";

export type ChatTemplate = (messages: ChatMessage[], variables: Record<string, unknown>) => string;

/** Template sources by name, from the first of the three places that has any. */
async function findSources(folder: string, config: Record<string, unknown>): Promise<Map<string, string>> {
  let entries: unknown[] = [
    { name: "default", template: await readModelText(folder, "chat_template.jinja") },
    { name: "tool_use", template: await readModelText(folder, toolTemplateFile) },
  ].filter((entry) => entry.template !== undefined);
  if (entries.length === 0) {
    const { chat_template: ofProcessor } = await readModelJson(folder, "chat_template.json");
    // A vision model's tokenizer may have a template that knows nothing of pictures.
    const hasProcessor = processorFiles.some((name) => existsSync(join(folder, name)));
    const setting = (hasProcessor ? ofProcessor : undefined) ?? config.chat_template ?? ofProcessor;
    entries = Array.isArray(setting) ? setting : [{ name: "default", template: setting }];
  }
  const sources = new Map<string, string>();
  for (const { name, template } of entries.filter(isRecord)) {
    if (typeof template === "string" && template.trim() !== "") sources.set(String(name), template);
  }
  return sources;
}

/** The model's chat template, if it has one. It is compiled on first use: plain prompts work even if it is broken. */
export async function loadChatTemplate(
  folder: string,
  config: Record<string, unknown>,
): Promise<ChatTemplate | undefined> {
  const sources = await findSources(folder, config);
  if (sources.size === 0) return undefined;
  const compiled = new Map<string, ReturnType<typeof compileBounded>>();

  function compile(name: string): ReturnType<typeof compileBounded> {
    const source = sources.get(name);
    if (source === undefined) {
      throw new CohortError(
        "BAD_MODEL",
        `${folder} has chat templates named ${[...sources.keys()].join(", ")}, but no default. ` +
          "Save the one to use as chat_template.jinja in that folder.",
      );
    }
    try {
      const render = compileBounded(source);
      compiled.set(name, render);
      return render;
    } catch (cause) {
      throw new CohortError("BAD_MODEL", `The chat template of ${folder} is not valid: ${messageOf(cause)}`, { cause });
    }
  }

  return (messages, variables) => {
    const name = variables.tools && sources.has("tool_use") ? "tool_use" : "default";
    const render = compiled.get(name) ?? compile(name);
    try {
      return render({ tools: null, documents: null, add_generation_prompt: true, ...variables, messages });
    } catch (cause) {
      throw new CohortError("BAD_MODEL", `The chat template of ${folder} failed on this prompt: ${messageOf(cause)}`, {
        cause,
      });
    }
  };
}
