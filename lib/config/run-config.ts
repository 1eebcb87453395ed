import { parse } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { jsonText } from "../shared/files.js";
import type { RewardSource } from "../shared/reward-types.js";
import { hideSecrets } from "../shared/secrets.js";
import { isRecord } from "../shared/values.js";
import type { RowSource } from "./options/inputs.js";
import { optionNames, options, type RunConfig } from "./schema.js";
import { show } from "./setting.js";
import { unusedBecauseOf } from "./unused.js";

export const FORMAT_VERSION = 1;

function describeRows(rows: RowSource | null): string | null {
  if (rows === null || typeof rows === "string") return rows;
  return Array.isArray(rows) ? `<in memory: ${rows.length} rows>` : "<in memory: a stream of rows>";
}

function describeReward(reward: RewardSource): string {
  return typeof reward === "string" ? reward : `<in memory: ${reward.name || "a function"}>`;
}

/** Whether a value in run_config.json only stands for rows or a function that a program passed. */
export function isDescription(value: unknown): value is string {
  return typeof value === "string" && value.startsWith("<in memory: ");
}

/** The text of run_config.json. Given back as a config file, it resolves to the same config, secrets aside. */
export function runConfigJson(config: RunConfig, recipeSettings: Record<string, unknown> = {}): string {
  const saved = {
    format_version: FORMAT_VERSION,
    ...recipeSettings,
    ...config,
    data: describeRows(config.data),
    eval_data: describeRows(config.eval_data),
    reward: config.reward.map(describeReward),
  };
  return jsonText(hideSecrets(JSON.parse(JSON.stringify(saved))));
}

/** What decides the weights, in a form that stays the same when files move or a batch is divided another way. */
function trainingFacts(saved: Record<string, unknown>, config: RunConfig): Map<string, unknown> {
  const names = optionNames.filter((name) => options[name].changesMaths && !unusedBecauseOf(name, config));
  // An option that is newer than the saved run had its default then.
  const facts = new Map<string, unknown>(
    names.map((name) => [name, name in saved ? saved[name] : options[name].default]),
  );
  const rewards = [saved.reward].flat().map(String);
  facts.set(
    "reward",
    rewards.map((reward) => parse(reward).name),
  );
  if (isRecord(saved.environment_options) && facts.has("environment_options")) {
    const settings = Object.entries(saved.environment_options).filter(([name]) => !/_(dir|path)$/.test(name));
    facts.set("environment_options", Object.fromEntries(settings));
  }
  facts.set("environment", saved.environment ? parse(String(saved.environment)).name : null);
  facts.set("reward_weights", saved.reward_weights ?? rewards.map(() => 1));
  facts.set("vllm_importance_sampling_correction", saved.vllm_importance_sampling_correction === true);
  const trainers = Number(saved.processes ?? 1) - Number(saved.sampler_processes ?? 0);
  facts.set(
    "training processes × per_device_train_batch_size × gradient_accumulation_steps",
    trainers * Number(saved.per_device_train_batch_size) * Number(saved.gradient_accumulation_steps),
  );
  return facts.set("generation_batch_size", saved.generation_batch_size);
}

/** Goes into objects, because a long one is shown cut short, perhaps before the part that differs. */
export function valueDifferences(name: string, before: unknown, now: unknown): string[] {
  if (isDeepStrictEqual(before, now)) return [];
  if (!isRecord(before) || !isRecord(now)) return [`${name} was ${show(before)} and is now ${show(now)}`];
  return Object.keys({ ...before, ...now }).flatMap((key) => valueDifferences(`${name}.${key}`, before[key], now[key]));
}

/** One line for each way in which `config` would train differently from the run that wrote `saved`. */
export function trainingDifferences(saved: Record<string, unknown>, config: RunConfig): string[] {
  const before = trainingFacts(hideSecrets(saved), config);
  const now = trainingFacts(JSON.parse(runConfigJson(config)), config);
  return [...now].flatMap(([name, value]) => valueDifferences(name, before.get(name), value));
}
