// Runs a recipe on one rank, and implements the context that the recipe is given.

import { existsSync } from "node:fs";
import { mkdir, rm } from "node:fs/promises";
import { dirname, join } from "node:path";
import { Renderer } from "../chat/renderer.js";
import { badOption } from "../common/errors.js";
import { jsonText, writeSynced } from "../common/files.js";
import { Resources } from "../common/resources.js";
import type { Row } from "../common/values.js";
import { mergeLayers } from "../config/layers.js";
import { hardwareOptions } from "../config/options/hardware.js";
import { loraOptions } from "../config/options/lora.js";
import { isOptionName, type OptionName, type RunConfig } from "../config/schema.js";
import type { TrainOptions } from "../config/train-options.js";
import type { Dataset } from "../data/dataset.js";
import { openListedRows } from "../data/object-rows.js";
import type { World } from "../distributed/world.js";
import { openTokenizer } from "../models/chat-setup.js";
import { type DownloadProgress, resolveModel } from "../models/hub/resolve.js";
import { openModel } from "../models/open.js";
import { planWork } from "../policy/planner.js";
import type { DryRun, RunEvent } from "../runs/events.js";
import { OutputFolder } from "../runs/output-folder.js";
import { modelRequestOf, resolveConfig } from "./config.js";
import { dryRun } from "./dry-run.js";
import type { RunHooks } from "./hooks.js";
import { jobFor, openInputs, worldFor } from "./inputs.js";
import { owningFolder, uploading } from "./lifecycle.js";
import { PhaseFolder } from "./phase-folder.js";
import { coreLayers, type RecipeCall } from "./recipe-options.js";
import type { RecipeContext, RecipeRow, RecipeRun } from "./recipe-types.js";
import { dataName, rowsIn } from "./recipe-utils.js";
import { checkOutput } from "./resume.js";
import { evaluateModel, runTraining, type TrainResult } from "./run.js";
import { openSplit } from "./run-data.js";
import { Timeline } from "./timeline.js";

/** The options that a phase inherits from the main run: the model, the hardware and the batch size. */
const INHERITED = [
  ...Object.keys({ ...hardwareOptions, ...loraOptions }).filter((name) => name !== "merge_lora"),
  ...["model", "model_revision", "chat_template_kwargs", "seed", "logging_steps", "processes", "zero_stage", "offload"],
  ...["chat_template_path", "eos_token"],
  ...["per_device_train_batch_size", "gradient_accumulation_steps", "save_strategy", "save_only_model"],
] as OptionName[];

interface RecipeJob {
  command: "train" | "eval";
  config: RunConfig;
  recipe: RecipeCall;
}

/** Unwinds a recipe's dry run at the first call that would load the main run's weights or write a file. */
class DryRunEnd extends Error {
  constructor(readonly found?: DryRun) {
    super("The dry run ends here.");
  }
}

/** An evaluation may be asked for as one .json file. Its other files then go in a folder beside it. */
function outputOf({ command, config: { output_dir: path } }: RecipeJob): { folder: string; reportFile: string } {
  if (command !== "eval" || !/\.json$/i.test(path)) return { folder: path, reportFile: join(path, "evaluation.json") };
  return { folder: `${path.slice(0, -".json".length)}_files`, reportFile: path };
}

/** Keeps the runs of a multi-run recipe from repeating each other's notices. */
function withNoticesOnce(hooks: RunHooks): RunHooks {
  const given = new Set<string>();
  function emit(event: RunEvent): void {
    if (event.type === "notice" && given.has(event.message)) return;
    if (event.type === "notice" && !event.message.startsWith("Step ")) given.add(event.message);
    hooks.emit(event);
  }
  return { ...hooks, emit };
}

