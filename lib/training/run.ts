// A training run from start to end: check everything, load, loop, save the model.

import { join } from "node:path";
import type { WorkPlan } from "../../bindings/types.js";
import { type Checkpoint, openCheckpoint, restoreCheckpoint, saveCheckpoint } from "../checkpoint/checkpoint.js";
import { OutputFolder } from "../checkpoint/output-folder.js";
import type { Progress } from "../checkpoint/state.js";
import { type RunConfig, runConfigJson } from "../config/index.js";
import { fingerprintOf, type ModelFolder } from "../model/folder.js";
import { saveModel } from "../model/save.js";
import { algorithmFor } from "../objective/algorithms.js";
import { jsonText, writeSynced } from "../shared/files.js";
import { at } from "../shared/values.js";
import type { RunHooks } from "./events.js";
import { openInputs, planFor, Resources, summarize, teamFor } from "./inputs.js";
import { TrainingLoop } from "./loop.js";
import { withProfile } from "./profiler.js";
import { alreadyFinished, checkDiskSpace, checkResume, findCheckpoint, resumeParts } from "./resume.js";
import { firstProgress } from "./step.js";
import { TeamModel } from "./team-model.js";
import { Timeline } from "./timeline.js";

export interface TrainResult {
  /** Holds the trained model. */
  outputDir: string;
  /** Optimizer steps done, those before a resume included. */
  step: number;
  /** The last line that this call wrote to metrics.jsonl; empty if it wrote none. */
  metrics: Record<string, number>;
}

const PLAN_OPTIONS = [
  "gradient_checkpointing",
  "max_tokens_per_pass",
  "max_decode_rows",
  "reuse_activations",
  "processes",
  "sampler_processes",
  "offload",
] as const;

/** The saved plan gives the same rounding, and so the same weights. It gives way to new options or to less memory. */
function resumedPlan(config: RunConfig, { state }: Checkpoint, fresh: WorkPlan): WorkPlan {
  const saved: Record<string, unknown> = JSON.parse(state.config);
  const sameOptions =
    PLAN_OPTIONS.every((name) => (saved[name] ?? null) === config[name]) && state.plan.zeroStage === fresh.zeroStage;
  const fits = state.plan.passTokens <= fresh.passTokens && (state.plan.recompute || !fresh.recompute);
  return sameOptions && fits
    ? {
        ...state.plan,
        gatherForSampling: fresh.gatherForSampling,
        cacheTokens: Math.min(state.plan.cacheTokens, fresh.cacheTokens),
        // A plan that has no need to recompute has room for any number of layers' inputs that the saved one kept.
        keptTokens:
          state.plan.recompute === fresh.recompute
            ? Math.min(state.plan.keptTokens, fresh.keptTokens)
            : state.plan.keptTokens,
      }
    : fresh;
}

async function loadWeights(
  config: RunConfig,
  model: TeamModel,
  base: ModelFolder,
  checkpoint: Checkpoint | undefined,
): Promise<void> {
  if (config.beta !== 0) await model.read("reference", base.regions);
  if (!checkpoint) return model.read("weights", base.regions);
  return restoreCheckpoint(checkpoint, base, (part, regions) => model.read(part, regions), resumeParts(config));
}

export async function runTraining(config: RunConfig, hooks: RunHooks): Promise<TrainResult> {
  const { emit } = hooks;
  const team = teamFor(config, true, hooks);
  const output = new OutputFolder(config.output_dir);
  const resumeFolder = await team.fromLeader(() => findCheckpoint(config, output, emit));
  const checkpoint = resumeFolder === undefined ? undefined : await openCheckpoint(resumeFolder);
  await using resources = new Resources();
  const inputs = await openInputs(config, true, team, resources, hooks);
  const { model: base, scorer, hardware, data, evalData } = inputs;
  const timeline = new Timeline(config, data.prompts.length, data.dataset.name);
  const fingerprints = { data: data.dataset.fingerprint, rows: data.prompts.length, model: await fingerprintOf(base) };

  const finishedStep = await team.fromLeader(() => alreadyFinished(config, output, timeline, checkpoint));
  if (finishedStep !== undefined) {
    emit({ type: "notice", message: `The run in ${output.path} has already finished, at step ${finishedStep}.` });
    return { outputDir: output.path, step: finishedStep, metrics: {} };
  }
  if (checkpoint) await checkResume(checkpoint, config, base, fingerprints);
  const first = checkpoint?.state.progress ?? firstProgress(config);
  const freshPlan = planFor(config, inputs, true);
  const plan = checkpoint ? resumedPlan(config, checkpoint, freshPlan) : freshPlan;
  await team.fromLeader(() => checkDiskSpace(config, output, timeline, first.step, base.parameters));

  emit({ type: "activity", activity: "loading the model" });
  const model = resources.hold(await TeamModel.open(config, inputs, plan, true));
  const { engine } = model;
  await loadWeights(config, model, base, checkpoint);
  const memory = at(await model.reserve(), 0);
  const runConfig = runConfigJson(config);
  const savedStep = await team.fromLeader(async () => {
    const aside = await output.begin(first.step, runConfig, first.unfinishedLine !== null);
    if (aside) emit({ type: "notice", message: `Checkpoints after step ${first.step} were moved to ${aside}.` });
    await writeSynced(join(output.path, "memory.json"), jsonText({ format_version: 1, ...memory }));
    return (await output.checkpointSteps()).at(-1);
  });
  const training = { firstStep: first.step, totalSteps: timeline.totalSteps, resumedFrom: resumeFolder, memory };
  emit({ type: "start", summary: { ...summarize(config, inputs, engine.kernels, plan), training } });

  async function save(progress: Progress, emit: RunHooks["emit"]): Promise<void> {
    emit({ type: "activity", activity: "saving a checkpoint" });
    const folder = output.checkpoint(progress.step);
    const parts = config.save_only_model ? [] : resumeParts(config);
    await model.save(async (write) => {
      await saveCheckpoint(folder, base, write, parts, { progress, config: runConfig, fingerprints, plan });
      if (config.save_total_limit !== null) await output.keepNewestCheckpoints(config.save_total_limit);
    });
    emit({ type: "saved", what: "checkpoint", folder });
  }
  const samplerIsExact =
    hardware.dtype === "float32" && config.max_staleness === 0 && !config.vllm_importance_sampling_correction;
  const context = { config, team, model, engine, scorer, output, timeline, samplerIsExact };
  const metrics = await withProfile(context, emit, async (profiled) => {
    const loop = new TrainingLoop(
      {
        ...context,
        ...profiled,
        algorithm: algorithmFor(config),
        prompts: data.prompts,
        evalPrompts: evalData?.prompts,
        saveCheckpoint: (progress) => save(progress, profiled.emit),
      },
      first,
      savedStep,
    );
    await loop.run();
    return loop.lastLine;
  });

  emit({ type: "activity", activity: "saving the model" });
  const step = Math.max(first.step, timeline.totalSteps);
  await model.save(async (write) => {
    await saveModel(base, output.path, config.save_dtype, (regions) => write("weights", regions));
    await output.markFinished(step);
  });
  emit({ type: "saved", what: "model", folder: output.path });
  return { outputDir: output.path, step, metrics };
}
