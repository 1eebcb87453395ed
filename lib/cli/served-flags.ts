// The flags that `cohort serve` and `cohort chat` share, and the model that they ask for.
import type { Resources } from "../common/resources.js";
import type { Row } from "../common/values.js";
import type { Option } from "../config/option.js";
import { options } from "../config/schema.js";
import type { CommandContext } from "../trainer/recipe-types.js";
import {
  openServedModel,
  SERVED_COMPLETION_TOKENS,
  SERVED_OPTIONS,
  type ServedOptions,
} from "../trainer/served-model.js";

const HELP: Partial<Record<keyof ServedOptions, string>> = {
  model: "A model, adapter or run folder, or a hub id. Required.",
  lora_adapter: "An adapter to put on the model.",
  chat: "Use the chat template. Unset, as the model's run did, or else if there is one.",
  system_prompt: "A system message for requests that have none. Unset, that of the model's run.",
  max_completion_length: `Most tokens in an answer, unless its request says. Unset, the run's, or ${SERVED_COMPLETION_TOKENS}.`,
  temperature: "Divides the logits, unless a request has its own. 0 is greedy, and unset it is 1.",
};

/** They have no defaults here, since the settings of the model's run come before those. */
export const servedFlags: Record<string, Option> = Object.fromEntries(
  SERVED_OPTIONS.map((name) => [
    name,
    { ...options[name], default: undefined, help: HELP[name] ?? options[name].help },
  ]),
);

export function openFromFlags(flags: Row, resources: Resources, { notice }: CommandContext) {
  const given = Object.fromEntries(
    SERVED_OPTIONS.flatMap((name) => (flags[name] === undefined ? [] : [[name, flags[name]]])),
  );
  const begun = new Set<string>();
  return openServedModel({ ...given, model: String(flags.model) }, resources, {
    onNotice: notice,
    onProgress({ file }) {
      if (!begun.has(file)) notice(`downloading ${file}`);
      begun.add(file);
    },
  });
}
