// From layers of options to one checked config.

import { isDeepStrictEqual } from "node:util";
import { badOption } from "../common/errors.js";
import { HIDDEN, show } from "../common/secrets.js";
import { spellRow } from "../data/row-index.js";
import { mayHaveSplits } from "../data/source-kind.js";
import { checkCombination } from "./checks.js";
import { applyDeepSpeed } from "./deepspeed.js";
import { asksForServer, deriveValues, evalTemperatureOf, hasHeldOutRows } from "./derived.js";
import { isDescription, type Layer, mergeLayers } from "./layers.js";
import { flagOf, squash } from "./names.js";
import { judgeTrackers } from "./options/tracking.js";
import { applyRewardFuncs } from "./reward-funcs.js";
import {
  COMMAND_DEFAULTS,
  type Command,
  type OptionName,
  type OptionValues,
  optionNames,
  options,
  type RunConfig,
  trainerCount,
} from "./schema.js";
import { type Faults, label, parseSetting, type Setting, type Settings } from "./setting.js";
import { judgeTrlOnly } from "./trl-only.js";
import { type Algorithms, foreignTo, hasRewards, unusedOptions } from "./usage.js";

/** What the options can name. The folders above this one have them. */
export interface Registry {
  algorithms: Algorithms;
  rewards: ReadonlyMap<string, unknown>;
}

function asksToEvaluate(values: OptionValues, settings: Settings): boolean {
  const split = settings.get("dataset_test_split");
  const isNamed = split !== undefined && !split.replayed && values.dataset_test_split !== "test";
  return values.eval_strategy !== "no" || values.eval_on_start === true || isNamed;
}

function parseValues(
  command: Command,
  algorithms: Algorithms,
  settings: Map<string, Setting>,
  faults: Faults,
): OptionValues {
  const given: Partial<Record<OptionName, unknown>> = {};
  for (const name of optionNames) {
    const setting = settings.get(name);
    const value = setting && faults.attempt(() => parseSetting(options[name].type, setting), name);
    if (value === undefined) settings.delete(name);
    else given[name] = value;
  }
  const defaults = Object.fromEntries(optionNames.map((name) => [name, structuredClone(options[name].default)]));
  // Given something to score with, the eval command samples, whatever trained the model.
  const asked = { ...defaults, ...given } as OptionValues;
  if (command === "eval" && algorithms[asked.algorithm].learnsFrom === "examples" && hasRewards(asked))
    delete given.algorithm;
  // To evaluate against a teacher, --teacher is enough.
  if (command === "eval" && given.algorithm === undefined && given.teacher)
    given.algorithm = Object.entries(algorithms).find(([, { options }]) => options.includes("teacher"))?.[0];
  const algorithm = algorithms[({ ...defaults, ...given } as OptionValues).algorithm];
  // Another algorithm's options keep their defaults, so that no code can act on one that was reported as ignored.
  const scoresHeldOut = hasRewards(asked) && (hasHeldOutRows(asked) || asksToEvaluate(asked, settings));
  for (const name of foreignTo(algorithm, algorithms, scoresHeldOut)) delete given[name];
  return { ...defaults, ...algorithm.defaults, ...COMMAND_DEFAULTS[command], ...given } as OptionValues;
}

/** Sets the defaults that follow from other options, and gives the notice that goes with them. */
function applyFollowing({ following }: Layer, values: OptionValues, settings: Settings): string[] {
  const trainers = trainerCount({ ...values, ...deriveValues(values) });
  const { defaults = {}, notice } = following?.({ ...values, trainers }, (name) => settings.has(name)) ?? {};
  Object.assign(values, Object.fromEntries(Object.entries(defaults).filter(([name]) => !settings.has(name))));
  return notice === undefined ? [] : [notice];
}

/** The precedence of an option's value: lower wins, and one that is not set comes last. */
function rankOf(name: OptionName, values: OptionValues, settings: Settings): number {
  return (values[name] === null ? undefined : settings.get(name)?.rank) ?? Number.POSITIVE_INFINITY;
}

