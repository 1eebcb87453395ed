// Whether a run may start, or resume from a checkpoint, and whether there is room for what it will save.

import { existsSync } from "node:fs";
import { join, relative } from "node:path";
import { CohortError } from "../common/errors.js";
import { counted, formatBytes } from "../common/format.js";
import type { Row } from "../common/values.js";
import { ranksEvaluations } from "../config/derived.js";
import type { RunConfig } from "../config/schema.js";
import { type ModelShape, trainedPartOf } from "../models/folder.js";
import { isAdapterFolder, singleWeightsFile, weightsIndexFile } from "../models/hub/model-files.js";
import { BYTES_PER_ELEMENT } from "../models/safetensors.js";
import { STORED_TYPES } from "../models/save.js";
import { parametersIn } from "../models/tensor-names.js";
import type { Plan } from "../policy/memory-estimate.js";
import { refitted } from "../policy/memory-fit.js";
import { type Job, onGpu } from "../policy/memory-sizes.js";
import { planWork } from "../policy/planner.js";
import { type Checkpoint, hasPart, openVerifiedCheckpoint, type SavedPart } from "../runs/checkpoint.js";
import { type OutputFolder, RUN_CONFIG } from "../runs/output-folder.js";
import type { CheckpointState } from "../runs/state.js";
import type { RunHooks } from "./hooks.js";
import { differencesFrom, hasOtherWeights, lesserChanges, type ThisRun } from "./run-changes.js";
import type { Timeline } from "./timeline.js";

/** What a resume needs besides the weights. A reference that never moves is read from --model again. */
export function resumeParts(config: RunConfig): SavedPart[] {
  return ["firstMoments", "secondMoments", ...(config.sync_ref_model ? (["reference"] as const) : [])];
}

export function checkOutput(config: RunConfig, output: OutputFolder): Promise<void> {
  return output.check(
    config.resume_from_checkpoint !== false,
    "Add --resume-from-checkpoint to continue the run in it, or choose another folder",
  );
}

export async function findCheckpoint(
  config: RunConfig,
  output: OutputFolder,
  emit: RunHooks["emit"],
): Promise<string | undefined> {
  const wanted = config.resume_from_checkpoint;
  await checkOutput(config, output);
  if (typeof wanted === "string") {
    await output.checkCanResumeFrom(wanted);
    return (await openVerifiedCheckpoint(wanted)).folder;
  }
  const warn = (message: string) => emit({ type: "notice", message, isWarning: true });
  return wanted ? (await output.newestCheckpoint(warn))?.folder : undefined;
}

/** Those of the run that is resumed. A finished one may have no checkpoint. */
export async function earlierOptions(
  output: OutputFolder,
  checkpoint: Checkpoint | undefined,
): Promise<Row | undefined> {
  if (checkpoint) return JSON.parse(checkpoint.state.config);
  return (await output.finish()) && output.readRecord(RUN_CONFIG);
}

/** The last step of a run that has nothing left to do. Refuses to resume where that would overwrite a trained model. */
export async function alreadyFinished(
  config: RunConfig,
  output: OutputFolder,
  timeline: Timeline,
  checkpoint: Checkpoint | undefined,
): Promise<number | undefined> {
  const { step, isStopped } = (config.resume_from_checkpoint === true && (await output.finish())) || {};
  const isToMerge = config.merge_lora && !existsSync(output.merged);
  if (step === undefined || ((isStopped || step >= timeline.totalSteps) && !isToMerge)) return step;
  if (step === checkpoint?.state.progress.step) return undefined;
  const advice = "To train on from it, give that folder as --model, with a new --output-dir.";
  throw new CohortError(
    "BAD_CHECKPOINT",
    `${output.path} holds a model of step ${step}, but no checkpoint of that step. ${advice}`,
  );
}

/** Refuses to resume from a checkpoint of another run. Gives notices. */
export async function checkResume(checkpoint: Checkpoint, run: ThisRun): Promise<string[]> {
  const { folder, state } = checkpoint;
  const refusal = (reason: string) =>
    new CohortError(
      "BAD_CHECKPOINT",
      `Cannot resume from ${folder}: ${reason}. To start a new run from its weights, give it as --model.`,
    );
  const earlier = { folder, options: JSON.parse(state.config), fingerprints: state.fingerprints };
  const differences = await differencesFrom(earlier, run);
  if (differences.length > 0) throw refusal(differences.join("; "));
  if (!resumeParts(run.config).every((part) => hasPart(checkpoint, part))) {
    throw refusal("it was saved with --save-only-model and has no optimizer state");
  }
  return lesserChanges(earlier, run);
}

