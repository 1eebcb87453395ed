// run_config.json: its text, and how a later run's options differ from it.

import { parse } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { ALGORITHMS, algorithmOf } from "../algorithms/index.js";
import { jsonText } from "../common/files.js";
import { HIDDEN, hideSecrets, show } from "../common/secrets.js";
import { isRecord } from "../common/values.js";
import { FORMAT_VERSION } from "../config/layers.js";
import type { RowSource } from "../config/options/inputs.js";
import { optionNames, options, type RunConfig } from "../config/schema.js";
import { unusedOptions } from "../config/usage.js";
import { DIGESTS, digestsOf, withheldAsIn, withheldChanges } from "../config/withheld.js";

function describeRows(rows: RowSource | null): RowSource | null {
  if (rows === null || [rows].flat().every((source) => typeof source === "string")) return rows;
  return Array.isArray(rows) ? `<in memory: ${rows.length} rows>` : "<in memory: a stream of rows>";
}

function describeCode(reward: string | { name: string }): string {
  return typeof reward === "string" ? reward : `<in memory: ${reward.name || "a function"}>`;
}

/** The config as plain JSON, with secrets not yet redacted. */
function described(config: RunConfig, recipeSettings: Record<string, unknown> = {}): Record<string, unknown> {
  const saved = {
    format_version: FORMAT_VERSION,
    ...recipeSettings,
    ...config,
    data: describeRows(config.data),
    eval_data: describeRows(config.eval_data),
    reward: config.reward.map(describeCode),
    agent: config.agent && describeCode(config.agent),
  };
  return JSON.parse(JSON.stringify(saved));
}

/** The text of run_config.json. Given back as a config file, it resolves to the same config, secrets aside. */
export function runConfigJson(config: RunConfig, recipeSettings: Record<string, unknown> = {}): string {
  const whole = described(config, recipeSettings);
  const shown = hideSecrets(whole);
  return jsonText({ ...shown, [DIGESTS]: digestsOf(comparedParts(whole, config), comparedParts(shown, config)) });
}

const isMovable = (name: string) => /_(dir|path)$/.test(name);

/** The options that affect the weights, in a form that stays the same when files move or a batch is divided another way. */
function trainingFacts(saved: Record<string, unknown>, config: RunConfig): Map<string, unknown> {
  const unused = unusedOptions(config, ALGORITHMS);
  const names = optionNames.filter((name) => options[name].changesMaths && !unused.has(name));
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
    const settings = Object.entries(saved.environment_options).filter(([name]) => !isMovable(name));
    facts.set("environment_options", Object.fromEntries(settings));
  }
  for (const name of ["environment", "agent"]) facts.set(name, saved[name] ? parse(String(saved[name])).name : null);
  facts.set("reward_weights", saved.reward_weights ?? rewards.map(() => 1));
  facts.set("vllm_importance_sampling_correction", saved.vllm_importance_sampling_correction === true);
  const trainers = Number(saved.processes ?? 1) - Number(saved.sampler_processes ?? 0);
  facts.set(
    "training processes × per_device_train_batch_size × gradient_accumulation_steps",
    trainers * Number(saved.per_device_train_batch_size) * Number(saved.gradient_accumulation_steps),
  );
  for (const name of algorithmOf(config).evaluatesWith ?? []) facts.delete(name);
  return facts.set("generation_batch_size", saved.generation_batch_size);
}

/** The facts, with each entry of `environment_options` as a fact of its own. */
function comparedParts(saved: Record<string, unknown>, config: RunConfig): Map<string, unknown> {
  return new Map(
    [...trainingFacts(saved, config)].flatMap(([name, value]): [string, unknown][] =>
      name === "environment_options" && isRecord(value)
        ? Object.entries(value).map(([key, item]) => [`${name}.${key}`, item])
        : [[name, value]],
    ),
  );
}

/** Recurses into objects, because a long one is shown truncated, perhaps before the part that differs. */
export function valueDifferences(name: string, before: unknown, now: unknown): string[] {
  if (isDeepStrictEqual(before, now)) return [];
  if (!isRecord(before) || !isRecord(now)) return [`${name} was ${show(before)} and is now ${show(now)}`];
  return Object.keys({ ...before, ...now }).flatMap((key) => valueDifferences(`${name}.${key}`, before[key], now[key]));
}

/** One line for each way in which `config` would train differently from the run that wrote `saved`. */
export function trainingDifferences(saved: Record<string, unknown>, config: RunConfig): string[] {
  const whole = described(config);
  const shown = hideSecrets(whole);
  const before = trainingFacts(hideSecrets(saved), config);
  const now = trainingFacts(DIGESTS in saved ? shown : hideSecrets(withheldAsIn(saved, whole) as typeof whole), config);
  const differences = [...now].flatMap(([name, value]) => valueDifferences(name, before.get(name), value));
  const changed = withheldChanges(saved[DIGESTS], comparedParts(whole, config)).filter(
    ({ name, isCredential }) => !isCredential && !differences.some((line) => line.startsWith(name)),
  );
  return [...differences, ...changed.map(({ name }) => `${name}, which is withheld as a secret, has another value`)];
}

/** What a resume that `trainingDifferences` allows should still tell the user. */
export function resumeNotices(saved: Record<string, unknown>, config: RunConfig): string[] {
  const whole = described(config);
  const rotated = withheldChanges(saved[DIGESTS], comparedParts(whole, config)).map(
    ({ name }) => `${name} holds another credential than before.`,
  );
  const unchecked = [...(DIGESTS in saved ? [] : comparedParts(hideSecrets(saved), config))]
    .filter(([, value]) => JSON.stringify(value)?.includes(HIDDEN))
    .map(([name]) => `${name} was withheld when this run was saved, so a change to it cannot be seen.`);
  const [before = {}, now = {}] = [saved, hideSecrets(whole)].map(({ environment_options: given }) =>
    isRecord(given) ? given : {},
  );
  const moved = Object.keys({ ...before, ...now })
    .filter(isMovable)
    .flatMap((name) => valueDifferences(`environment_options.${name}`, before[name], now[name]))
    .map((line) => `${line}. The run continues as if the files were the same.`);
  return [...rotated, ...unchecked, ...moved];
}
