import type { WorkPlan } from "../../bindings/types.js";
import { openModelFolder } from "../../lib/model/folder.js";
import { Engine } from "../../lib/policy/engine.js";
import { loadTokenizer } from "../../lib/prompt/tokenizer.js";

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

/** In float32, on the CPU. */
export async function openForSampling(folder: string, threads: number): Promise<Engine> {
  const model = await openModelFolder(folder);
  const placement = { device: "cpu", threads, trains: false, offload: false, float32Head: false, tf32: false };
  const engine = await Engine.open(model, await loadTokenizer(folder), ROOMY, { ...placement, dtype: "float32" });
  await engine.load();
  return engine;
}
