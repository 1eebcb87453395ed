// A run from start to end: check everything, load, train or evaluate, and save.

import { existsSync } from "node:fs";
import { join } from "node:path";
import { CohortError } from "../common/errors.js";
import { jsonText, writeSynced } from "../common/files.js";
import { Resources } from "../common/resources.js";
import { HAS_CHATS } from "../config/layers.js";
import type { RunConfig } from "../config/schema.js";
import type { World } from "../distributed/world.js";
import { fitOf } from "../policy/memory-fit.js";
import { slowPlanNotices } from "../policy/plan-advice.js";
import { planWork } from "../policy/planner.js";
import {
  modelIn,
  openCheckpoint,
  openVerifiedCheckpoint,
  restoreCheckpoint,
  STATE_FILE,
  saveTensors,
} from "../runs/checkpoint.js";
import type { DryRun } from "../runs/events.js";
import { type BestCheckpoint, EVALUATION, OutputFolder } from "../runs/output-folder.js";
import { runConfigJson } from "../runs/run-config.js";
import { encodeState, type Progress } from "../runs/state.js";
import { dryRun } from "./dry-run.js";
import { evaluate } from "./evaluation.js";
import { fingerprintsOf } from "./fingerprints.js";
import type { RunHooks } from "./hooks.js";
import { jobFor, openInputs, openSession, summarize, worldFor } from "./inputs.js";
import { observed, owningFolder, uploading } from "./lifecycle.js";
import { firstProgress, TrainingLoop } from "./loop.js";
import { asBegun, type LoraDefaults } from "./lora-defaults.js";
import { withProfile } from "./profiler.js";
import {
  alreadyFinished,
  checkDiskSpace,
  checkFinished,
  checkResume,
  earlierOptions,
  findCheckpoint,
  resumedPlan,
  resumeParts,
} from "./resume.js";
import { Selection } from "./selection.js";
import { Timeline } from "./timeline.js";

export interface TrainResult {
  /** Holds the trained model. */
  outputDir: string;
  /** Optimizer steps done, those before a resume included. */
  step: number;
  /** The last line of metrics.jsonl; empty if the run has logged none. */
  metrics: Record<string, number>;
  /** In a run that compares its evaluations. With `load_best_model_at_end`, the model is of this step. */
  best?: BestCheckpoint;
  /** Only from a dry run, which does no step and writes nothing. */
  dryRun?: DryRun;
}

export async function runTraining(config: RunConfig, hooks: RunHooks, defaults?: LoraDefaults): Promise<TrainResult> {
  const world = worldFor(config, true, hooks);
  if (config.dry_run)
    return { outputDir: config.output_dir, step: 0, metrics: {}, dryRun: await dryRun(config, true, hooks) };
  return owningFolder(config.output_dir, world, hooks, (owning) =>
    uploading(config, world, owning, (outer) =>
      observed(config, world, outer, (inner) => trainAs(world, config, defaults, inner)),
    ),
  );
}

/** Of the finished run in the folder. */
export async function resultIn(output: OutputFolder): Promise<TrainResult> {
  const { step = 0, best } = (await output.finish()) ?? {};
  return { outputDir: output.path, step, metrics: await output.lastMetrics(), ...(best && { best }) };
}

