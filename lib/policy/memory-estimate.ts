// The memory that each process reaches under a plan, if every prompt and completion has its full length.
import type { EngineLimits, WorkPlan } from "../../bindings/types.js";
import { sum } from "../common/values.js";
import {
  adapterBytes,
  bytesPerCell,
  bytesPerToken,
  type FrozenBytes,
  fetchesWeights,
  heldBytes,
  hostRuntimeBytes,
  type Job,
  logitBytes,
  onGpu,
  type Parts,
  passCopyBytes,
  runtimeBytes,
  stateBytes,
  total,
  weightScratchBytes,
  wholeWeightBytes,
} from "./memory-sizes.js";

/** The planner always sets the prefill budget. */
export type Plan = WorkPlan & Pick<EngineLimits, "prefillTokens">;

export interface ProcessMemory {
  /** On the device, all the time. */
  held: Parts;
  /** On the device, only in one of the two phases. They take turns, unless the plan keeps its gradients. A model that is not trained scores instead. */
  training: Parts;
  sampling: Parts;
  peak: number;
  /** Beside a GPU. On the CPU, all of it is above. */
  host: Parts;
}

export interface MemoryEstimate {
  trainer: ProcessMemory;
  /** Absent without dedicated samplers. */
  sampler?: ProcessMemory;
}

export function longestRow({ work }: Job): number {
  return Math.min(work.spec.context, work.longestPrompt + work.longestCompletion);
}

export function promptTokensIn({ work }: Job, rows: number): number {
  return Math.ceil(rows / work.groupSize) * work.longestPrompt;
}

/** Tokens in so many rows, with each group's prompt once. */
export function tokensIn(job: Job, rows: number): number {
  return promptTokensIn(job, rows) + rows * (longestRow(job) - job.work.longestPrompt);
}

export function rowsTrained({ options }: Job): number {
  return options.per_device_train_batch_size * options.gradient_accumulation_steps;
}

export function rowsDecoded({ work, options }: Job, decodeRows: number): number {
  const samplers = options.sampler_processes || options.processes;
  const rows = options.generation_batch_size;
  // A group stays in one process unless there are too few to go round.
  const unit = rows >= work.groupSize * samplers ? work.groupSize : 1;
  return Math.min(decodeRows, unit * Math.ceil(rows / unit / samplers));
}

function keptBytes(job: Job, { keptTokens, recompute }: Plan): number {
  return keptTokens * bytesPerToken(job)[recompute ? "keptInputs" : "kept"];
}

/** Pictures whose features are held at one time. With more in a batch, some are encoded again. */
const MAX_PICTURES = 128;

/** The tokens of all the pictures that one process samples from for a batch. */
export function pictureTokens(job: Job): number {
  const { tower, groupSize } = job.work;
  return (
    (tower?.imageTokens ?? 0) *
    Math.min(MAX_PICTURES, Math.ceil(rowsDecoded(job, Number.POSITIVE_INFINITY) / groupSize))
  );
}

/** The tower takes its turn before the decoder's passes, and if it is trained again after them. */
function towerBytes(job: Job, tape: "forward" | "taped" | "recomputed"): number {
  const perImageToken = bytesPerCell(job);
  return perImageToken[tape] * (job.work.tower?.imageTokens ?? 0) + perImageToken.waiting * pictureTokens(job);
}

/** The parts that only some models have. */
const ifAny = (parts: Parts): Parts => Object.fromEntries(Object.entries(parts).filter(([, bytes]) => bytes > 0));

function trainingBytes(job: Job, plan: Plan): Parts {
  const copies = passCopyBytes(job, plan.zeroStage);
  const { hasWholeGroups, groupSize, tower } = job.work;
  const least = hasWholeGroups ? tokensIn(job, groupSize) : longestRow(job);
  const tokens = Math.max(least, Math.min(plan.passTokens, tokensIn(job, rowsTrained(job))));
  const perToken = bytesPerToken(job);
  const tape = plan.recompute ? "recomputed" : "taped";
  // What sampling kept is used first, and freed before a pass that has to go forward.
  const reusing = plan.keptTokens > 0 ? keptBytes(job, plan) + tokens * perToken.recalled : 0;
  const logits = logitBytes(job, Math.min(plan.headSlice, tokens), "score");
  // The logits are freed before any layer is recomputed.
  const forward = tokens * perToken[tape] - (plan.recompute ? Math.min(logits, tokens * perToken.recalled) : 0);
  return {
    ...heldBytes(job, plan.zeroStage).whileTraining,
    "gathered weights": copies.weights,
    "unsharded gradients": copies.gradients,
    activations: Math.max(reusing, forward, towerBytes(job, tower?.isTrained ? tape : "forward")),
    ...(tower?.isTrained && { "gradients of pictures": bytesPerCell(job).gradient * pictureTokens(job) }),
    logits,
    ...ifAny({
      "temporary weights": weightScratchBytes(job, !job.work.adapter),
      // Each branch of a pass has a slot for its gradient, in one layer at a time.
      "recurrent state":
        stateBytes(job, "most") *
        Math.min(rowsTrained(job), groupSize + Math.ceil((2 * tokens) / job.work.longestCompletion)),
    }),
  };
}

