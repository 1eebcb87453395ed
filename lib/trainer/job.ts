// A job is what every rank runs: training, an evaluation or a recipe, with its checked options.

import { existsSync } from "node:fs";
import { parse, resolve } from "node:path";
import { badOption, messageOf } from "../common/errors.js";
import { isRecord } from "../common/values.js";
import { importUserFile, USER_FILE_EXTENSIONS } from "../common/workers/user-file.js";
import type { Layer } from "../config/layers.js";
import type { RunConfig } from "../config/schema.js";
import { PROMPT_OPTIONS } from "../runs/prompt-settings.js";
import type { resolveConfig } from "./config.js";
import type { RunHooks } from "./hooks.js";
import { type LoraDefaults, loraDefaultsOf } from "./lora-defaults.js";
import { type RecipeCall, readRecipeOptions } from "./recipe-options.js";
import { runRecipe } from "./recipe-run.js";
import type { RecipeDefinition } from "./recipe-types.js";
import { withRecordedLayer } from "./recorded-layer.js";
import { evaluateModel, runTraining } from "./run.js";

export interface Job {
  command: "train" | "eval";
  config: RunConfig;
  notices: string[];
  recipe?: RecipeCall;
  /** These are in `config` already. */
  loraDefaults?: LoraDefaults;
}

/** What was asked for. `layers` holds core options only, highest precedence first. */
export interface JobRequest {
  command: Job["command"];
  layers: Layer[];
  recipe?: RecipeCall;
  notices?: string[];
}

/** With another length limit, a model could score 0 for being cut off, or for going on past its answer. */
const TAKEN_BY_EVAL = [...PROMPT_OPTIONS, "max_completion_length"] as const;

type Resolved = ReturnType<typeof resolveConfig>;

export function jobRequest(command: Job["command"], layers: Layer[], recipe?: RecipeDefinition): JobRequest {
  return recipe ? { command, ...readRecipeOptions(recipe, command, layers) } : { command, layers };
}

export async function resolveJob(
  { command, layers, recipe, notices = [] }: JobRequest,
  resolveLayers: (command: Job["command"], layers: Layer[]) => Resolved | Promise<Resolved>,
): Promise<Job> {
  // A multi-run recipe checks the training options of each run itself, and gives the notices for them.
  const isMultiRun = recipe?.definition.multiRun !== undefined;
  // A recipe builds its own prompts.
  const all = await withRecordedLayer(layers, command === "eval" && !recipe ? TAKEN_BY_EVAL : []);
  const { config, notices: more } = await resolveLayers(isMultiRun ? "eval" : command, all);
  // A recipe has defaults of its own.
  const loraDefaults = command === "train" && !recipe ? await loraDefaultsOf(config, layers) : {};
  const job = { command, config: { ...config, ...loraDefaults }, recipe, loraDefaults };
  return { ...job, notices: isMultiRun ? notices : [...notices, ...more] };
}

export function runJob({ command, config, recipe, loraDefaults }: Job, hooks: RunHooks): Promise<unknown> {
  if (recipe) return runRecipe({ command, config, recipe }, hooks);
  return command === "eval" ? evaluateModel(config, hooks) : runTraining(config, hooks, loraDefaults);
}

let importing: string | undefined;

/** A recipe's file that also called the recipe would start it again in every rank. */
export function checkNotImporting(): void {
  if (importing) throw badOption("it starts a run when it is imported. Call the recipe from another file");
}

/** The recipe that a file exports: the one named `name`, or else its default or only one. */
export async function loadRecipe(file: string, name?: string): Promise<RecipeDefinition> {
  const refusal = (reason: string) => badOption(`The recipe file ${file} ${reason}.`);
  if (!existsSync(file)) throw refusal(`does not exist (looked for ${resolve(file)})`);
  if (!USER_FILE_EXTENSIONS.includes(parse(file).ext)) throw refusal("must be a .js, .mjs or .ts file");
  importing = file;
  const exported = await importUserFile(resolve(file))
    .catch((error) => Promise.reject(refusal(messageOf(error))))
    .finally(() => {
      importing = undefined;
    });
  const definitionOf = (value: unknown) => {
    const definition: unknown = typeof value === "function" && Reflect.get(value, "definition");
    const isWanted = isRecord(definition) && typeof definition.name === "string" && (!name || definition.name === name);
    return isWanted ? [definition as unknown as RecipeDefinition] : [];
  };
  const [preferred] = definitionOf(exported.default);
  const [only, ...others] = new Set(Object.values(exported).flatMap(definitionOf));
  if (preferred) return preferred;
  if (only && others.length === 0) return only;
  if (name) throw refusal(`does not export the recipe ${name}`);
  throw refusal("has no recipe as its default export; write: export default defineRecipe({ name, run })");
}
