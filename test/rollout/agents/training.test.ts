// Whole runs of an agent.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, it, onTestFinished, vi } from "vitest";
import { Engine } from "../../../lib/policy/engine.js";
import { lossSettingsOf } from "../../../lib/policy/loss.js";
import { asRepeated } from "../../support/device.js";
import { fixture, openEngine, readJson, readLines } from "../../support/models.js";
import { run, SMALL_RUN } from "../../support/runs.js";
import { distance, partOf, readTensors } from "../../support/tensors.js";
import { AGENT_RUN, agentFile, ask, forking } from "./support.js";

const total = (values) => values.reduce((a, b) => a + b, 0);
const tensorsIn = (folder) => readTensors(join(folder, "model.safetensors"));
const FORKING = { ...AGENT_RUN, agent: forking };
/** With no momentum, Adam's first moment is the gradient. */
const ONE_STEP = { ...FORKING, max_steps: 1, max_grad_norm: 0, adam_beta1: 0 };
const gradientIn = (folder) => readTensors(join(folder, "checkpoint-1/resume/adam_first_moments.safetensors"));

it.for([
  ["dapo", {}, (_, all) => 1 / total(all)],
  ["grpo", { loss_type: "grpo" }, (own, all) => 1 / (own * all.length)],
  ["rloo", { algorithm: "rloo", beta: 0 }, (_, all) => 1 / all.length],
])("has the %s gradient of a plain pass over each branch, weighted by its rollout", async ([, options, weightOf]) => {
  const { folder, completions, metrics } = await run({ ...ONE_STEP, ...options });
  const episodes = completions();
  const lengths = episodes.map(({ loss_mask: mask }) => total(mask));
  const plain = await openEngine(AGENT_RUN.model);
  for (const [index, { branches, completion_ids, loss_mask, advantage, logprobs }] of episodes.entries()) {
    for (const { prompt_ids, length } of branches) {
      const [tokens, mask, sampled] = [completion_ids, loss_mask, logprobs].map((all) => all.splice(0, length));
      const row = { prompt: Int32Array.from(prompt_ids), tokens: Int32Array.from(tokens), advantage };
      const weighted = { ...row, weight: weightOf(lengths[index], lengths), surrogateScales: Float32Array.from(mask) };
      const [loss] = await plain.forwardBackward([weighted], lossSettingsOf({}));
      for (const [at, logprob] of sampled.entries()) expect(logprob).toBeCloseTo(mask[at] * loss.logprobs[at], 4);
    }
  }
  const wanted = await partOf(plain, "gradients");
  expect(distance(wanted, gradientIn(folder)) / distance(wanted)).toBeLessThan(1e-4);
  expect(metrics()[0]).toMatchObject({ "episodes/mean_turns": 3, "episodes/mean_branches": 2 });
});

it("resumes in the middle of a batch, evaluates, and reports", async () => {
  const options = {
    ...FORKING,
    beta: 0.1,
    num_iterations: 2,
    save_steps: 1,
    eval_data: SMALL_RUN.data,
    max_eval_rows: 2,
  };
  const whole = await run(options);
  const checkpoint = join(whole.folder, "checkpoint-1");
  const resumed = await run({ ...options, resume_from_checkpoint: checkpoint });
  const moved = distance(tensorsIn(whole.folder), tensorsIn(checkpoint));
  expect(distance(tensorsIn(resumed.folder), tensorsIn(whole.folder)) / moved).toBeLessThan(1e-2);
  expect(readLines(whole.folder, "eval_completions.jsonl")).toHaveLength(16);
  expect(whole.result.metrics["eval_rewards/forking/failures"]).toBe(0);
  expect(readFileSync(join(whole.folder, "report.html"), "utf8")).toContain("Sum up");
  expect(readJson(whole.folder, "run_config.json").agent).toBe("<in memory: forking>");
  const other = run({ ...options, agent: () => 0, resume_from_checkpoint: checkpoint });
  await expect(other).rejects.toThrow(/agent was/);
});

it.for([
  { lora_r: 4, beta: 0.1 },
  { algorithm: "ppo", num_generations: 1, batch_size: 4, kl_penalty: "full" },
  { algorithm: "distill", teacher: AGENT_RUN.model },
])("trains with %j", async (options) => {
  const { metrics, notices } = await run({ ...FORKING, max_steps: 2, ...options });
  expect(notices).toEqual([]);
  expect(metrics()[1]).toMatchObject({ "episodes/mean_branches": 2, skipped_updates: 0 });
  expect(metrics()[1].grad_norm).toBeGreaterThan(0);
});

