// Gives a command that uses a run's model the settings of that run, below all that the user has set.

import { show } from "../common/secrets.js";
import { type Layer, mergeLayers } from "../config/layers.js";
import { type OptionName, options } from "../config/schema.js";
import { baseOptionsOf, readRecorded } from "../runs/prompt-settings.js";

export async function withRecordedLayer(layers: Layer[], names: readonly OptionName[]): Promise<Layer[]> {
  const { settings } = mergeLayers(layers);
  // A wrong value is reported later, with the other mistakes.
  const given = (name: OptionName) => options[name].type.schema.safeParse(settings.get(name)?.value).data;
  const folder = given("lora_adapter") ?? given("model");
  if (typeof folder !== "string") return layers;
  // A system prompt would turn the chat template on again.
  const unset = [...names, ...baseOptionsOf(folder)].filter(
    (name) => !settings.has(name) && (name !== "system_prompt" || given("chat") !== false),
  );
  const recorded = unset.length > 0 ? await readRecorded(folder, unset) : undefined;
  if (!recorded) return layers;
  const { source, settings: values, notices } = recorded;
  const taken = Object.entries(values).map(([name, value]) => `${name} ${show(value)}`);
  if (taken.length > 0) notices.push(`Using the settings of the model's run, from ${source}: ${taken.join(", ")}.`);
  return [...layers, { source, values, notices, areDefaults: true }];
}
