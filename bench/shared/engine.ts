import type { WorkPlan } from "../../bindings/types.js";
import { loadTokenizer } from "../../lib/chat/tokenizer.js";
import { openModelFolder } from "../../lib/models/folder.js";
import { Engine } from "../../lib/policy/engine.js";

const ROOMY: WorkPlan = {
  decodeRows: 256,
  cacheTokens: 2 ** 16,
  passTokens: 2048,
  headSlice: 256,
  keptTokens: 0,
  recompute: false,
  zeroStage: 0,
  gatherForSampling: true,
};

export const UNFILTERED = { temperature: 1, topK: 0, topP: 1, minP: 0, repetitionPenalty: 1, stopStrings: [] };

/** In float32. It can train if it is given room to keep activations in. */
export async function openOnCpu(folder: string, threads: number, changes: Partial<WorkPlan> = {}): Promise<Engine> {
  const model = await openModelFolder(folder);
  const plan = { ...ROOMY, ...changes };
  const placement = {
    device: "cpu",
    threads,
    trains: plan.keptTokens > 0,
    offload: false,
    float32Head: false,
    tf32: false,
  };
  const engine = await Engine.open(model, await loadTokenizer(folder), plan, { ...placement, dtype: "float32" });
  await engine.load();
  return engine;
}

export const OPTIMIZER = {
  learningRate: 1e-6,
  beta1: 0.9,
  beta2: 0.999,
  epsilon: 1e-8,
  weightDecay: 0,
  maxGradNorm: 1,
};
