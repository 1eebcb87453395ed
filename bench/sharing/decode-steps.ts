// Counts the decode steps of a rollout with long-tailed lengths, under a fixed KV cache.
import { at, sum } from "../../lib/common/values.js";
import { openOnCpu, UNFILTERED } from "../shared/engine.js";
import { randomModel } from "../shared/runs.js";
import { decoder } from "../shared/shapes.js";

const [GROUPS, GROUP_SIZE, PROMPT, LIMIT] = [32, 8, 256, 8000];
/** The first is about what Qwen3-1.7B has on an H100. The second is small enough to force preemption. */
export const CACHE_TOKENS = [38 * LIMIT, 10 * LIMIT];
/** Its tokens are nearly uniform, so lengths are geometric with a mean near the size of the vocabulary. */
const SHAPE = { ...decoder("llama", 1, 16, 16, 1, 1), vocab_size: 2500, eos_token_id: 7 };

export async function countDecodeSteps(scratch: string, cacheTokens: number) {
  const engine = await openOnCpu(await randomModel(scratch, SHAPE), 2, { cacheTokens });
  await engine.startProfile();
  const groups = Array.from({ length: GROUPS }, (_, group) => ({
    prompt: Int32Array.from({ length: PROMPT }, (_, index) => 8 + group + index),
    size: GROUP_SIZE,
    key: [group],
  }));
  const rows = await Promise.all(engine.sample(groups, { ...UNFILTERED, temperature: 20, maxTokens: LIMIT }).flat());
  const steps = (await engine.takeProfile()).filter(({ name }) => name === "head and draw").length;
  await engine.close();
  const lengths = rows.map(({ tokens }) => tokens.length).sort((a, b) => b - a);
  return { cacheTokens, steps, meanLength: sum(lengths) / lengths.length, longest: at(lengths, 0) };
}
