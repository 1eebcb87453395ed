// Agents that go wrong, and options that do not go with one.
import { existsSync } from "node:fs";
import { join } from "node:path";
import { expect, it } from "vitest";
import { defer } from "../../../lib/common/deferred.js";
import { run } from "../../support/runs.js";
import { scratchFolder } from "../../support/scratch.js";
import { AGENT_RUN, agentFile, ask, forking, misbehaving } from "./support.js";

const HELLO = [{ role: "user", content: "Hello" }];

/** Two rollouts of each row, in one step. */
async function rewardsByKind(kinds, options) {
  const data = kinds.map((kind) => ({ kind }));
  const sizes = { num_generations: 2, per_device_train_batch_size: 2 * kinds.length, max_steps: 1 };
  const { completions, ...rest } = await run({ ...AGENT_RUN, ...sizes, data, ...options });
  const of = (row) => completions().filter((line) => line.row === row);
  return { ...rest, rewards: kinds.map((_, row) => of(row).map(({ reward }) => reward)), of };
}

it("loses only the rollouts that throw, hang, return nothing or never ask", async () => {
  const { rewards, notices } = await rewardsByKind(["fine", "throw", "hang", "silent", "idle"], {
    agent: misbehaving,
    agent_timeout: 2,
  });
  expect(rewards).toEqual([[1, 1], ...Array(4).fill([null, null])]);
  expect(notices.join()).toMatch(/misbehaving failed on 8 of 10/);
});

it("hides the rollout's key in an error, and scores failures if asked", async () => {
  const { rewards, notices } = await rewardsByKind(["throw", "fine"], { agent: misbehaving, reward_on_failure: -1 });
  expect(rewards).toEqual([
    [-1, -1],
    [1, 1],
  ]);
  expect(notices.join()).toMatch(/threw .*bad <secret withheld>/);
});

it("runs again, from nothing, a rollout that another took down with its worker", async () => {
  const agent = await agentFile(`export default ${misbehaving}`);
  const { rewards, of } = await rewardsByKind(["exit", "fine", "fine"], { agent, agent_workers: 1 });
  expect(rewards).toEqual([
    [null, null],
    [1, 1],
    [1, 1],
  ]);
  expect([...of(1), ...of(2)].map(({ messages }) => messages.length)).toEqual([1, 1, 1, 1]);
});

it("ends a rollout that never yields", async () => {
  const agent = await agentFile(`export default ${misbehaving}`);
  const { rewards } = await rewardsByKind(["spin", "fine"], {
    agent,
    agent_timeout: 1,
    agent_concurrency: 2,
    agent_workers: 2,
  });
  expect(rewards).toEqual([
    [null, null],
    [1, 1],
  ]);
});

it("runs 256 rollouts at once, each with a key that works only for itself and only until it returns", async () => {
  const [inputs, everyone] = [[], defer()];
  async function agent(input) {
    if (inputs.push(input) === 256) everyone.resolve();
    await everyone.promise;
    if (input === inputs[0]) await expect(ask({ ...input, apiKey: inputs[1].apiKey }, HELLO)).rejects.toThrow("401");
    if (inputs.length > 256) await expect(ask(inputs[0], HELLO)).rejects.toThrow("401");
    return (await ask(input, HELLO)).content.length;
  }
  const sizes = { num_generations: 128, per_device_train_batch_size: 256, max_steps: 2 };
  const { metrics } = await run({ ...AGENT_RUN, ...sizes, agent, agent_timeout: 60 });
  expect(metrics().map((line) => line["rewards/agent/failures"])).toEqual([0, 0]);
  expect(new Set(inputs.flatMap(({ baseURL, apiKey }) => [baseURL, apiKey])).size).toBe(1024);
});

it("saves and stops on a signal while agents wait", async () => {
  const [stop, output_dir, signals] = [new AbortController(), await scratchFolder(), []];
  async function agent(input) {
    if (signals.push(input.signal) <= 8) return forking(input);
    stop.abort(new Error("enough"));
    return new Promise(() => {});
  }
  await expect(run({ ...AGENT_RUN, agent, output_dir, signal: stop.signal })).rejects.toThrow("enough");
  expect([existsSync(join(output_dir, "checkpoint-1")), signals[8].aborted]).toEqual([true, true]);
});

it.for([
  [{ agent: "missing.js" }, "missing.js does not exist"],
  [{ environment: "examples/environments/calculator.js" }, "cannot both be given"],
  [{ processes: 2 }, "agent must be a file"],
  [{ token_weight_span: 0.5 }, "needs groups with one prompt"],
  [{ reward: "eos", reward_weights: [1] }, "makes the rewards eos, forking"],
])("refuses %j", async ([options, message]) => {
  await expect(run({ ...AGENT_RUN, agent: forking, ...options })).rejects.toThrow(message);
});

it("refuses a file without an agent, and a plan that samples from shards", async () => {
  await expect(run({ ...AGENT_RUN, agent: await agentFile("") })).rejects.toThrow("no function as its default export");
  const agent = await agentFile("export default () => 0");
  const shards = { processes: 2, zero_stage: 3 };
  await expect(run({ ...AGENT_RUN, ...shards, agent })).rejects.toThrow("needs whole weights");
});
