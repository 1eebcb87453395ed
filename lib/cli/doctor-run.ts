// Plans a run without starting it, on this machine or on GPUs that are only described.

import { existsSync } from "node:fs";
import { join } from "node:path";
import { algorithmOf } from "../algorithms/index.js";
import { badOption } from "../common/errors.js";
import { Resources } from "../common/resources.js";
import type { Layer } from "../config/layers.js";
import { type RunConfig, trainerCount } from "../config/schema.js";
import { openTokenizer } from "../models/chat-setup.js";
import type { ModelShape } from "../models/folder.js";
import { openShape } from "../models/open.js";
import { availableOn, type Hardware, type Machine } from "../policy/hardware.js";
import { bestFit, type Fit } from "../policy/memory-fit.js";
import { type Job, marginBytes, type PlanHardware } from "../policy/memory-sizes.js";
import { remedies, shortfall, slowPlanNotices } from "../policy/plan-advice.js";
import { planFrozen } from "../policy/planner.js";
import { modelRequestOf, resolveConfig, workloadOf } from "../trainer/config.js";
import { withDefaultProcesses } from "../trainer/launch-config.js";
import { loraDefaultsOf } from "../trainer/lora-defaults.js";
import { openSplit } from "../trainer/run-data.js";
import { openScoring, openTask } from "../trainer/task.js";
import type { DoctorFlags } from "./doctor-flags.js";

const ASSUMED_PROMPT_TOKENS = 512;

export interface RunReport extends Fit {
  model: { name: string; family: string; parameters: number };
  hardware: PlanHardware;
  /** Bytes of each process that no plan may fill. */
  margin: number;
  trainers: number;
  samplers: number;
  prompt: { tokens: number; source: "the longest in --data" | "--max-prompt-length" | "--max-length" | "assumed" };
  completionTokens: number;
  notices: string[];
  /** For a run that does not fit: by how much, and the flags, any one entry of which would make it. */
  shortfall?: string;
  remedies: string[];
}

/** --gpus stands for --processes, unless that flag is given too. */
async function withProcesses(layers: Layer[], { gpus }: DoctorFlags): Promise<Layer[]> {
  if (gpus !== null) {
    return layers.toSpliced(1, 0, {
      source: "command line",
      values: { processes: gpus },
      spellings: { processes: "--gpus" },
    });
  }
  return withDefaultProcesses(layers);
}

/** Taken to be recent enough for bfloat16, in hosts whose own memory is not known. */
function describedGpu(config: RunConfig, flags: DoctorFlags, machine: Machine): PlanHardware {
  const gibibytes = config.memory_limit ?? flags.gpu_memory;
  const memory = gibibytes === null ? machine.gpus[0]?.memory : gibibytes * 2 ** 30;
  if (memory === undefined) throw badOption("--gpus needs --gpu-memory, in GiB: there is no GPU here to take it from");
  const dtype = config.dtype === "auto" ? "bfloat16" : config.dtype;
  return { device: "cuda", dtype, memory, hostMemory: Number.POSITIVE_INFINITY };
}

/** All processes go by the one that has the least memory. */
async function leastMemoryOn(machine: Machine, config: RunConfig): Promise<Hardware> {
  const places = Array.from({ length: config.processes }, (_, localRank) => ({
    localRank,
    localSize: config.processes,
  }));
  const all = await Promise.all(places.map((place) => availableOn(machine, config, place)));
  return all.reduce((least, other) => (other.memory < least.memory ? other : least));
}

async function longestPrompt(config: RunConfig, model: ModelShape): Promise<RunReport["prompt"]> {
  const { path, spec } = model;
  if (config.data === "" || !existsSync(join(path, "tokenizer.json"))) {
    if (algorithmOf(config).learnsFrom === "examples")
      return { tokens: Math.min(config.max_length ?? spec.context, spec.context), source: "--max-length" };
    return config.max_prompt_length === null
      ? { tokens: Math.min(ASSUMED_PROMPT_TOKENS, spec.context >> 1), source: "assumed" }
      : { tokens: Math.min(config.max_prompt_length, spec.context - 1), source: "--max-prompt-length" };
  }
  await using resources = new Resources();
  const dataset = resources.hold(await openSplit(config, "train", {}));
  const scoring = await openScoring({ ...config, reward: ["length"], reward_weights: null }, resources);
  const context = { config, ...(await openTokenizer(model, config)), resources };
  const task = await openTask(context, scoring, [{ dataset, limit: null }, undefined], { emit() {} });
  return { tokens: task.data.longest, source: "the longest in --data" };
}

/** Undefined without a model. */
export async function examineRun(
  layers: Layer[],
  flags: DoctorFlags,
  machine: Machine,
): Promise<RunReport | undefined> {
  const { config: given, notices } = resolveConfig("doctor", await withProcesses(layers, flags));
  const config = { ...given, ...(given.model && (await loraDefaultsOf(given, layers))) };
  const isDescribed = flags.gpus !== null || flags.gpu_memory !== null;
  if (isDescribed && config.model === "") throw badOption("--gpus and --gpu-memory need a --model to plan for");
  const here = isDescribed ? undefined : await leastMemoryOn(machine, config);
  const hardware = here ?? describedGpu(config, flags, machine);
  if (config.model === "") return undefined;

  const shape = await openShape(modelRequestOf(config));
  const prompt = await longestPrompt(config, shape);
  const teacher = config.teacher === null ? undefined : await openShape({ model: config.teacher });
  const lengths = { longestPrompt: prompt.tokens, longestCompletion: config.max_completion_length };
  const frozen = teacher ? [planFrozen(teacher, hardware, lengths, true)] : [];
  const work = { ...workloadOf(config, shape, prompt.tokens, true), frozen };
  const job: Job = { work, hardware, options: config };
  const fit = bestFit(job);
  const { device, dtype, memory, hostMemory } = hardware;
  return {
    model: { name: config.model, family: shape.family, parameters: shape.parameters },
    hardware: { device, dtype, memory, hostMemory },
    margin: marginBytes(job),
    trainers: trainerCount(config),
    samplers: config.sampler_processes,
    prompt,
    completionTokens: algorithmOf(config).learnsFrom === "examples" ? 0 : config.max_completion_length,
    notices: [...notices, ...(here?.notices ?? []), ...(fit.fits ? slowPlanNotices(job, fit.plan) : [])],
    ...fit,
    shortfall: fit.fits ? undefined : shortfall(job, fit),
    remedies: fit.fits ? [] : remedies(job),
  };
}