async function trainAs(
  world: World,
  asked: RunConfig,
  defaults: LoraDefaults | undefined,
  hooks: RunHooks,
): Promise<TrainResult> {
  const { emit } = hooks;
  const output = new OutputFolder(asked.output_dir, hooks.recipe?.phases);
  const resumeFolder = await world.onRankZero(() => findCheckpoint(asked, output, emit));
  const checkpoint = resumeFolder === undefined ? undefined : await openCheckpoint(resumeFolder);
  const config = asBegun(asked, defaults, await world.onRankZero(() => earlierOptions(output, checkpoint)));
  await using resources = new Resources();
  const inputs = await openInputs(config, true, world, resources, hooks);
  const { model: base, dataset, task } = inputs;
  const timeline = new Timeline(config, task.data.length, dataset.name);
  const fingerprints = await fingerprintsOf(config, inputs, world.comm, hooks.signal);
  const hasChats = !config.chat && task.data.endOfTurn !== undefined;
  const runConfig = runConfigJson(config, { ...hooks.recipe?.settings, ...(hasChats && { [HAS_CHATS]: true }) });
  const run = { config, runConfig, model: base, fingerprints };
  const notify = (messages: string[]) => {
    for (const message of messages) emit({ type: "notice", message });
  };

  const finishedStep = await world.onRankZero(() => alreadyFinished(config, output, timeline, checkpoint));
  if (finishedStep !== undefined) {
    notify(await world.onRankZero(() => checkFinished(output, checkpoint, run)));
    notify([`The run in ${output.path} has already finished, at step ${finishedStep}.`]);
    return world.onRankZero(() => resultIn(output));
  }
  if (checkpoint) notify(await checkResume(checkpoint, run));
  const first = checkpoint?.state.progress ?? firstProgress(config, task);
  const job = jobFor(config, inputs, true);
  const plan = checkpoint ? resumedPlan(job, checkpoint) : planWork(job);
  notify(slowPlanNotices(job, plan));
  await world.onRankZero(() => checkDiskSpace(config, output, timeline, first.step, base));

  const saved = checkpoint && (await modelIn(checkpoint, base));
  const session = await openSession(config, inputs, { plan, trains: true, saved }, resources, hooks);
  const { policy } = session;
  if (checkpoint) await restoreCheckpoint(checkpoint, base, policy.read, resumeParts(config));
  Object.assign(policy, { updates: first.updates, skippedUpdates: first.skippedUpdates });
  const memory = await policy.reserve();
  const savedStep = await world.onRankZero(async () => {
    const aside = await output.begin(first.step, runConfig, first.unfinishedLine !== null);
    if (aside) emit({ type: "notice", message: `Checkpoints after step ${first.step} were moved to ${aside}.` });
    const planned = { plan, estimated_peak: Math.ceil(fitOf(job, plan).needs.device) };
    await writeSynced(join(output.path, "memory.json"), jsonText({ format_version: 1, ...memory, ...planned }));
    return (await output.checkpointSteps()).at(-1);
  });
  const training = { firstStep: first.step, totalSteps: timeline.totalSteps, resumedFrom: resumeFolder, memory };
  emit({ type: "start", summary: { ...summarize(session), training } });
  const selection = await Selection.open({ config, world, task, emit }, output);

  async function save(progress: Progress, emit: RunHooks["emit"]): Promise<void> {
    emit({ type: "activity", activity: "saving a checkpoint" });
    const folder = output.checkpoint(progress.step);
    const parts = config.save_only_model ? [] : resumeParts(config);
    await policy.writing(async (write) => {
      await output.syncLogs();
      const state = { progress, config: runConfig, fingerprints, plan: policy.plan };
      await saveTensors(folder, base, write, parts, (listing) => [STATE_FILE, encodeState({ ...state, ...listing })]);
      if (config.save_total_limit !== null)
        await output.keepNewestCheckpoints(config.save_total_limit, selection?.best?.step);
    });
    emit({ type: "saved", what: "checkpoint", folder });
  }
  const last = await withProfile(session, emit, (profiled) => {
    const saveCheckpoint = (progress: Progress) => save(progress, profiled.emit);
    const context = {
      ...session,
      ...profiled,
      timeline,
      output,
      onStep: hooks.recipe?.onStep,
      selection,
      saveCheckpoint,
    };
    return new TrainingLoop(context, first, savedStep).run();
  });

  const { step } = last;
  const isStopped = step < timeline.totalSteps || Boolean(last.isStopped);
  selection?.conclude(isStopped && !last.isStopped);
  const best = selection?.best;
  const modelStep = config.load_best_model_at_end && best ? best.step : step;
  emit({ type: "activity", activity: "saving the model" });
  if (modelStep !== step) {
    const folder = await world.onRankZero(
      async () => (await openVerifiedCheckpoint(output.checkpoint(modelStep))).folder,
    );
    await policy.engine.load(config.seed, await modelIn({ folder }, base));
  }
  const { merged } = output;
  await policy.save(output.path, { dtype: config.save_dtype });
  if (config.merge_lora) await policy.save(merged, { dtype: config.save_dtype, merged: true });
  await world.onRankZero(() => output.markFinished({ step, modelStep, best, isStopped, fingerprints }));
  emit({ type: "saved", what: base.adapter ? "adapter" : "model", folder: output.path });
  if (config.merge_lora) emit({ type: "saved", what: "merged model", folder: merged });
  else if (existsSync(merged))
    emit({ type: "notice", message: `${merged} is from an earlier step; --merge-lora writes it again.` });
  return world.onRankZero(() => resultIn(output));
}

/** The eval command: one evaluation of a model, with no training. */
export async function evaluateModel(config: RunConfig, hooks: RunHooks): Promise<void> {
  if (config.dry_run) return void (await dryRun(config, false, hooks));
  const world = worldFor(config, false, hooks);
  return owningFolder(config.output_dir, world, hooks, (owning) => evaluateAs(world, config, owning));
}

async function evaluateAs(world: World, config: RunConfig, hooks: RunHooks): Promise<void> {
  const { emit } = hooks;
  const output = new OutputFolder(config.output_dir);
  await world.onRankZero(() => output.check(false, "Choose another folder"));
  await using resources = new Resources();
  const inputs = await openInputs(config, false, world, resources, hooks);
  const job = jobFor(config, inputs, false);
  const plan = planWork(job);
  for (const message of slowPlanNotices(job, plan)) emit({ type: "notice", message });

  const session = await openSession(config, inputs, { plan, trains: false }, resources, hooks);
  await world.onRankZero(() => output.begin(0, runConfigJson(config, hooks.recipe?.settings)));
  const summary = summarize(session);
  emit({ type: "start", summary });

  const metrics = await withProfile(session, emit, (profiled) =>
    evaluate({ ...session, ...profiled }, "data", 0, output.log("completions")),
  );
  const sizes = { rows: summary.data.rows, num_generations: config.num_generations_eval };
  await world.onRankZero(() =>
    writeSynced(
      join(output.path, EVALUATION),
      jsonText({ format_version: 1, model: config.model, ...sizes, ...metrics }),
    ),
  );
  emit({ type: "saved", what: "evaluation", folder: output.path });
  const broken = summary.rewards.find(
    (name) => metrics[`rewards/${name}/failures`] === sizes.rows * sizes.num_generations,
  );
  if (broken) throw new CohortError("RUN_FAILED", `Every call of reward ${broken} failed.`);
}
