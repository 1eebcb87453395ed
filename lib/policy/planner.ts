// The memory planner: the plan for a run, for `loadPolicy`, or for a frozen model.

import { CohortError } from "../common/errors.js";
import type { ModelFolder, ModelShape } from "../models/folder.js";
import { CUDA_CONTEXT_BYTES, type Hardware } from "./hardware.js";
import { estimateMemory, longestRow, type Plan, tokensIn } from "./memory-estimate.js";
import { bestFit } from "./memory-fit.js";
import {
  bytesPerToken,
  type FrozenBytes,
  type Job,
  marginBytes,
  needsOwnReference,
  OPEN_OPTIONS,
  onGpu,
  type PlanHardware,
  type PlanOptions,
  runtimeBytes,
  total,
  towerWorkOf,
  usableBytes,
  wholeWeightBytes,
} from "./memory-sizes.js";
import { advice, remedies, shortfall } from "./plan-advice.js";

/** Processes that give the same arguments get the same plan. A job that cannot fit is refused. */
export function planWork(job: Job): Plan {
  const { trains, spec, adapter } = job.work;
  if (trains && spec.quantized && !adapter)
    throw new CohortError(
      "BAD_OPTION",
      "Quantized weights are frozen, so only an adapter can be trained on them; give --lora-r.",
    );
  const fit = bestFit(job);
  if (!fit.fits) throw new CohortError("BAD_OPTION", `${shortfall(job, fit)} ${advice(remedies(job))}`);
  return onGpu(job) ? { ...fit.plan, allocatorBytes: Math.floor(usableBytes(job) - CUDA_CONTEXT_BYTES) } : fit.plan;
}

const TYPICAL_TOKENS = 256;

/** Rows keep their cache while a training or scoring pass runs, so it gets only what that leaves. */
function planBoth(job: Job): Plan {
  const plan = planWork(job);
  const { held, training } = estimateMemory(job, plan).trainer;
  const left = (usableBytes(job) - total(held) - total(training)) / bytesPerToken(job).cached;
  return { ...plan, cacheTokens: Math.min(plan.cacheTokens, Math.max(longestRow(job), Math.floor(left))) };
}

/**
 * For `loadPolicy`, whose calls are not known in advance. A model too large to train here can still sample and score;
 * training it then fails with the planner's reason.
 */
export function planForPolicy(
  model: ModelFolder,
  hardware: Hardware,
  withReference: boolean,
  chosen: Partial<PlanOptions>,
): { plan: Plan; cannotTrain?: unknown } {
  const work = {
    ...model,
    tower: towerWorkOf(model, TYPICAL_TOKENS),
    withoutReference: "no reference (in PPO, --init-kl-coef 0)",
    longestPrompt: TYPICAL_TOKENS,
    longestCompletion: TYPICAL_TOKENS,
    groupSize: 8,
  };
  const options = { ...OPEN_OPTIONS, ...chosen };
  try {
    const hasReference = withReference && needsOwnReference(model);
    const plan = planBoth({ work: { ...work, trains: true, hasReference }, hardware, options });
    return { plan: { ...plan, accumulates: true } };
  } catch (cannotTrain) {
    return {
      plan: planBoth({ work: { ...work, trains: false, hasReference: false }, hardware, options }),
      cannotTrain,
    };
  }
}

/** For `cohort serve`. The cache gets all the memory that the weights leave. */
export function planForServing(model: ModelFolder, hardware: Hardware, decodeRows: number | null): Plan {
  const lengths = { longestPrompt: TYPICAL_TOKENS, longestCompletion: TYPICAL_TOKENS, groupSize: 1 };
  const work = { ...model, ...lengths, tower: towerWorkOf(model, TYPICAL_TOKENS), trains: false, hasReference: false };
  return planWork({ work, hardware, options: { ...OPEN_OPTIONS, max_decode_rows: decodeRows } });
}

/** The share of the device's memory that a frozen model may use besides its weights. */
const WORKING_SHARE = 0.1;

/** For a reward model or a teacher, on rows of up to about these lengths. */
export function planFrozen(
  folder: ModelShape,
  hardware: PlanHardware,
  lengths: { longestPrompt: number; longestCompletion: number },
  onlyScores = false,
): { plan: Plan } & FrozenBytes {
  const tower = towerWorkOf(folder, lengths.longestPrompt);
  const work = {
    ...folder,
    ...lengths,
    tower,
    trains: false,
    hasReference: false,
    groupSize: 1,
    isSupervised: onlyScores,
  };
  const whole = { work, hardware, options: OPEN_OPTIONS };
  const job = {
    ...whole,
    hardware: { ...hardware, memory: WORKING_SHARE * hardware.memory + wholeWeightBytes(whole) },
  };
  job.hardware.memory += runtimeBytes(job) + marginBytes(job);
  const { plan, estimate } = bestFit(job);
  const { held, peak } = estimate.trainer;
  return {
    plan: { ...plan, cacheTokens: Math.min(plan.cacheTokens, tokensIn(job, plan.decodeRows)) },
    heldBytes: total(held) - runtimeBytes(job),
    workingBytes: peak - total(held),
  };
}