export function recipeContext(job: RecipeJob, world: World, hooks: RunHooks): RecipeContext {
  const { command, config, recipe } = job;
  const { name, phases = [], multiRun, readsData, needsVision, counters } = recipe.definition;
  const { folder, reportFile } = outputOf(job);
  const notice = (message: string) => hooks.emit({ type: "notice", message });
  const print = (text: string) => hooks.emit({ type: "breakdown", text });
  const once = <Result>(work: () => Promise<Result>) => world.onRankZero(work);
  const onProgress = (progress: DownloadProgress) => hooks.emit({ type: "download", ...progress });
  let hasEvaluated = false;

  function datasetOf(source: RunConfig["data"] | null, rows: readonly RecipeRow[]): Dataset {
    if (config.test_split_size !== null) throw badOption(`test_split_size is not an option of the recipe ${name}`);
    const path = dataName(source);
    const dataset = openListedRows(
      rows.map(({ row }) => row),
      path,
      rows.map(({ where }) => where),
    );
    const home = readsData === "folder" ? path : dirname(path);
    const folders = new Map(rows.map(({ row, folder }) => [row, folder]));
    return { ...dataset, folder: home, folderOf: (row) => folders.get(row) ?? home };
  }

  function hooksFor(
    run: RunConfig,
    { model, data, evalData, rewards, onStep }: RecipeRun,
    emit = hooks.emit,
  ): RunHooks {
    const inputs = {
      // Each run of a multi-run recipe is an ordinary run, whose run_config.json names no recipe.
      settings: multiRun ? {} : { recipe: name, ...recipe.options },
      phases,
      data: data && datasetOf(run.data, data),
      evalData: evalData && datasetOf(run.eval_data, evalData),
    };
    return { ...hooks, emit, recipe: { ...inputs, model, rewards, needsVision, counters, onStep } };
  }

  /** The options for a run, unless this is a dry run, which ends here. */
  async function configOf(run: RecipeRun): Promise<RunConfig> {
    const chosen = run.config ?? config;
    if (!config.dry_run) return chosen;
    throw new DryRunEnd(await dryRun({ ...chosen, output_dir: folder }, command === "train", hooksFor(chosen, run)));
  }

  async function check(run: RecipeRun = {}): Promise<void> {
    const checked = await configOf(run);
    await using resources = new Resources();
    const quiet = hooksFor(checked, run, (event) => void (event.type !== "notice" && hooks.emit(event)));
    const inputs = await openInputs(checked, true, worldFor(checked, true, hooks), resources, quiet);
    new Timeline(checked, inputs.task.data.length, inputs.dataset.name);
    planWork(jobFor(checked, inputs, true));
  }

  async function trainPhase(phase: string, options: Row): Promise<TrainResult> {
    if (!phases.includes(phase)) throw badOption(`The recipe ${name} must list "${phase}" in its phases.`);
    const own = new PhaseFolder(join(folder, phase));
    // The main run's checkpoints depend on the phase as it was trained, whatever the options say now.
    const isSettled = async () =>
      (await new OutputFolder(folder).checkpointSteps()).length > 0 && (await own.finishedStep()) !== undefined;
    if (await once(isSettled)) return once(() => own.result(own.path));
    const inherited = Object.fromEntries(INHERITED.map((option) => [option, config[option]]));
    const fixed = {
      output_dir: own.path,
      resume_from_checkpoint: config.resume_from_checkpoint !== false,
      dry_run: config.dry_run,
    };
    const { config: run } = resolveConfig("train", [
      { source: phase, values: fixed },
      { source: phase, values: options },
      { source: phase, values: { ...inherited, save_total_limit: 1 } },
    ]);
    // A revision or an adapter belongs to the user's model, and not to the output of an earlier phase.
    if (run.model !== config.model) {
      if (run.model_revision === config.model_revision) run.model_revision = null;
      if (run.lora_adapter === config.lora_adapter) run.lora_adapter = null;
    }
    const result = await runTraining(run, hooks);
    // A dry run trains nothing, so later runs are checked against the model that this one starts from.
    return config.dry_run ? { ...result, outputDir: run.model } : result;
  }

  /** One run of a multi-run recipe. It is skipped if its model exists, and otherwise resumed. */
  async function trainOneOfMany(given: RunConfig, run: RecipeRun): Promise<TrainResult> {
    const own = new PhaseFolder(given.output_dir);
    // Between runs there is no training loop to notice a stop signal.
    await world.gatherOrStop(undefined);
    if (await once(() => own.hasModel())) notice(`${own.model} is there already, so its phase is skipped.`);
    else {
      if (!(await once(() => own.isTrained()))) {
        const weights = await once(() => own.weightsToStartFrom());
        if (weights) notice(`${weights} has no optimizer state, so its phase starts over from those weights.`);
        const resumed = {
          ...given,
          resume_from_checkpoint: true,
          ...(weights && { model: weights, model_revision: null }),
        };
        const emit = (event: RunEvent) =>
          hooks.emit(event.type === "saved" && event.folder === own.path ? { ...event, folder: own.model } : event);
        await run.onStart?.(await once(() => own.stepsDone()));
        await runTraining(resumed, hooksFor(resumed, run, emit));
      }
      await once(() => own.collectModel());
    }
    return once(() => own.result(own.model));
  }

  async function train(run: RecipeRun = {}): Promise<TrainResult> {
    const trained = await configOf(run);
    return multiRun ? trainOneOfMany(trained, run) : runTraining(trained, hooksFor(trained, run));
  }

  /** The first evaluation of the eval command keeps its files. Any other runs in a scratch folder. */
  async function evaluate(run: RecipeRun = {}): Promise<Record<string, number>> {
    const given = await configOf(run);
    const keepsFiles = command === "eval" && !multiRun && !hasEvaluated;
    hasEvaluated = true;
    let metrics: Record<string, number> = {};
    function emit(event: RunEvent): void {
      if (event.type === "evaluated") for (const record of event.records) run.onCompletion?.(record);
      else if (event.type === "evaluation") metrics = event.metrics;
      else if (keepsFiles ? event.type !== "saved" : ["notice", "activity", "download"].includes(event.type))
        hooks.emit(event);
    }
    const output = keepsFiles ? folder : join(folder, ".sampling");
    const evaluated = { ...given, output_dir: output, data: run.data ? given.data : (given.eval_data ?? given.data) };
    const clear = async () => void (keepsFiles || (await rm(output, { recursive: true, force: true })));
    await world.gatherOrStop(undefined);
    await once(clear);
    try {
      await evaluateModel(evaluated, hooksFor(evaluated, run, emit));
    } finally {
      if (world.isRankZero) await clear();
    }
    return metrics;
  }

  async function report<Evaluation extends object>(evaluation: Evaluation): Promise<Evaluation> {
    if (config.dry_run) {
      print("A dry run: the options and the rows are good, and nothing is written.");
      throw new DryRunEnd();
    }
    await once(async () => {
      await mkdir(folder, { recursive: true });
      await writeSynced(reportFile, jsonText({ format_version: 1, ...evaluation }));
    });
    hooks.emit({ type: "saved", what: "evaluation", folder: folder === config.output_dir ? folder : reportFile });
    return evaluation;
  }

  async function inspectModel(run = config): ReturnType<RecipeContext["inspectModel"]> {
    const [request, options] = [modelRequestOf(run), { onProgress, signal: hooks.signal }];
    const { model, tokenizer } = await openTokenizer(await openModel(request, options), run, options);
    const renderer = new Renderer(tokenizer, { variables: run.chat_template_kwargs });
    return {
      folder: await resolveModel(run.model, { ...options, revision: request.revision }),
      contextLength: model.spec.context,
      countTokens: async (prompt) => (await renderer.prompt(prompt).encode()).length,
    };
  }

  async function readRows(option: "data" | "eval_data" = "data"): Promise<RecipeRow[]> {
    if (config[option] === null) return [];
    const role = option === "eval_data" ? "held out" : command === "train" ? "train" : "evaluated";
    return rowsIn(await openSplit(config, role, { notice, onProgress, signal: hooks.signal }));
  }

  function configure(overrides: TrainOptions<object>): RunConfig {
    // The launcher may have set these two, so the user's layers can lack them.
    const { processes, resume_from_checkpoint } = config;
    return resolveConfig(command, [
      { source: `the recipe ${name}`, values: overrides },
      { source: "the launcher", values: { processes, resume_from_checkpoint } },
      ...coreLayers(recipe, command),
    ]).config;
  }

  const { options, sources } = recipe;
  const set = [...mergeLayers(sources.map(({ core }) => core)).settings.keys()].filter(isOptionName);
  return {
    ...{ config, options, folder, sources },
    given: Object.fromEntries(set.map((option) => [option, config[option]])),
    ...{ notice, print, once, configure, readRows, inspectModel, check, trainPhase, train, evaluate, report },
  };
}

