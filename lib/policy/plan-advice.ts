// What to tell the user when no plan fits, or only a slow one. Every flag that it advises has been tried in the planner.

import { counted, formatBytes } from "../common/format.js";
import { trainerCount } from "../config/schema.js";
import { NF4, quantizedThroughout } from "../models/quantized.js";
import { longestRow, type Plan } from "./memory-estimate.js";
import { bestFit, canFit, type Fit } from "./memory-fit.js";
import { type Job, marginBytes, onGpu, type PlanOptions } from "./memory-sizes.js";
import { decodeBatch, stepSeconds } from "./step-time.js";

interface Change {
  flags: string;
  apply(job: Job): Job;
}

const SHORTEST_COMPLETION = 16;
const MAX_PROCESSES = 1024;

function setting(flags: string, options: Partial<PlanOptions>): Change {
  return { flags, apply: (job) => ({ ...job, options: { ...job.options, ...options } }) };
}

/** Changes that cost only speed or rounding. Each list holds alternatives, the mildest first. */
function harmlessChanges(job: Job): Change[][] {
  const { options, hardware } = job;
  const stages = [1, 2, 3].filter((stage) => stage > (options.zero_stage ?? 3));
  const when = (applies: boolean, change: Change) => (applies ? [change] : []);
  return [
    when(options.max_tokens_per_pass !== null, setting("--max-tokens-per-pass none", { max_tokens_per_pass: null })),
    when(options.max_decode_rows !== null, setting("--max-decode-rows none", { max_decode_rows: null })),
    when(
      options.gradient_checkpointing === false,
      setting("--gradient-checkpointing", { gradient_checkpointing: true }),
    ),
    stages.map((stage) => setting(`--zero-stage ${stage}`, { zero_stage: stage })),
    when(hardware.dtype === "float32", {
      flags: "--dtype bfloat16",
      apply: (job) => ({ ...job, hardware: { ...job.hardware, dtype: "bfloat16" } }),
    }),
    when(options.cast_lm_head_to_fp32, setting("--no-cast-lm-head-to-fp32", { cast_lm_head_to_fp32: false })),
    when(
      options.ds3_gather_for_generation === true,
      setting("--no-ds3-gather-for-generation", { ds3_gather_for_generation: false }),
    ),
    when(options.offload, setting("--no-offload", { offload: false })),
    when(!options.offload && onGpu(job), setting("--offload", { offload: true })),
  ];
}

function changesToTraining({ work }: Job): Change[][] {
  const changed = (flags: string, change: Partial<Job["work"]>): Change => ({
    flags,
    apply: (job) => ({ ...job, work: { ...job.work, ...change } }),
  });
  const shorter: Change[] = [];
  for (let tokens = work.longestCompletion >> 1; tokens >= SHORTEST_COMPLETION; tokens >>= 1) {
    shorter.push(
      changed(`${work.isSupervised ? "--max-length" : "--max-completion-length"} ${tokens}`, {
        longestCompletion: tokens,
      }),
    );
  }
  return [
    shorter,
    work.hasReference && work.withoutReference ? [changed(work.withoutReference, { hasReference: false })] : [],
    work.adapter && !work.spec.quantized
      ? [changed("--load-in-4bit", { spec: quantizedThroughout(work.spec, NF4) })]
      : [],
  ];
}

/** More processes on one host's CPU would only divide the same memory. */
function moreGpus(job: Job): Change[] {
  const changes: Change[] = [];
  for (let processes = 2 * job.options.processes; onGpu(job) && processes <= MAX_PROCESSES; processes *= 2) {
    const growth = trainerCount({ ...job.options, processes }) / trainerCount(job.options);
    const generation_batch_size = growth * job.options.generation_batch_size;
    changes.push(setting(`--processes ${processes} (as many GPUs)`, { processes, generation_batch_size }));
  }
  return changes;
}

/** The strongest of each list together, less those that turn out not to be needed. */
function combination(lists: Change[][], works: (changes: Change[]) => boolean): Change[] {
  let changes = lists.flatMap((list) => list.slice(-1));
  if (!works(changes)) return [];
  for (const list of lists.filter((list) => list.length > 0).reverse()) {
    const instead = (milder: Change[]) => changes.flatMap((change) => (list.includes(change) ? milder : [change]));
    changes = [[], ...list.map((change) => [change])].map(instead).find(works) ?? changes;
  }
  return changes;
}