/** Two options give the size of a sampled batch. The one from the higher layer decides. */
function chooseGenerationSize(values: OptionValues, settings: Map<string, Setting>, training: boolean): void {
  const steps = settings.get("steps_per_generation");
  const size = settings.get("generation_batch_size");
  if (steps && size && values.steps_per_generation !== null && values.generation_batch_size !== null) {
    if (steps.rank === size.rank && training) {
      throw badOption(`${steps.spelling} and ${label(size)} both set the size of a sampled batch; give only one`);
    }
    values[steps.rank < size.rank ? "generation_batch_size" : "steps_per_generation"] = null;
  }
  for (const name of ["steps_per_generation", "generation_batch_size"] as const) {
    if (values[name] === null) settings.delete(name);
  }
}

/** Greedy completions are all alike, so a row gets one, unless their number was chosen along with greedy decoding. */
function chooseEvalSampling(values: OptionValues, settings: Settings): void {
  const rank = (name: OptionName) => rankOf(name, values, settings);
  const source = rank("eval_temperature") <= rank("temperature") ? "eval_temperature" : "temperature";
  if (source === "eval_temperature") values.temperature = evalTemperatureOf(values);
  // Beside eval_temperature, num_generations is the size of a group in training.
  const isChosen =
    rank("num_generations_eval") <= rank(source) ||
    rank("num_generations") < rank(source) + Number(source === "temperature");
  if (values.temperature === 0 && !isChosen) Object.assign(values, { num_generations: 1, num_generations_eval: 1 });
  values.eval_temperature = null;
}

/** To the eval command, data and eval_data are one setting, as are the two group sizes and areas. It gets the same in both. */
function unifyForEval(values: OptionValues, settings: Settings): void {
  // Other rows than those that a config divides are evaluated whole.
  const divided = rankOf("test_split_size", values, settings);
  if (rankOf("data", values, settings) < divided || rankOf("eval_data", values, settings) <= divided)
    values.test_split_size = null;
  chooseEvalSampling(values, settings);
  const pairs = [
    ["data", "eval_data"],
    ["num_generations", "num_generations_eval"],
    ["max_pixels", "eval_max_pixels"],
  ] as const;
  for (const [general, specific] of pairs) {
    const overridden = rankOf(general, values, settings) < rankOf(specific, values, settings);
    const value = overridden ? values[general] : (values[specific] ?? values[general]);
    Object.assign(values, { [general]: value, [specific]: value });
  }
}

/** As in TRL, a run that evaluates and is given no rows for it uses the test split of its data. */
function useTestSplit(values: OptionValues, settings: Settings): void {
  if (!asksToEvaluate(values, settings) || hasHeldOutRows(values)) return;
  if ([values.data].flat().every((source) => typeof source === "string" && mayHaveSplits(source)))
    values.eval_data = values.data;
}

function checkInputs(values: OptionValues, needsReward: boolean, settings: Settings, faults: Faults): void {
  for (const name of ["data", "eval_data", "reward", "agent"] as const) {
    const setting = settings.get(name);
    const description = setting?.replayed && [values[name]].flat().find(isDescription);
    if (setting && description)
      faults.add(`${label(setting)}: ${description} was given in code and not saved; give ${flagOf(name)}`);
  }
  for (const [name, setting] of settings) {
    if (setting.replayed && spellRow({ value: setting.value }).includes(HIDDEN))
      faults.add(`${label(setting)} held a secret, which was not saved; give ${flagOf(name)}`);
  }
  const { model, data } = values;
  const lacksReward = !hasRewards(values) && needsReward;
  const areRead = (...names: OptionName[]) => !names.some((name) => faults.options.has(name));
  const missing = [
    model === null && areRead("model") && "--model (a Hugging Face folder or hub id)",
    data === null && areRead("data") && "--data (a file of rows)",
    lacksReward &&
      areRead("reward", "environment", "agent", "algorithm") &&
      "--reward (a built-in reward or a reward file)",
  ].filter(Boolean);
  if (missing.length > 0) faults.add(`missing ${missing.join(", ")}`);
}

