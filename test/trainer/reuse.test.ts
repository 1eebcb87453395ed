// Training from sampling's activations, against training that goes forward itself.
import { join } from "node:path";
import { expect, it } from "vitest";
import { ON_GPU } from "../support/device.js";
import { fixture, readJson } from "../support/models.js";
import { run } from "../support/runs.js";
import { distance, readTensors } from "../support/tensors.js";

const weightsIn = (folder) => readTensors(join(folder, "model.safetensors"));

function reusedShare({ folder }) {
  const [{ trained_tokens: trained, reused_tokens: reused }] = readJson(folder, "profile.json").ranks;
  return reused / trained;
}

it.for([
  ["qwen2", {}, 1],
  ["qwen3", { gradient_checkpointing: true, max_tokens_per_pass: 30 }, 1],
  ["gpt2", { beta: 0.1, importance_sampling_level: "sequence", max_decode_rows: 3 }, 1],
  ["llama", { gradient_accumulation_steps: 2, eval_data: fixture("trl/rows.jsonl"), eval_on_start: true }, 1],
  ["qwen3_moe", {}, 1],
  ["qwen3_5_text", { max_tokens_per_pass: 30 }, 1],
  ["qwen3_5_moe_text", { gradient_checkpointing: true, max_decode_rows: 3 }, 1],
  // The second use of a batch is under new weights.
  ["qwen2", { num_iterations: 2, max_steps: 4 }, 0.5],
])("gives %s the same weights with %j", async ([name, options, share]) => {
  // GPT-2's key bias has no gradient but rounding, which a tiny epsilon would blow up into a full step.
  const common = { model: fixture("models", name), adam_epsilon: 1e-4, profile: true, ...options };
  const reusing = await run({ ...common, ...(ON_GPU && { reuse_activations: true }) });
  const plain = await run({ ...common, reuse_activations: false });
  const start = await run({ ...common, learning_rate: 0, max_steps: 1 });
  expect([reusedShare(reusing), reusedShare(plain)]).toEqual([share, 0]);
  const expected = weightsIn(plain.folder);
  expect(distance(expected, weightsIn(reusing.folder)) / distance(expected, weightsIn(start.folder))).toBeLessThan(
    1e-3,
  );
});
