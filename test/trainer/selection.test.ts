// The fixture comes from test/oracles/make_evaluation.py.
import { readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, it } from "vitest";
import { fixture, readJson } from "../support/models.js";
import { run, supervise } from "../support/runs.js";
import { scratchFolder } from "../support/scratch.js";
import { checkpointsIn, scripted } from "./scripted.js";

const { rankings } = readJson(fixture("evaluation.json"));
const BEST = { load_best_model_at_end: true, save_total_limit: 1 };
const bytesOf = (...path: string[]) => readFileSync(join(...path));

it.for(rankings)(
  "stops and keeps checkpoints as transformers does: $options",
  async ({ options, values, ...expected }) => {
    const { folder, result, weights } = await run({
      ...scripted([0.5, ...values]),
      ...BEST,
      ...options,
      save_steps: 1,
    });
    expect({ last: result.step, best: result.best.step, kept: checkpointsIn(folder) }).toEqual(expected);
    expect(weights().equals(bytesOf(folder, `checkpoint-${expected.best}`, "model.safetensors"))).toBe(true);
  },
);

it("saves a new best between checkpoints, never chooses step 0, and warns that it was better", async () => {
  const { folder, result, notices, weights } = await run({
    ...scripted([9, 1, 3, 2, 2]),
    metric_for_best_model: "reward",
  });
  expect(checkpointsIn(folder)).toEqual(["checkpoint-1", "checkpoint-2", "checkpoint-4"]);
  expect(result.best).toEqual({ step: 2, metric: "eval_reward", value: 3 });
  expect(notices).toContain("No checkpoint is better than the model before training, whose eval_reward was 9.000.");
  expect(weights().equals(bytesOf(folder, "checkpoint-4/model.safetensors"))).toBe(true);
});

it("resumes to the same best and the same early stop, from a stop in the best step's evaluation", async () => {
  const [values, options] = [[0, 1, 3, 2, 2, 9, 9], { ...BEST, early_stopping_patience: 2 }];
  const straight = await run({ ...scripted(values), ...options });
  expect(readJson(straight.folder, "finished.json")).toMatchObject({ step: 4, model_step: 2, stopped_early: true });
  const output_dir = await scratchFolder();
  const resumed = { ...options, output_dir, resume_from_checkpoint: true };
  for (const last of [2, 3]) {
    const stop = new AbortController();
    const stopping = scripted(values, (step) => step === last && stop.abort("stop"));
    await expect(run({ ...stopping, ...resumed, signal: stop.signal })).rejects.toBe("stop");
  }
  for (const isFinished of [false, true, false]) {
    if (!isFinished) rmSync(join(output_dir, "finished.json"), { force: true });
    const { result, weights } = await run({ ...scripted(values), ...resumed });
    expect([result.step, result.best, checkpointsIn(output_dir)]).toEqual([
      4,
      straight.result.best,
      ["checkpoint-2", "checkpoint-4"],
    ]);
    expect(weights().equals(straight.weights())).toBe(true);
  }
  const patient = { early_stopping_patience: 5, resume_from_checkpoint: join(output_dir, "checkpoint-4") };
  expect((await run({ ...scripted(values), ...resumed, ...patient })).result).toMatchObject({
    step: 6,
    best: { step: 5 },
  });
});

it("saves a checkpoint from another folder again, if its pending evaluation is the best", async () => {
  const [values, stop, output_dir] = [[0, 2, 1], new AbortController(), await scratchFolder()];
  const stopping = scripted(values, (step) => step === 1 && stop.abort("stop"));
  await expect(run({ ...stopping, output_dir, signal: stop.signal })).rejects.toBe("stop");
  const { weights } = await run({
    ...scripted(values),
    ...BEST,
    resume_from_checkpoint: join(output_dir, "checkpoint-1"),
  });
  expect(weights().equals(bytesOf(output_dir, "checkpoint-1/model.safetensors"))).toBe(true);
});

it("says so when the best checkpoint has been deleted, and chooses among the rest", async () => {
  const values = [0, 5, 1, 2];
  const { folder } = await run({ ...scripted(values), ...BEST, max_steps: 2 });
  rmSync(join(folder, "checkpoint-1"), { recursive: true });
  const { result, notices } = await run({
    ...scripted(values),
    ...BEST,
    output_dir: folder,
    resume_from_checkpoint: true,
  });
  expect(notices).toContainEqual(expect.stringMatching(/^Step 1 has the best eval_reward so far, but no checkpoint/));
  expect(result.best.step).toBe(3);
});

it("merges the best adapter", async () => {
  const options = { ...scripted([0, 2, 1]), lora_r: 2, merge_lora: true };
  const [best, short] = [
    await run({ ...options, ...BEST }),
    await run({ ...scripted([0, 2]), lora_r: 2, merge_lora: true }),
  ];
  for (const file of ["adapter_model.safetensors", "merged/model.safetensors"])
    expect(bytesOf(best.folder, file).equals(bytesOf(short.folder, file)), file).toBe(true);
});

it("takes the lowest loss of a supervised run, from shards on two processes", async () => {
  const data = join(await scratchFolder(), "rows.jsonl");
  writeFileSync(
    data,
    ["a", "b", "c", "d", "e", "f"].map((word) => `{"prompt": "Say ${word}", "completion": " ${word}"}\n`).join(""),
  );
  const sharded = { processes: 2, zero_stage: 3, per_device_train_batch_size: 2, threads: 1 };
  const evaluating = { test_split_size: 2, eval_strategy: "epoch", reward: "length", max_completion_length: 4 };
  const options = { data, max_steps: 5, learning_rate: 0.3, save_strategy: "best", load_best_model_at_end: true };
  const { folder, metrics, result, weights } = await supervise({ ...sharded, ...evaluating, ...options });
  const [lowest] = metrics()
    .slice(1)
    .sort((a, b) => a.eval_loss - b.eval_loss);
  expect(lowest.step).toBeLessThan(5);
  expect(result.best).toEqual({ step: lowest.step, metric: "eval_loss", value: lowest.eval_loss });
  expect(lowest.eval_reward).toBeTypeOf("number");
  expect(weights().equals(bytesOf(folder, `checkpoint-${lowest.step}/model.safetensors`))).toBe(true);
});

it.for([
  [{ ...BEST, eval_strategy: "no" }, /load_best_model_at_end .* compares evaluations/],
  [{ ...BEST, save_strategy: "no" }, /needs checkpoints/],
  [{ metric_for_best_model: "eval_loss" }, /only a supervised run's evaluation has a loss/],
  [{ metric_for_best_model: "accuracy" }, /accuracy is not a metric. The evaluation has reward, /],
])("refuses %j before any step", async ([options, message]) => {
  const steps: number[] = [];
  const refused = run({ ...scripted([0, 1], (step) => steps.push(step)), ...options });
  await expect(refused).rejects.toMatchObject({ code: "BAD_OPTION", message: expect.stringMatching(message) });
  expect(steps).not.toContain(1);
});