/** Refuses the output folder now, rather than after a phase has been trained. */
async function checkFolder(job: RecipeJob): Promise<void> {
  const { folder, reportFile } = outputOf(job);
  const { config, recipe } = job;
  if (job.command === "eval") {
    await new OutputFolder(folder).check(false, "Choose another folder");
    if (existsSync(reportFile)) throw badOption(`${reportFile} exists already. Choose another file.`);
  } else if (!recipe.definition.multiRun) {
    const reserved = config.resume_from_checkpoint === false ? [] : recipe.definition.phases;
    await checkOutput(config, new OutputFolder(folder, reserved));
  }
}

export async function runRecipe(job: RecipeJob, given: RunHooks): Promise<unknown> {
  const { command, config, recipe } = job;
  const { definition } = recipe;
  const outer = definition.multiRun ? withNoticesOnce(given) : given;
  const world = worldFor(config, false, outer);
  async function run(hooks: RunHooks): Promise<unknown> {
    await world.onRankZero(() => checkFolder(job));
    const context = recipeContext(job, world, hooks);
    return command === "eval" ? definition.evaluate?.(context) : definition.run(context);
  }
  if (config.dry_run)
    return run(outer).catch((error) => (error instanceof DryRunEnd ? { dryRun: error.found } : Promise.reject(error)));
  return owningFolder(outputOf(job).folder, world, outer, (owning) => {
    // A recipe may have a dry_run option of its own, which writes files but must not upload them.
    if (command === "eval" || recipe.options.dry_run) return run(owning);
    return uploading(definition.multiRun ? { ...config, resume_from_checkpoint: true } : config, world, owning, run);
  });
}