it("replays each branch's routes, which under the same weights are those of a plain pass", async () => {
  const model = fixture("models/qwen3_5_moe_text");
  const options = {
    ...ONE_STEP,
    model,
    chat_template_path: join(AGENT_RUN.model, "chat_template.jinja"),
    router_aux_loss_coef: 0.1,
  };
  const routed = vi.spyOn(Engine.prototype, "route");
  onTestFinished(() => routed.mockRestore());
  const replayed = gradientIn((await run(options)).folder);
  expect(routed).not.toHaveBeenCalled();
  const wanted = gradientIn((await run({ ...options, router_replay: false })).folder);
  expect(routed).toHaveBeenCalled();
  expect(distance(wanted, replayed) / distance(wanted)).toBeLessThan(1e-4);
});

it("gives a reward the first prompt, the episode and its last turn", async () => {
  const [seen, said] = [[], []];
  async function agent(input) {
    const chat = [{ role: "user", content: `Q${input.row.n}` }];
    await ask(input, chat);
    said.push((await ask(input, [{ role: "user", content: "Aside" }])).content);
  }
  const { metrics } = await run({
    ...AGENT_RUN,
    agent,
    data: [{ n: 1 }, { n: 1 }],
    max_steps: 1,
    reward: (input) => seen.push(input),
    system_prompt: "S",
  });
  expect(seen.map(({ reply }) => reply.trim()).sort()).toEqual(said.sort());
  expect(seen[0].prompt.map(({ content }) => content)).toEqual(["S", "Q1"]);
  expect(seen[0].messages.map(({ role }) => role)).toEqual(["assistant", "user", "assistant"]);
  expect(metrics()[0]).toMatchObject({ reward: 4.5, "rewards/agent/failures": 0 });
});

it("trains on pictures, including one that comes in a later turn", async () => {
  const showing = (name) => {
    const url = `data:image/png;base64,${readFileSync(fixture("vision", name), "base64")}`;
    return { role: "user", content: [{ type: "image_url", image_url: { url } }] };
  };
  async function agent(input) {
    const chat = [];
    for (const next of [showing("small.png"), { role: "user", content: "More" }, showing("wide.png")])
      chat.push(next, await ask(input, [...chat, next]));
    return chat.at(-1).content.length;
  }
  const options = { model: fixture("vision/qwen3_vl"), max_steps: 1, vllm_importance_sampling_correction: true };
  const { metrics, completions, notices } = await run({ ...AGENT_RUN, ...options, agent, reuse_activations: false });
  expect(notices).toEqual([]);
  expect(metrics()[0]["sampling/sampling_logp_difference/max"]).toBeLessThan(1e-3);
  expect(Math.min(...completions().map(({ branches }) => branches.length))).toBe(2);
  expect(completions()[0].prompt).toEqual([{ role: "user", content: [{ type: "image" }] }]);
});

it("has one process's gradient on two and on shards, and resumes with a dedicated sampler", async () => {
  const agent = await agentFile(`export default ${forking}`);
  const one = gradientIn((await run(ONE_STEP)).folder);
  const two = await run({
    ...ONE_STEP,
    agent,
    agent_workers: 1,
    processes: 2,
    per_device_train_batch_size: 4,
    zero_stage: 2,
  });
  expect(distance(one, gradientIn(two.folder)) / distance(one)).toBeLessThan(1e-3);

  const sharded = { processes: 3, sampler_processes: 1, per_device_train_batch_size: 4, zero_stage: 3 };
  const three = await run({ ...ONE_STEP, agent, agent_workers: 1, ...sharded });
  expect(distance(one, gradientIn(three.folder)) / distance(one)).toBeLessThan(1e-3);

  const ahead = {
    ...AGENT_RUN,
    agent,
    agent_workers: 1,
    processes: 2,
    sampler_processes: 1,
    max_staleness: 1,
    max_steps: 2,
    save_steps: 1,
  };
  const whole = await run(ahead);
  const resumed = await run({ ...ahead, resume_from_checkpoint: join(whole.folder, "checkpoint-1") });
  expect(resumed.completions()).toEqual(asRepeated(whole.completions().filter(({ step }) => step === 2)));
});
