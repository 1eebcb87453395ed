import { readdirSync } from "node:fs";
import { cp, mkdir, readFile, rm, truncate, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { afterEach, describe, expect, it, vi } from "vitest";
import { dropLinesAfter } from "../../lib/common/json-lines.js";
import { Engine } from "../../lib/policy/engine.js";
import { OutputFolder } from "../../lib/runs/output-folder.js";
import { decodeState, encodeState } from "../../lib/runs/state.js";
import { asRepeated } from "../support/device.js";
import { changedModel, fixture } from "../support/models.js";
import { residue, run } from "../support/runs.js";
import { scratchFolder } from "../support/scratch.js";
import { distance, readTensors, sameWeights } from "../support/tensors.js";

afterEach(() => vi.restoreAllMocks());

const BASE = { max_steps: 8, logging_steps: 2 };
const untimed = ({ metrics }) => metrics().map(({ step_time, ...rest }) => rest);
const checkpointsIn = (folder) =>
  readdirSync(folder)
    .filter((name) => name.includes("checkpoint"))
    .sort();

function expectSameRun(actual, expected) {
  expect(sameWeights(actual.weights(), expected.weights())).toBe(true);
  expect(untimed(actual)).toEqual(asRepeated(untimed(expected)));
  expect(actual.completions()).toEqual(asRepeated(expected.completions()));
}

/** Aborts a run as the engine's `method` is called for the `nth` time. */
async function interrupted(options, method = "forwardBackward", nth = 4) {
  const stop = new AbortController();
  const original = Engine.prototype[method];
  const spy = vi.spyOn(Engine.prototype, method).mockImplementation(function (...args) {
    const result = original.apply(this, args);
    if (spy.mock.calls.length === nth) stop.abort(new Error("stopped"));
    return result;
  });
  const folder = await scratchFolder();
  await expect(run({ ...BASE, ...options, output_dir: folder, signal: stop.signal })).rejects.toThrow("stopped");
  spy.mockRestore();
  return folder;
}

const resume = (folder, options = {}) => run({ ...BASE, resume_from_checkpoint: true, ...options, output_dir: folder });

describe.for([
  ["the defaults", {}],
  ["rollouts not yet used", { steps_per_generation: 2, num_iterations: 2, beta: 0.1 }],
  ["a moving reference", { beta: 0.2, sync_ref_model: true, ref_model_sync_steps: 2 }],
  [
    "adaptive entropy and refills",
    { use_adaptive_entropy: true, entropy_target: 9, dynamic_sampling: true, num_generations: 2 },
  ],
  [
    "RLOO on GPT-2, over an epoch's end",
    { algorithm: "rloo", model: fixture("models/gpt2"), gradient_accumulation_steps: 2 },
  ],
  [
    "routes not yet replayed",
    { model: fixture("models/qwen3_5_moe_text"), steps_per_generation: 2, num_iterations: 2, beta: 0.1 },
  ],
  ["PPO", { algorithm: "ppo", batch_size: 8, mini_batch_size: 4, ppo_epochs: 1, horizon: 30, use_score_scaling: true }],
])("a resumed run with %s", ([, options]) => {
  it.for([
    ["sample", 2],
    ["forwardBackward", 4],
    ["step", 3],
  ])("is bit-identical after a stop in %s", async ([method, nth]) => {
    const folder = await interrupted(options, method, nth);
    expect(checkpointsIn(folder)).toHaveLength(1);
    expectSameRun(await resume(folder, options), await run({ ...BASE, ...options }));
  });
});

it("drops what a killed run logged after its last checkpoint, a torn line included", async () => {
  const whole = await run({ ...BASE, save_steps: 3 });
  const folder = await scratchFolder();
  for (const name of ["checkpoint-3", "run_config.json", "metrics.jsonl", "completions.jsonl"]) {
    await cp(join(whole.folder, name), join(folder, name), { recursive: true });
  }
  await truncate(join(folder, "metrics.jsonl"), (await readFile(join(folder, "metrics.jsonl"))).indexOf("\n") + 40);
  await mkdir(join(folder, ".checkpoint-6.partial"));
  expectSameRun(await resume(folder), whole);
  expect(checkpointsIn(folder)).toEqual(["checkpoint-3", "checkpoint-8"]);
});

it("passes over a checkpoint that is cut, and says so", async () => {
  const whole = await run({ ...BASE, save_steps: 3 });
  const folder = await scratchFolder();
  await cp(whole.folder, folder, { recursive: true });
  await rm(join(folder, "finished.json"));
  await truncate(join(folder, "checkpoint-8/resume/adam_first_moments.safetensors"), 100);
  await truncate(join(folder, "checkpoint-6/state.msgpack"), 100);
  const resumed = await resume(folder);
  expect(resumed.notices.slice(0, 2)).toEqual([
    expect.stringMatching(/checkpoint-8.*100 bytes/),
    expect.stringMatching(/checkpoint-6.*damaged/),
  ]);
  expectSameRun(resumed, whole);
});

it("keeps later checkpoints when it goes back to an earlier one", async () => {
  const { folder } = await run({ ...BASE, save_steps: 3 });
  await resume(folder, { resume_from_checkpoint: join(folder, "checkpoint-3"), max_steps: 4 });
  const aside = readdirSync(folder).find((name) => name.startsWith("superseded-"));
  expect(checkpointsIn(folder)).toEqual(["checkpoint-3", "checkpoint-4"]);
  expect(checkpointsIn(join(folder, aside))).toEqual(["checkpoint-6", "checkpoint-8"]);
});

it("accepts another division of the same batch, in another folder", async () => {
  const from = join(await interrupted({}), "checkpoint-3");
  const resumed = await resume(await scratchFolder(), {
    resume_from_checkpoint: from,
    per_device_train_batch_size: 2,
    gradient_accumulation_steps: 4,
  });
  const [actual, expected, before] = [resumed.folder, (await run(BASE)).folder, from].map((path) =>
    readTensors(join(path, "model.safetensors")),
  );
  expect(distance(actual, expected) / distance(expected, before)).toBeLessThan(1e-3);
});

it("starts afresh with no checkpoint, and just ends when the run has finished", async () => {
  const first = await resume(await scratchFolder(), { save_strategy: "no" });
  expectSameRun(first, await run(BASE));
  const again = await resume(first.folder, { save_strategy: "no" });
  expect(again.result.step).toBe(8);
  expect(again.notices).toEqual([expect.stringContaining("already finished")]);
  await expect(resume(first.folder, { max_steps: 9 })).rejects.toThrow(/no checkpoint of that step/);
});

it("lengthens a finished run", async () => {
  const options = { lr_scheduler_type: "constant" };
  const { folder } = await run({ ...BASE, ...options, max_steps: 4 });
  expectSameRun(await resume(folder, options), await run({ ...BASE, ...options }));
});

it("keeps only the newest checkpoints, and each loads as a model", async () => {
  const { folder, weights } = await run({ max_steps: 5, save_steps: 1, save_total_limit: 2, save_only_model: true });
  expect(checkpointsIn(folder)).toEqual(["checkpoint-4", "checkpoint-5"]);
  expect(readdirSync(join(folder, "checkpoint-5/resume"))).toEqual([]);
  expect(sameWeights((await run({ model: join(folder, "checkpoint-5"), reward: () => 0 })).weights(), weights())).toBe(
    true,
  );
});

it("makes up an evaluation that was interrupted", async () => {
  const options = { max_steps: 2, eval_data: [{ prompt: "a" }] };
  const folder = await interrupted(options, "sample", 3);
  expectSameRun(await resume(folder, options), await run({ ...BASE, ...options }));
});

it("saves the tokenizer even when --model has been rotated away", async () => {
  const folder = await interrupted({});
  await resume(folder, { model: join(folder, "checkpoint-3"), save_steps: 1, save_total_limit: 1 });
  expect(checkpointsIn(folder)).toEqual(["checkpoint-8"]);
  expect(readdirSync(join(folder, "checkpoint-8"))).toContain("tokenizer.json");
});

it("saves nothing from a model that has diverged", async () => {
  const folder = await scratchFolder();
  await expect(run({ learning_rate: 1e30, output_dir: folder })).rejects.toThrow(/logits are not finite/);
  expect(checkpointsIn(folder)).toEqual([]);
});

it("cuts a log only at a newline", async () => {
  const path = join(await scratchFolder(), "log.jsonl");
  const first = `${JSON.stringify({ step: 1, completion: "a\u2028é" })}\n`;
  await writeFile(path, `${first}{"step":2}`);
  await dropLinesAfter(path, 5);
  expect(await readFile(path, "utf8")).toBe(first);
});

describe("a run is refused", () => {
  it("where a named checkpoint would overwrite another run, or a model that no checkpoint has", async () => {
    const mine = await interrupted({});
    const named = { resume_from_checkpoint: join(mine, "checkpoint-3"), save_strategy: "no" };
    await expect(resume((await run({ max_steps: 1 })).folder, named)).rejects.toThrow(/is not part of/);
    await resume(mine, named);
    await expect(resume(mine, named)).rejects.toThrow(/step 8 that no checkpoint has/);
  });

  it.for([{ rope_theta: 7 }, { eos_token_id: 5 }])("when --model's config now has %j", async (change) => {
    await expect(resume(await interrupted({}), { model: await changedModel("qwen2", change) })).rejects.toThrow(
      /another architecture/,
    );
  });

  it("in a folder that is not empty", async () => {
    const folder = await scratchFolder();
    await writeFile(join(folder, "notes.txt"), "mine");
    await expect(run({ output_dir: folder })).rejects.toThrow(/is not empty. Add --resume-from-checkpoint/);
    await expect(resume(folder)).rejects.toThrow(/not a run's folder/);
    expect(readdirSync(folder)).toEqual(["notes.txt"]);
  });

  it.for([
    [{ learning_rate: 0.5 }, /learning_rate was 0.001 and is now 0.5/],
    [{ data: [{ prompt: "a" }, { prompt: "b" }] }, /--data holds other rows/],
    [{ model: fixture("models/llama") }, /--model has another architecture/],
    [{ reward: [residue, "eos"] }, /reward was/],
  ])("when it resumes with %j", async ([change, text]) => {
    await expect(resume(await interrupted({}), change)).rejects.toThrow(text);
  });

  it("when the reference model has other weights", async () => {
    const folder = await interrupted({ beta: 0.1 });
    await expect(resume(folder, { beta: 0.1, model: join(folder, "checkpoint-3") })).rejects.toThrow(
      /reference of the KL penalty/,
    );
  });

  it("when its checkpoint has no optimizer, or a newer format", async () => {
    const folder = await interrupted({ save_only_model: true });
    await expect(resume(folder)).rejects.toThrow(/no optimizer state/);
    const path = join(folder, "checkpoint-3/state.msgpack");
    await writeFile(path, encodeState(decodeState(await readFile(path), path), 99));
    await expect(resume(folder)).rejects.toThrow(/format 99.*Upgrade/);
  });

  it("when the disk has no room for its checkpoints", async () => {
    vi.spyOn(OutputFolder.prototype, "freeBytes").mockResolvedValue(1e6);
    await expect(run({ ...BASE, save_steps: 1 })).rejects.toThrow(
      /free, but the model and 8 checkpoints.*--save-total-limit/,
    );
    expect(checkpointsIn((await run({ ...BASE, save_steps: 1, save_total_limit: 1 })).folder)).toEqual([
      "checkpoint-8",
    ]);
  });
});
