// The rows of an oracle's expected.json, and our gradient on them.
import { lossSettingsOf } from "../../lib/policy/loss.js";
import { partOf } from "./tensors.js";

/** Of a gradient's relative error. That of DeltaNet's decay is a long sum whose terms nearly cancel. */
export const toleranceFor = (tensor) => (/A_log|dt_bias|in_proj_a/.test(tensor) ? 5e-4 : 1e-4);

export function rowsOf({ groups }) {
  return groups.flatMap((group) => {
    const prompt = Int32Array.from(group.prompt);
    return group.completions.map((completion) => ({
      ...completion,
      prompt,
      tokens: Int32Array.from(completion.tokens),
    }));
  });
}

/** On-policy, with advantage 1, the loss has the gradient of -sum(surrogateScales * logprobs). */
export async function gradientOf(engine, expected) {
  const rows = rowsOf(expected).map((row) => ({
    ...row,
    advantage: 1,
    weight: 1,
    surrogateScales: Float32Array.from(row.weights),
  }));
  await engine.forwardBackward(rows, lossSettingsOf({ temperature: expected.temperature }));
  return partOf(engine, "gradients");
}
