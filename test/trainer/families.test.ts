// Whole runs of the models that have recurrent layers or experts.
import { join } from "node:path";
import { afterEach, describe, expect, it, vi } from "vitest";
import { loadPolicy } from "../../lib/index.js";
import { Engine } from "../../lib/policy/engine.js";
import { environmentFile } from "../rollout/environments/support.js";
import { fixture, openEngine } from "../support/models.js";
import { run, supervise } from "../support/runs.js";
import { distance, largestGap, readTensors } from "../support/tensors.js";

afterEach(() => vi.restoreAllMocks());

const model = fixture("models/qwen3_5_moe_text");
const movedIn = (folder) => {
  const [start, end] = [model, folder].map((path) => readTensors(join(path, "model.safetensors")));
  return Object.keys(start).filter((name) => distance({ all: start[name] }, { all: end[name] }) > 0);
};

describe("a model with both", () => {
  it.for([
    { algorithm: "grpo", beta: 0.1 },
    { algorithm: "rloo" },
    { algorithm: "grpo", loss_type: "group", token_weight_span: 0.7 },
    { algorithm: "ppo", batch_size: 8, mini_batch_size: 4, ppo_epochs: 1 },
    { algorithm: "distill", teacher: fixture("models/qwen3_5_text"), reward: undefined },
    { algorithm: "grpo", dtype: "bfloat16" },
  ])("trains all of its layers with %j", async (options) => {
    const { folder, metrics } = await run({ model, max_steps: 2, save_dtype: "float32", ...options });
    const moved = movedIn(folder).join();
    for (const part of ["A_log", "conv1d", "in_proj_b", "q_norm", "mlp.gate.", "experts", "shared_expert_gate"])
      expect(moved).toContain(part);
    expect(metrics()[1].aux_loss > 0).toBe(options.algorithm !== "ppo");
  });

  it("has the same supervised loss in packs as in rows", async () => {
    const rows = ["abc", "abd", "xy", "abcabcabc"].map((text) => ({ prompt: `${text}:`, completion: text.repeat(9) }));
    const options = { model, data: rows, max_steps: 1, router_aux_loss_coef: 0, max_length: 512 };
    const [apart, packed] = [await supervise(options), await supervise({ ...options, packing: true })];
    expect(packed.metrics()[0].loss).toBeCloseTo(apart.metrics()[0].loss, 4);
    expect(packed.metrics()[0].grad_norm).toBeCloseTo(apart.metrics()[0].grad_norm, 3);
  });

  it("samples an episode's turns as a plain pass scores them, and has routes for every token", async () => {
    const trained = vi.spyOn(Engine.prototype, "forwardBackward");
    const { completions } = await run({
      model,
      chat_template_path: fixture("sft/model/chat_template.jinja"),
      reward: [],
      environment: await environmentFile(
        `export const step = ({ text, turn }) => ({ observation: "no", reward: text.length, done: turn === 3 });`,
      ),
      stop_strings: [..."abcdefghijklmnopqrstuvwxyz"],
      max_completion_length: 200,
      max_steps: 1,
    });
    const [plain, [rows]] = [await openEngine(model), trained.mock.calls[0]];
    expect(Math.max(...completions().map(({ messages }) => messages.length))).toBe(5);
    for (const { prompt_ids, completion_ids, loss_mask, logprobs } of completions()) {
      const row = { prompt: Int32Array.from(prompt_ids), tokens: Int32Array.from(completion_ids) };
      const [scores] = await plain.score([row], 1);
      const masked = scores.logprobs.map((logprob, at) => logprob * loss_mask[at]);
      expect(largestGap(masked, logprobs)).toBeLessThan(1e-4);
    }
    const routed = await plain.route(rows.map(({ prompt, tokens }) => ({ prompt, tokens })));
    expect(rows.map(({ routes, promptRoutes }) => ({ routes, promptRoutes }))).toEqual(routed);
  });
});

it("trains on the sampler's routes after the router has moved, unless told not to", async () => {
  const options = { model, num_iterations: 3, learning_rate: 0.03, router_aux_loss_coef: 0, reuse_activations: false };
  const [replayed, free] = [await run(options), await run({ ...options, router_replay: false })];
  const [first, , last] = [0, 1, 2].map((step) => replayed.metrics()[step].grad_norm / free.metrics()[step].grad_norm);
  expect(first).toBeCloseTo(1, 4);
  expect(Math.abs(last - 1)).toBeGreaterThan(1e-3);
});

it("takes the routes of a sample in the library, and refuses those of another length", async () => {
  await using policy = await loadPolicy(model, { dtype: "float32" });
  const [[a], [b]] = await policy.sample(["abc", "xyz"], { maxTokens: 8, seed: 1, recordRoutes: true });
  const scored = async (routes) => (await policy.logprobs([{ prompt: "abc", tokens: a.tokens, routes }]))[0];
  expect(largestGap(await scored(a.routes), a.logprobs)).toBeLessThan(1e-4);
  expect(largestGap(await scored(b.routes), a.logprobs)).toBeGreaterThan(1e-3);
  await expect(scored({ ...a.routes, tokens: a.routes.tokens.subarray(1) })).rejects.toThrow(/routes/);
  await expect(scored({ ...a.routes, tokens: a.routes.tokens.map(() => 255) })).rejects.toThrow(/expert/);
});

it.for([
  [{ router_replay: true }, /--router-replay is for a mixture of experts/],
  [{ router_aux_loss_coef: 0.1 }, /--router-aux-loss-coef is for a mixture of experts/],
  [{ lora_r: 2, lora_target_parameters: "mlp.experts.down_proj" }, /mlp.experts.down_proj/],
  [{ model, lora_r: 2, lora_target_parameters: "mlp.experts.down_proj", lora_dropout: 0.1 }, /dropout/],
])("refuses %j", async ([options, message]) => {
  await expect(run(options)).rejects.toThrow(message);
});
