// A policy's saved state, and a policy on several ranks.
import { lstatSync, readdirSync, readFileSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { expect, it } from "vitest";
import { loadPolicy } from "../../lib/index.js";
import { asRepeated, DEVICE, needDevices } from "../support/device.js";
import { fixture } from "../support/models.js";
import { residue, run } from "../support/runs.js";
import { scratchFolder } from "../support/scratch.js";
import { largestGap } from "../support/tensors.js";

function load(options = {}, model = fixture("models/qwen2")) {
  needDevices(options.processes);
  return loadPolicy(model, { device: DEVICE, dtype: "float32", threads: 1, ...options });
}
const PROMPTS = ["2+3=", "Name a colour:", "Why?"];
const probe = async (policy) => (await policy.logprobs([{ prompt: "abc", tokens: [5, 6, 7, 8] }]))[0];

/** One step of a user's loop. Gives the completions, and then what the model says to a fixed row. */
async function step(policy, seed, isPpo = false) {
  const groups = await policy.sample(PROMPTS, { n: 3, maxTokens: 6, seed });
  const rows = groups.flatMap((samples, index) => samples.map(({ tokens }) => ({ prompt: PROMPTS[index], tokens })));
  const rewardOf = ({ tokens }) => residue({ completionIds: tokens }) - 2;
  if (isPpo)
    await policy.ppoStep(
      rows.map((row) => ({ ...row, score: rewardOf(row) })),
      { learningRate: 1e-3 },
    );
  else {
    await policy.forwardBackward(rows.map((row) => ({ ...row, advantage: rewardOf(row) })));
    await policy.step({ learningRate: 1e-3 });
  }
  return { rows, logprobs: await probe(policy) };
}

const PPO = { ppo: { miniBatchSize: 3, ppoEpochs: 2, horizon: 10 } };

it.for([{}, { lora: { r: 2, dropout: 0.1 } }, PPO])(
  "goes on from a saved state as if never stopped: %j",
  async (options) => {
    const [folder, isPpo] = [await scratchFolder(), "ppo" in options];
    await using first = await load(options);
    for (const seed of [1, 2]) {
      await step(first, seed, isPpo);
      await first.saveState(folder);
    }
    await using second = await load(options);
    await second.forwardBackward([{ prompt: "dropped", tokens: [1], advantage: 1 }]);
    await second.loadState(folder);
    for (const seed of [3, 4])
      expect(await step(second, seed, isPpo)).toEqual(asRepeated(await step(first, seed, isPpo)));
  },
);

it("saves an adapter of a model with a relative path after the directory has changed", async () => {
  const [home, folder] = [process.cwd(), await scratchFolder()];
  await using policy = await load({ lora: { r: 2 } }, "test/fixtures/models/qwen2");
  process.chdir(folder);
  await Promise.all([policy.saveState("state"), policy.save("merged", { merged: true })]).finally(() =>
    process.chdir(home),
  );
  expect(readdirSync(folder).sort()).toEqual(["merged", "state"]);
});

it("loads a run's checkpoint", async () => {
  const { folder } = await run({ save_steps: 3 });
  await using policy = await load();
  await using trained = await load({}, folder);
  await policy.loadState(join(folder, "checkpoint-3"));
  expect(await probe(policy)).toEqual(asRepeated(await probe(trained)));
});

it("loads a run's adapter only on the base that it was trained on", async () => {
  const { folder } = await run({ save_steps: 3, lora_r: 2 });
  const [checkpoint, otherBase] = [join(folder, "checkpoint-3"), await scratchFolder()];
  const lora = { r: 2, alpha: 32, targetModules: ["all-linear"] };
  await using policy = await load({ lora });
  await policy.loadState(checkpoint);
  await policy.save(otherBase, { merged: true });
  await using other = await load({ lora }, otherBase);
  await expect(other.loadState(checkpoint)).rejects.toThrow("trained on another base");
});

it("refuses a damaged state, another model's, or a plain model, and stays as it was", async () => {
  const [damaged, foreign] = [await scratchFolder(), await scratchFolder()];
  await using policy = await load();
  await using other = await load({}, fixture("models/llama"));
  await Promise.all([policy.saveState(damaged), other.saveState(foreign)]);
  const file = join(damaged, "resume/adam_second_moments.safetensors");
  writeFileSync(file, readFileSync(file).fill(1, 9000, 9004));
  const { logprobs } = await step(policy, 1);
  for (const folder of [damaged, foreign, fixture("models/qwen2")])
    await expect(policy.loadState(folder)).rejects.toMatchObject({ code: "BAD_CHECKPOINT" });
  expect(await probe(policy)).toEqual(asRepeated(logprobs));
});

it("refuses a state without a value head for PPO", async () => {
  const folder = await scratchFolder();
  await using plain = await load();
  await using policy = await load(PPO);
  await plain.saveState(folder);
  const refusal = { code: "BAD_CHECKPOINT", message: expect.stringContaining("no value head") };
  await expect(policy.loadState(folder)).rejects.toMatchObject(refusal);
});

it("never saves a state over a user's files", async () => {
  const folder = await scratchFolder();
  await using policy = await load();
  await policy.saveState(folder);
  for (const name of ["notes.txt", "resume/loop.json"]) {
    writeFileSync(join(folder, name), "mine");
    await expect(policy.saveState(folder)).rejects.toThrow(name);
    rmSync(join(folder, name));
  }
  await expect(policy.saveState(".")).rejects.toThrow("working directory");
});

it("saves a state through a symbolic link, and keeps it if the policy is closed during the next save", async () => {
  const [folder, link] = [await scratchFolder(), join(await scratchFolder(), "latest")];
  symlinkSync(folder, link);
  await using policy = await load();
  await policy.saveState(link);
  await policy.saveState(link);
  await Promise.all([expect(policy.saveState(link)).rejects.toMatchObject({ code: "CLOSED" }), policy.close()]);
  expect(lstatSync(link).isSymbolicLink()).toBe(true);
  expect(readdirSync(folder)).toContain("policy_state.json");
});

it.for([{ zeroStage: 0 }, { zeroStage: 3 }, { zeroStage: 2, ...PPO }])(
  "on two ranks gives the samples and weights of one, and a state that one loads: %j",
  async ({ zeroStage, ...options }) => {
    const [folder, isPpo] = [await scratchFolder(), "ppo" in options];
    await using two = await load({ ...options, zeroStage, processes: 2 });
    await using one = await load(options);
    async function expectSameStep(seed, alone) {
      const [ours, theirs] = [await step(two, seed, isPpo), await step(alone, seed, isPpo)];
      expect(ours.rows).toEqual(theirs.rows);
      expect(largestGap(ours.logprobs, theirs.logprobs)).toBeLessThan(2e-3);
    }
    await expectSameStep(1, one);
    await two.saveState(folder);
    await using later = await load(options);
    await later.loadState(folder);
    await expectSameStep(2, later);
  },
);

const ROW = { prompt: "abc", tokens: [5, 6], advantage: 1 };

it.for([undefined, 1, 2])("on two ranks accumulates the gradient of several calls, at stage %s", async (zeroStage) => {
  async function gradNormOn(processes) {
    await using policy = await load({ processes, zeroStage });
    await policy.forwardBackward([ROW, { ...ROW, prompt: "d" }]);
    await policy.forwardBackward([{ ...ROW, tokens: [7] }]);
    return (await policy.step({ learningRate: 0 })).gradNorm;
  }
  expect((await gradNormOn(2)) / (await gradNormOn(1))).toBeCloseTo(1, 3);
});

it("on two ranks survives a refused call and an aborted one, and refuses calls after close", async () => {
  const policy = await load({ processes: 2, zeroStage: 1 });
  await policy.forwardBackward([ROW]);
  await expect(policy.logprobs([ROW], { reference: true })).rejects.toMatchObject({ code: "BAD_OPTION" });
  expect((await policy.step({ learningRate: 0 })).gradNorm).toBeGreaterThan(0);
  const folder = await scratchFolder();
  await expect(policy.loadState(folder)).rejects.toMatchObject({ code: "BAD_CHECKPOINT" });
  writeFileSync(join(folder, "policy_state.json"), "{");
  await expect(policy.saveState(folder)).rejects.toMatchObject({ code: "BAD_OPTION" });
  await expect(policy.sample(["a"], { onToken() {} })).rejects.toThrow("onToken");
  const stop = new AbortController();
  const aborted = policy.sample(["a"], { n: 50, maxTokens: 50, signal: stop.signal });
  setTimeout(() => stop.abort("enough"));
  await expect(aborted).rejects.toBe("enough");
  expect(await policy.sample(["a"], { maxTokens: 2 })).toHaveLength(1);
  const busy = expect(policy.sample(["a"], { n: 2000, maxTokens: 1000 })).rejects.toMatchObject({ code: "CLOSED" });
  await sleep(50);
  await Promise.all([policy.close(), busy]);
  await expect(policy.sample(["a"])).rejects.toMatchObject({ code: "CLOSED" });
});

it("on two ranks rejects a model that cannot be loaded", async () => {
  await expect(load({ processes: 2, memoryLimit: 0.001 })).rejects.toMatchObject({ code: expect.any(String) });
});