/** Refuses to pass off the finished run in the folder as this one. Gives notices. */
export async function checkFinished(
  output: OutputFolder,
  checkpoint: Checkpoint | undefined,
  run: ThisRun,
): Promise<string[]> {
  const finish = await output.finish();
  const options = (await output.readRecord(RUN_CONFIG)) ?? (checkpoint && JSON.parse(checkpoint.state.config));
  const hasModel =
    isAdapterFolder(output.path) ||
    [singleWeightsFile, weightsIndexFile].some((name) => existsSync(join(output.path, name)));
  const folder = hasModel ? output.path : checkpoint?.folder;
  const earlier = { folder, options, fingerprints: finish?.fingerprints ?? checkpoint?.state.fingerprints };
  const differences = options ? await differencesFrom(earlier, run) : [`its ${RUN_CONFIG} cannot be read`];
  const isOwnModel = existsSync(run.config.model) && !relative(output.path, run.config.model).startsWith("..");
  if (differences.length === 0 && hasOtherWeights(earlier, run) && !isOwnModel)
    differences.push("--model has other weights");
  if (differences.length === 0) return lesserChanges(earlier, run);
  throw new CohortError(
    "BAD_CHECKPOINT",
    `Cannot resume in ${output.path}, whose finished run is another: ${differences.join("; ")}. Choose a new --output-dir.`,
  );
}

export async function checkDiskSpace(
  config: RunConfig,
  output: OutputFolder,
  timeline: Timeline,
  stepsDone: number,
  model: ModelShape,
): Promise<void> {
  const whole = model.parameters + parametersIn(model.carried?.tensors ?? []);
  const parameters = model.adapter?.parameters ?? whole;
  const forResume = config.save_only_model ? 0 : resumeParts(config).length * trainedPartOf(model).parameters;
  // Any evaluation could be a new best, which is saved too.
  const savesBest = ranksEvaluations(config) && config.save_strategy !== "no";
  const interval = Math.min(
    timeline.interval(config.save_strategy, config.save_steps),
    timeline.interval(savesBest ? config.eval_strategy : "no", config.eval_steps),
  );
  const toSave = Math.ceil(timeline.totalSteps / interval) - Math.floor(stepsDone / interval);
  // An old checkpoint goes only once the new one is whole, so a limit of n needs room for n + 1.
  const existing = (await output.checkpointSteps()).filter((step) => step <= stepsDone).length;
  const beingUploaded = config.s3_save_path === null ? 0 : 1;
  const most = Math.max(config.save_total_limit ?? Number.POSITIVE_INFINITY, savesBest ? 2 : 1) + 1 + beingUploaded;
  const count = Math.min(toSave, Math.max(1, most - existing));
  const each = (parameters + forResume) * BYTES_PER_ELEMENT.F32;
  const atTheEnd = parameters + (config.merge_lora ? whole : 0);
  const needed = count * each + atTheEnd * BYTES_PER_ELEMENT[STORED_TYPES[config.save_dtype]];
  const free = await output.freeBytes();
  if (needed <= free) return;
  throw new CohortError(
    "BAD_OPTION",
    `--output-dir ${output.path} has ${formatBytes(free)} free, but the model and ${counted(count, "checkpoint")} of ` +
      `${formatBytes(each)} need ${formatBytes(needed)}. Free some space, or see --save-total-limit, --save-steps and --save-only-model.`,
  );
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

/**
 * On a CPU the saved plan gives the same rounding, and so the same weights; it gives way to new options or to less
 * memory. A GPU's rounding varies anyway, so there a run plans anew for what is free.
 */
export function resumedPlan(job: Job, { state }: { state: Pick<CheckpointState, "config" | "plan"> }): Plan {
  const fresh = planWork(job);
  const { prefillTokens } = state.plan;
  // A plan from before the paged sampler has no prefill budget. It was sized for another engine, which rounded otherwise.
  if (onGpu(job) || prefillTokens === undefined) return fresh;
  const saved: Record<string, unknown> = JSON.parse(state.config);
  const sameOptions =
    PLAN_OPTIONS.every((name) => (saved[name] ?? null) === job.options[name]) &&
    state.plan.zeroStage === fresh.zeroStage;
  const kept = { ...state.plan, prefillTokens, gatherForSampling: fresh.gatherForSampling };
  return (sameOptions && refitted(job, kept)) || fresh;
}