function trainingNotices(command: Command, config: RunConfig, settings: Settings, algorithms: Algorithms): string[] {
  const unused = unusedOptions(config, algorithms);
  const notices = judgeTrackers(settings.get("report_to"));
  for (const name of optionNames) {
    const setting = settings.get(name);
    const cause = unused.get(name);
    if (setting === undefined || setting.value === null || cause === undefined) continue;
    const value = parseSetting(options[name].type, setting);
    if (setting.replayed && [options[name].default, config[name]].some((usual) => isDeepStrictEqual(value, usual)))
      continue;
    notices.push(`${label(setting)} is ignored: it has no effect when ${cause} is ${show(config[cause])}`);
  }
  const heldOut = (["eval_data", "test_split_size"] as const).find((name) => config[name] !== null);
  const evalData = heldOut && settings.get(heldOut);
  if (command === "train" && evalData && config.eval_strategy === "no") {
    const when = config.eval_on_start ? "at the start and at the end" : "once, at the end";
    notices.push(`${label(evalData)} is evaluated only ${when}; set eval_strategy to steps or epoch for more`);
  }
  const mode = settings.get("vllm_mode");
  if (mode && asksForServer(config) && config.processes === 1) {
    notices.push(`${label(mode)} is server, but there is only one process: it samples and trains in turn`);
  }
  const maxSteps = settings.get("max_steps");
  if (maxSteps && config.max_steps === 0) {
    notices.push(`${label(maxSteps)} is 0, which as in TRL leaves the length of the run to num_train_epochs`);
  }
  return notices;
}

/** `layers` has the highest precedence first. */
export function resolveOptions(
  command: Command,
  layers: readonly Layer[],
  { algorithms, rewards }: Registry,
): { config: RunConfig; notices: string[] } {
  const training = command !== "eval";
  const { settings, notices, faults } = mergeLayers(layers);
  for (const [name, setting] of settings) {
    const notice = faults.attempt(() => judgeTrlOnly(name, setting));
    if (notice !== undefined) notices.push(notice);
  }
  // Evaluating with a run's own run_config.json must not write into that run's folder.
  if (!training && settings.get("output_dir")?.replayed) settings.delete("output_dir");
  if (training) notices.push(...(faults.attempt(() => applyDeepSpeed(settings)) ?? []));
  notices.push(...applyRewardFuncs(settings, rewards, faults));
  // open-r1 makes a user's message of that column.
  const column = settings.get("prompt_column");
  if (column && squash(column.spelling) === "datasetpromptcolumn" && !settings.has("chat"))
    settings.set("chat", { ...column, value: true });
  // TRL and Unsloth write None for auto.
  if (settings.get("dtype")?.value === null) settings.delete("dtype");
  const named = Object.entries(algorithms).find(([name]) => name === settings.get("algorithm")?.value)?.[1];
  for (const [name, value] of Object.entries(named?.accepts ?? {}))
    if (settings.get(name)?.value === value) settings.delete(name);
  const values = parseValues(command, algorithms, settings, faults);
  const algorithm = algorithms[values.algorithm];
  if (training) notices.push(...layers.flatMap((layer) => applyFollowing(layer, values, settings)));
  if (algorithm.batch) Object.assign(values, algorithm.batch.sizes(values));
  else faults.attempt(() => chooseGenerationSize(values, settings, training), "generation_batch_size");
  if (training) useTestSplit(values, settings);
  else unifyForEval(values, settings);
  // The doctor reads no rows, and without a model it only looks at the machine.
  const needsReward =
    algorithm.learnsFrom === "rewards" || (algorithm.learnsFrom === "rollouts" && !training && !values.teacher);
  if (command !== "doctor") checkInputs(values, needsReward, settings, faults);
  const config = { ...values, model: values.model ?? "", data: values.data ?? "", ...deriveValues(values) };
  checkCombination(config, algorithm, settings, training, faults);
  faults.throwIfAny();
  const chosen = new Map([...settings].filter(([, { rank }]) => !layers[rank]?.areDefaults));
  if (training) notices.push(...trainingNotices(command, config, chosen, algorithms));
  return { config, notices };
}