/** For a model that is not trained. Only one that is given its rows has to score a whole one. */
function scoringBytes(job: Job, { passTokens, headSlice }: Plan): Parts {
  const tokens = Math.max(job.work.isSupervised ? longestRow(job) : 0, passTokens);
  return {
    activations: Math.max(bytesPerToken(job).forward * tokens, towerBytes(job, "forward")),
    logits: logitBytes(job, headSlice, "score"),
    ...ifAny({ "temporary weights": weightScratchBytes(job, false) }),
  };
}

/** The sampler's slots of recurrent state, as in native/sampler/state_manager.h. */
const statesFor = (rows: number) => rows + Math.floor(rows / 4) + 2;

/** The recurrent state and the temporary tensors of a decode step of so many rows, and of a prefill pass of so many tokens. */
export function samplingScratch(job: Job, rows: number, prefilled: number): Parts {
  return {
    activations: Math.max(bytesPerToken(job).forward * Math.max(rows, prefilled), towerBytes(job, "forward")),
    logits: logitBytes(job, rows, "draw"),
    ...ifAny({
      "temporary weights": weightScratchBytes(job, false),
      "recurrent state": stateBytes(job) * statesFor(rows),
    }),
  };
}

const PAGE_TOKENS = 16;
const inPages = (tokens: number) => PAGE_TOKENS * Math.ceil(tokens / PAGE_TOKENS);

/** The cache grows by this factor at a time, up to what the groups that it has admitted could fill. */
const CACHE_GROWTH = 1.5;

/** The cache that decoding so many rows at once leads to. Each row copies its prompt's last page. */
function cacheFor(job: Job, rows: number): number {
  const { groupSize, longestPrompt } = job.work;
  const groups = Math.ceil(rows / groupSize);
  const perRow = inPages(longestRow(job) - longestPrompt) + PAGE_TOKENS;
  return groups * inPages(longestPrompt) + Math.min(CACHE_GROWTH * rows, rowsDecoded(job, groups * groupSize)) * perRow;
}

function samplingBytes(job: Job, plan: Plan, isSharded: boolean): Parts {
  if (job.work.isSupervised && !job.work.samplesToEvaluate) return {};
  const rows = rowsDecoded(job, plan.decodeRows);
  const wanted = cacheFor(job, job.work.hasEpisodes ? rowsDecoded(job, Number.POSITIVE_INFINITY) : rows);
  // A reply is prefilled too, and so is a row that was preempted.
  const prefillable = job.work.hasEpisodes || plan.cacheTokens < wanted ? wanted : promptTokensIn(job, rows);
  const gathered = plan.gatherForSampling ? wholeWeightBytes(job) : passCopyBytes(job, 3).weights;
  return {
    "gathered weights": isSharded ? gathered : 0,
    cache: bytesPerToken(job).cached * Math.max(longestRow(job), Math.min(plan.cacheTokens, wanted)),
    "kept activations": keptBytes(job, plan),
    ...samplingScratch(job, rows, Math.min(plan.prefillTokens, prefillable)),
  };
}

function processMemory(
  job: Job,
  held: { device: Parts; host: Parts },
  training: Parts,
  sampling: Parts,
  takeTurns = true,
): ProcessMemory {
  const pictures: Parts = job.work.tower ? { pictures: bytesPerCell(job).features * pictureTokens(job) } : {};
  const device = { ...held.device, ...pictures, runtime: runtimeBytes(job) };
  return {
    held: device,
    training,
    sampling,
    peak: total(device) + (takeTurns ? Math.max(total(training), total(sampling)) : total(training) + total(sampling)),
    host: onGpu(job) ? { ...held.host, runtime: hostRuntimeBytes(job) } : {},
  };
}

export function estimateMemory(job: Job, plan: Plan): MemoryEstimate {
  const held = heldBytes(job, plan.zeroStage);
  const training = job.work.trains ? trainingBytes(job, plan) : scoringBytes(job, plan);
  const { frozen = [], trains } = job.work;
  const ofFrozen = (name: keyof FrozenBytes): Parts =>
    frozen.length > 0 ? { "frozen models": sum(frozen.map((model) => model[name])) } : {};
  const sampling = (isSharded: boolean) => ({ ...samplingBytes(job, plan, isSharded), ...ofFrozen("workingBytes") });
  if (job.options.sampler_processes === 0 || !trains) {
    const device = { ...held.device, ...ofFrozen("heldBytes") };
    return {
      trainer: processMemory(
        job,
        { ...held, device },
        training,
        sampling(fetchesWeights(job, plan.zeroStage)),
        !plan.keepsGradients,
      ),
    };
  }
  const device = { weights: wholeWeightBytes(job) + adapterBytes(job), ...ofFrozen("heldBytes") };
  return {
    trainer: processMemory(job, held, training, {}),
    sampler: processMemory(job, { device, host: {} }, {}, sampling(false)),
  };
}
