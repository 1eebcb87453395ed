// Finds runs' folders, and reads what the page shows of each.
import { existsSync } from "node:fs";
import { readdir, stat } from "node:fs/promises";
import { dirname, join, resolve, sep } from "node:path";
import { badOption, codeOf, messageOf } from "../../common/errors.js";
import { parseObject } from "../../common/json.js";
import { readTextFile } from "../../common/text-file.js";
import { at, type Row } from "../../common/values.js";
import { isOptionName, options } from "../../config/schema.js";
import { EVALUATION, OutputFolder, RUN_CONFIG } from "../output-folder.js";
import { compareEvaluations, readEvaluation, type ScoredEvaluation } from "./evaluations.js";
import { readGroups } from "./groups.js";
import { readMetrics } from "./metrics.js";
import type { RunData } from "./types.js";

/** Shown in addition to the options that change the maths. */
const ALSO_SHOWN = new Set([
  ...["recipe", "model", "data", "eval_data", "algorithm", "reward", "reward_weights", "environment", "agent"],
  ...["max_steps", "num_train_epochs", "per_device_train_batch_size", "gradient_accumulation_steps"],
  ...["generation_batch_size", "lora_r", "lora_alpha", "dtype", "device", "processes", "zero_stage"],
]);

const isPlain = (value: unknown) => ["string", "number", "boolean"].includes(typeof value);
const withoutLogin = (text: string) => text.replace(/(\w:\/\/)(?:[^/\s]*@)?([^?\s]*)(?:\?\S*)?/g, "$1$2");

/** Reports get shared, so objects such as `environment_options`, which may hold anything, are never shown. */
function shownOptions(config: Row): RunData["options"] {
  return Object.entries(config).flatMap(([name, value]): RunData["options"] => {
    const values = [value].flat();
    const isShown = ALSO_SHOWN.has(name) || (isOptionName(name) && options[name].changesMaths);
    return isShown && values.length > 0 && values.every(isPlain) ? [[name, withoutLogin(values.join(", "))]] : [];
  });
}

/** Deep enough for the phases of a recipe's rounds. */
const SEARCH_DEPTH = 2;
const NOT_RUNS = /^(\.|checkpoint-|superseded-|node_modules$)/;
/** The size budget for the groups of all the runs together. */
const GROUP_CHARACTERS = 4_000_000;

export interface RunSource {
  folder: string;
  /** What only the run itself knows. */
  live?: Pick<RunData, "state" | "totalSteps">;
}

async function runsUnder(folder: string, depth: number): Promise<string[]> {
  const output = new OutputFolder(folder);
  if (existsSync(output.log("metrics")) || existsSync(output.log("completions"))) return [folder];
  const entries = depth > 0 ? await readdir(folder).catch(() => []) : [];
  const names = entries.filter((name) => !NOT_RUNS.test(name));
  const below: string[] = [];
  for (const name of names.sort(new Intl.Collator("en", { numeric: true }).compare))
    below.push(...(await runsUnder(join(folder, name), depth - 1)));
  return below.length === 0 && existsSync(join(folder, RUN_CONFIG)) ? [folder] : below;
}

/** Each path is a run's folder, one of its logs, or a folder of runs. */
export async function findRuns(paths: readonly string[]): Promise<string[]> {
  const found = new Map<string, string>();
  for (const path of paths) {
    const entry = await stat(path).catch((error) => {
      const reason = codeOf(error) === "ENOENT" ? "does not exist" : `cannot be read (${messageOf(error)})`;
      throw badOption(`${path} ${reason}. Give a run's output folder.`);
    });
    const isLog = entry.isFile() && /(^|\/)(metrics|completions)\.jsonl$/.test(path);
    const folders = await runsUnder(isLog ? dirname(path) : path, SEARCH_DEPTH);
    if (folders.length === 0) throw badOption(`${path} holds no metrics.jsonl. Give a run's output folder.`);
    for (const folder of folders) found.set(resolve(folder), folder);
  }
  return [...found.values()];
}

/** The shortest unique suffix of each path. */
function namesOf(folders: readonly string[]): string[] {
  const paths = folders.map((folder) => resolve(folder).split(sep));
  const endOf = (path: string[], length: number) => path.slice(-length).join("/");
  return paths.map((path) => {
    let length = 1;
    const isShared = () => paths.some((other) => other !== path && endOf(other, length) === endOf(path, length));
    while (length < path.length && isShared()) length++;
    return endOf(path, length);
  });
}

/** Empty if the file is absent or damaged. `holds` is for the note about a damaged one. */
async function readObject(folder: string, name: string, holds: string, notes: string[]): Promise<Row> {
  const path = join(folder, name);
  const object = await readTextFile(path).then(parseObject, () => undefined);
  if (!object && existsSync(path)) notes.push(`${name} cannot be read, so ${holds} are left out.`);
  return object ?? {};
}

async function readRun(
  { folder, live }: RunSource,
  name: string,
  room: number,
): Promise<RunData & { scored?: ScoredEvaluation }> {
  const output = new OutputFolder(folder);
  const notes: string[] = [];
  const config = await readObject(folder, RUN_CONFIG, "the options", notes);
  const isEvaluation = existsSync(join(folder, EVALUATION)) && !existsSync(output.log("metrics"));
  const isFinished = isEvaluation || (await output.finish()) !== undefined;
  const { state, totalSteps } = live ?? { state: isFinished ? "finished" : "unfinished", totalSteps: null };
  const metrics = existsSync(output.log("metrics"))
    ? await readMetrics(output.log("metrics"), config, state === "finished")
    : { step: 0, series: [], warnings: [], notes: [] };
  notes.push(...metrics.notes);

  const logs: RunData["logs"] = [];
  for (const [kind, path, share] of [
    [isEvaluation ? "evaluation" : "training", output.log("completions"), 0.75],
    ["evaluation", output.log("evalCompletions"), 0.25],
  ] as const) {
    if (!existsSync(path)) continue;
    const read = await readGroups(path, share * room);
    if (read.groups.length > 0) logs.push({ kind, groups: read.groups });
    notes.push(...read.notes);
  }
  const stated = isEvaluation ? await readObject(folder, EVALUATION, "some scores", notes) : undefined;
  const scored = stated && (await readEvaluation(stated, output.log("completions"), config));
  return { name, state, totalSteps, options: shownOptions(config), ...metrics, notes, logs, scored };
}

export async function readRuns(sources: readonly RunSource[]): Promise<RunData[]> {
  const names = namesOf(sources.map(({ folder }) => folder));
  const runs: RunData[] = [];
  let first: [name: string, evaluation: ScoredEvaluation] | undefined;
  for (const [index, source] of sources.entries()) {
    const { scored, ...run } = await readRun(source, at(names, index), GROUP_CHARACTERS / sources.length);
    runs.push(run);
    if (!scored) continue;
    const { differences = [], notes = [] } = first ? compareEvaluations(...first, scored) : {};
    run.evaluation = { scores: scored.scores, differences };
    run.notes.push(...notes);
    first ??= [run.name, scored];
  }
  return runs;
}
