// A training run from start to end: check everything, load, loop, save the model.
import type { WorkPlan } from "../../bindings/types.js";
import { type Checkpoint, restoreCheckpoint, saveCheckpoint } from "../checkpoint/checkpoint.js";
import { OutputFolder } from "../checkpoint/output-folder.js";
import type { Progress } from "../checkpoint/state.js";
import { type RunConfig, runConfigJson } from "../config/index.js";
import { fingerprintOf } from "../model/folder.js";
import { saveModel } from "../model/save.js";
import { algorithmFor } from "../objective/algorithms.js";
import { Engine } from "../policy/engine.js";
import { CohortError } from "../shared/errors.js";
import type { RunHooks } from "./events.js";
import { type Inputs, openInputs, planFor, Resources, summarize } from "./inputs.js";
import { TrainingLoop } from "./loop.js";
import { checkDiskSpace, checkResume, findCheckpoint, resumeParts } from "./resume.js";
import { firstProgress } from "./step.js";
import { Timeline } from "./timeline.js";

export interface TrainResult {
  /** Holds the trained model. */
  outputDir: string;
  /** Optimizer steps done, those before a resume included. */
  step: number;
  /** The last line that this call wrote to metrics.jsonl; empty if it wrote none. */
  metrics: Record<string, number>;
}

const PLAN_OPTIONS = ["gradient_checkpointing", "max_tokens_per_pass", "max_decode_rows"] as const;

/** The saved plan gives the same rounding, and so the same weights. It gives way to new options or to less memory. */
function resumedPlan(config: RunConfig, { state }: Checkpoint, fresh: WorkPlan): WorkPlan {
  const saved: Record<string, unknown> = JSON.parse(state.config);
  const sameOptions = PLAN_OPTIONS.every((name) => saved[name] === config[name]);
  const fits = state.plan.passTokens <= fresh.passTokens && (state.plan.recompute || !fresh.recompute);
  return sameOptions && fits
    ? { ...state.plan, cacheTokens: Math.min(state.plan.cacheTokens, fresh.cacheTokens) }
    : fresh;
}

async function loadWeights(
  config: RunConfig,
  engine: Engine,
  { model }: Inputs,
  checkpoint: Checkpoint | undefined,
): Promise<void> {
  if (config.beta !== 0) await engine.read("reference", model.regions);
  await (checkpoint
    ? restoreCheckpoint(checkpoint, engine, resumeParts(config))
    : engine.read("weights", model.regions));
}

export async function runTraining(config: RunConfig, hooks: RunHooks): Promise<TrainResult> {
  const { emit, signal } = hooks;
  const output = new OutputFolder(config.output_dir);
  const checkpoint = await findCheckpoint(config, output, emit);
  await using resources = new Resources();
  const inputs = await openInputs(config, true, resources, hooks);
  const { model, tokenizer, scorer, hardware, data, evalData } = inputs;
  const timeline = new Timeline(config, data.prompts.length, data.dataset.name);
  const fingerprints = { data: data.dataset.fingerprint, rows: data.prompts.length, model: await fingerprintOf(model) };

  const finishedStep = config.resume_from_checkpoint === true ? await output.finishedStep() : undefined;
  if (finishedStep !== undefined && finishedStep >= timeline.totalSteps) {
    emit({ type: "notice", message: `The run in ${output.path} has already finished, at step ${finishedStep}.` });
    return { outputDir: output.path, step: finishedStep, metrics: {} };
  }
  if (finishedStep !== undefined && finishedStep !== checkpoint?.state.progress.step) {
    const advice = "To train on from it, give that folder as --model, with a new --output-dir.";
    throw new CohortError(
      "BAD_CHECKPOINT",
      `${output.path} holds a model of step ${finishedStep}, but no checkpoint of that step. ${advice}`,
    );
  }
  if (checkpoint) await checkResume(checkpoint, config, model, fingerprints);
  const first = checkpoint?.state.progress ?? firstProgress(config);
  const freshPlan = planFor(config, inputs, true);
  const plan = checkpoint ? resumedPlan(config, checkpoint, freshPlan) : freshPlan;
  await checkDiskSpace(config, output, timeline, first.step, model.parameters);

  emit({ type: "activity", activity: "loading the model" });
  const engine = resources.hold(await Engine.open(model, tokenizer, plan, hardware.threads));
  await loadWeights(config, engine, inputs, checkpoint);
  const runConfig = runConfigJson(config);
  const aside = await output.begin(first.step, runConfig);
  if (aside) emit({ type: "notice", message: `Checkpoints after step ${first.step} were moved to ${aside}.` });
  const training = { firstStep: first.step, totalSteps: timeline.totalSteps, resumedFrom: checkpoint?.folder };
  emit({ type: "start", summary: { ...summarize(config, inputs, engine.kernels, plan), training } });

  async function save(progress: Progress): Promise<void> {
    emit({ type: "activity", activity: "saving a checkpoint" });
    const folder = output.checkpoint(progress.step);
    const parts = config.save_only_model ? [] : resumeParts(config);
    await saveCheckpoint(folder, engine, parts, { progress, config: runConfig, fingerprints, plan });
    if (config.save_total_limit !== null) await output.keepNewestCheckpoints(config.save_total_limit);
    emit({ type: "saved", what: "checkpoint", folder });
  }
  const context = { config, engine, scorer, signal, emit, output, timeline, algorithm: algorithmFor(config) };
  const loop = new TrainingLoop(
    { ...context, prompts: data.prompts, evalPrompts: evalData?.prompts, saveCheckpoint: save },
    first,
    (await output.checkpointSteps()).at(-1),
  );
  await loop.run();

  emit({ type: "activity", activity: "saving the model" });
  await saveModel(model, output.path, config.save_dtype, (regions) => engine.write("weights", regions));
  const step = Math.max(first.step, timeline.totalSteps);
  await output.markFinished(step);
  emit({ type: "saved", what: "model", folder: output.path });
  return { outputDir: output.path, step, metrics: loop.lastLine };
}