/** Flags to add that make the job good enough. Any one entry is enough. */
export function remedies(job: Job, isGoodEnough: (job: Job) => boolean = canFit): string[] {
  const works = (changes: Change[]) => isGoodEnough(changes.reduce((job, { apply }) => apply(job), job));
  const harmless = harmlessChanges(job);
  const [gpus, training] = [moreGpus(job), changesToTraining(job)];
  const alone = [...harmless, gpus, ...training].map((list) => list.map((one) => [one]).find(works) ?? []);
  const together = [harmless, [...harmless, gpus], [...harmless, ...training]].map((all) => combination(all, works));
  const found = [...alone, ...together].map((changes) => changes.map(({ flags }) => flags).join(" "));
  return [...new Set(found)].filter(Boolean);
}

export function shortfall(job: Job, { needs }: Fit): string {
  const { memory, hostMemory } = job.hardware;
  const margin = marginBytes(job);
  const withMargin = margin > 0 ? `, with a margin of ${formatBytes(margin)}` : "";
  return needs.device + margin > memory
    ? `This needs at least ${formatBytes(needs.device + margin)} of memory in a process${withMargin}, and ${formatBytes(memory)} is available (--memory-limit).`
    : `This needs ${formatBytes(needs.host)} of the host's memory for each process, and ${formatBytes(hostMemory)} is available.`;
}

export function advice(flags: readonly string[]): string {
  if (flags.length === 0) return "No option makes it fit: it takes a smaller model or more memory.";
  return `It would fit with ${flags.join("; or with ")}.`;
}

/** A plan is slow if it takes this many times as long as it would with ample memory. */
const SLOW = 2;
/** A cause of slowness, or a remedy for it, is worth naming if it changes the time by this factor. */
const NOTABLE = 1.2;
const AMPLE_BYTES = 2 ** 50;

function amplePlan(job: Job): Plan {
  return bestFit({ ...job, hardware: { ...job.hardware, memory: AMPLE_BYTES, hostMemory: AMPLE_BYTES } }).plan;
}

/** What the plan gives up for memory, the costliest first. */
function causesOfSlowness(job: Job, plan: Plan, ample: Plan): string[] {
  const { zeroStage, gatherForSampling, recompute, passTokens, headSlice, decodeRows, cacheTokens } = plan;
  const tokensInPass = Math.max(passTokens, longestRow(job));
  const causes: [string, Partial<Plan>][] = [
    gatherForSampling
      ? [`communicates in every pass at ZeRO stage ${zeroStage}`, { zeroStage, passTokens }]
      : ["samples from shards", { zeroStage, gatherForSampling }],
    [`decodes only about ${counted(decodeBatch(job, plan), "row")} at once`, { decodeRows, cacheTokens }],
    [`has passes of only ${counted(tokensInPass, "token")}`, { passTokens }],
    [`computes logits for only ${counted(headSlice, "token")} at a time`, { headSlice }],
    ["recomputes activations", { recompute }],
    ["cannot reuse the activations from sampling", { keptTokens: plan.keptTokens }],
  ];
  const ranked = causes
    .filter(([, change]) => change.zeroStage !== ample.zeroStage || change.gatherForSampling === false)
    .map(([cause, change]) => ({ cause, seconds: stepSeconds(job, { ...ample, ...change }) }))
    .sort((a, b) => b.seconds - a.seconds);
  const notable = NOTABLE * stepSeconds(job, ample);
  return ranked.filter(({ seconds }, rank) => rank === 0 || seconds >= notable).map(({ cause }) => cause);
}

/** If a lack of memory makes the job's plan slow, a notice with the causes and the flags that would help. */
export function slowPlanNotices(job: Job, plan: Plan): string[] {
  const [seconds, ample] = [stepSeconds(job, plan), amplePlan(job)];
  const factor = seconds / stepSeconds(job, ample);
  if (factor < SLOW) return [];
  const flags = remedies(job, (changed) => {
    const fit = bestFit(changed);
    const own = stepSeconds(changed, fit.plan);
    return fit.fits && NOTABLE * own <= seconds && own < SLOW * stepSeconds(changed, amplePlan(changed));
  });
  const causes = new Intl.ListFormat("en").format(causesOfSlowness(job, plan, ample));
  return [
    `Memory is short, so this plan is slow: it ${causes}. ` +
      `A step is estimated to take ${factor.toFixed(1)} times as long as with ample memory. ` +
      (flags.length > 0
        ? `It would be faster with ${flags.join("; or with ")}.`
        : "No option helps much: it takes a smaller model or more memory."),
  ];
}
