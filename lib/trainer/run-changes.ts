// How a run differs from the one that it would resume.
import { isDeepStrictEqual } from "node:util";
import { usesReference } from "../algorithms/index.js";
import { HIDDEN, hideSecrets } from "../common/secrets.js";
import type { Row } from "../common/values.js";
import type { RunConfig } from "../config/schema.js";
import { DIGESTS } from "../config/withheld.js";
import { readAdapterConfig } from "../models/adapter-files.js";
import { haveSameSettings, type ModelFolder } from "../models/folder.js";
import { isAdapterFolder } from "../models/hub/model-files.js";
import { modelIn } from "../runs/checkpoint.js";
import { resumeNotices, trainingDifferences, valueDifferences } from "../runs/run-config.js";
import type { Fingerprints } from "../runs/state.js";

export interface ThisRun {
  config: RunConfig;
  /** The text of its run_config.json. */
  runConfig: string;
  model: ModelFolder;
  fingerprints: Fingerprints;
}

export interface EarlierRun {
  /** Holds its model, unless that has been removed. */
  folder: string | undefined;
  options: Row;
  /** A finished run of an earlier release has these only in its checkpoints. */
  fingerprints: Fingerprints | undefined;
}

/** These say how to start, or are compared by what they hold. */
const NO_CHANGE = [
  "output_dir",
  "resume_from_checkpoint",
  "dry_run",
  "eval_on_start",
  "data",
  "eval_data",
  "model",
  "environment_options",
  DIGESTS,
];

/** By the settings that came of the options, since several options, and a saved adapter, can decide each. */
export async function adapterDifferences(folder: string, { adapter }: ModelFolder): Promise<string[]> {
  if (isAdapterFolder(folder) !== (adapter !== undefined)) return ["only one of the two runs trains an adapter"];
  if (!adapter) return [];
  const { settings } = await readAdapterConfig(folder);
  return (["r", "alpha", "dropout", "bias", "rslora"] as const)
    .filter((name) => settings[name] !== adapter.settings[name])
    .map((name) => `the adapter's ${name} was ${settings[name]} and is now ${adapter.settings[name]}`);
}

function dataDifferences({ options, fingerprints: before }: EarlierRun, { runConfig, fingerprints: now }: ThisRun) {
  if (!before)
    return ["data", "model"].flatMap((name) => valueDifferences(name, options[name], JSON.parse(runConfig)[name]));
  if (before.data !== now.data || before.rows !== now.rows) return ["--data holds other rows"];
  const hasOtherPictures = before.code !== undefined && before.pictures !== now.pictures;
  return hasOtherPictures ? ["a picture or video that --data names has changed"] : [];
}

/** The changes that would make it another run. */
export async function differencesFrom(earlier: EarlierRun, run: ThisRun): Promise<string[]> {
  const { folder } = earlier;
  const { config, model } = run;
  const differences = [...trainingDifferences(earlier.options, config), ...dataDifferences(earlier, run)];
  if (folder === undefined) return differences;
  differences.push(...(await adapterDifferences(folder, model)));
  // Another adapter's tensors could not even be read.
  if (differences.length > 0 && (model.adapter || isAdapterFolder(folder))) return differences;
  const needsSameWeights = model.adapter || (usesReference(config) && !config.sync_ref_model);
  const saved = await modelIn({ folder }, model);
  const modulesOf = ({ adapter }: ModelFolder) => [adapter?.spec, adapter?.towerSpec];
  if (!isDeepStrictEqual(modulesOf(saved), modulesOf(model))) differences.push("the adapter is on other modules");
  if (!haveSameSettings(saved, model)) {
    differences.push("--model has another architecture, EOS or tokenizer");
  } else if (needsSameWeights && hasOtherWeights(earlier, run)) {
    const role = model.adapter ? "base of the adapter" : "reference of the KL penalty";
    differences.push(`--model, which is the ${role}, has other weights`);
  }
  return differences;
}

export function hasOtherWeights({ fingerprints }: EarlierRun, run: ThisRun): boolean {
  return fingerprints !== undefined && fingerprints.model !== run.fingerprints.model;
}

/** The changes that a user may mean to make, and what cannot be compared. A sentence for each. */
export function lesserChanges(earlier: EarlierRun, run: ThisRun): string[] {
  const [before, now] = [earlier.fingerprints, run.fingerprints];
  const [saved, given] = [hideSecrets(earlier.options), JSON.parse(run.runConfig) as Row];
  const changes = Object.keys(given)
    .filter((name) => name in saved && !NO_CHANGE.includes(name) && !JSON.stringify(saved[name]).includes(HIDDEN))
    .flatMap((name) => valueDifferences(name, saved[name], given[name]));
  if (hasOtherWeights(earlier, run)) changes.push("--model has other weights, which are not used");
  if (before?.code) {
    if (before.evalData !== now.evalData) changes.push("the rows to evaluate on are others");
    for (const [name, hash] of Object.entries(now.code ?? {}))
      if (before.code[name] !== hash) changes.push(`the ${name} has changed`);
  } else changes.push(...valueDifferences("eval_data", saved.eval_data, given.eval_data));
  const unknown = [
    !before && "rows",
    now.pictures && "pictures",
    Object.keys(now.code ?? {}).length > 0 && "code",
  ].filter(Boolean);
  return [
    ...(changes.length > 0 ? [`Since the run was saved: ${changes.join("; ")}.`] : []),
    ...(!before?.code && unknown.length > 0
      ? [`The run was saved with no hash of its ${unknown.join(" or ")}, so a change there would not show.`]
      : []),
    ...resumeNotices(earlier.options, run.config),
  ];
}
