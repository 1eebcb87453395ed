// bin/train.js, run as a user runs it.
import { existsSync, readdirSync } from "node:fs";
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { expect, it, vi } from "vitest";
import { Display } from "../../lib/cli/display.js";
import { fixture, readJson } from "../support/models.js";
import { command, flagsOf, residue, resultsIn, SMALL_RUN, startCommand } from "../support/runs.js";
import { scratchFolder } from "../support/scratch.js";

async function setUp(options = {}, source = `export default ${residue}`) {
  const folder = await scratchFolder();
  const reward = join(folder, "mine.js");
  await writeFile(reward, source);
  const output = join(folder, "out");
  return { ...resultsIn(output), args: flagsOf({ ...SMALL_RUN, reward, output_dir: output, ...options }) };
}

it("prints a summary and plain lines, and can be run again from its run_config.json", async () => {
  const first = await setUp();
  const { status, stdout, stderr } = await command(first.args);
  expect({ status, stderr }).toEqual({ status: 0, stderr: "" });
  expect(stdout).toMatch(/model: .*qwen2.*\n +device: cpu.*\nprecision: float32/);
  expect(stdout).toContain("each step: 2 prompts × 4 completions");
  expect(stdout).toMatch(/^step 3\/3 {2}reward \d\.\d+ {2}\d+ tokens\/s {2}0s left$/m);
  expect(stdout).not.toContain("\u001b");

  const second = resultsIn(await scratchFolder());
  await command(["--config", join(first.folder, "run_config.json"), "--output-dir", second.folder]);
  expect(second.weights().equals(first.weights())).toBe(true);
});

it.for([
  [{ lerning_rate: 1 }, /--lerning_rate.*learning.rate/],
  [{ num_generations: 3 }, /num.generations/],
  [{ data: "missing.jsonl" }, /missing.jsonl/],
  [{ prompt_column: "question" }, /rows.jsonl, line 1: there is no column "question".*"prompt"/],
  [{ reward: "math" }, /rows.jsonl, line 1.*answer/],
  [{ reward: "maths" }, /maths.*math/],
  [{ model: fixture("trl") }, /has no config.json/],
  [{ model: "nobody/nothing" }, /nobody\/nothing.*HF_HUB_OFFLINE/],
  [{ device: "mps" }, /--device mps/],
  [{ resume_from_checkpoint: fixture("trl/model") }, /is not a Cohort checkpoint/],
])("exits with 2 and one line for %j", async ([options, text]) => {
  const { args, folder } = await setUp(options);
  const { status, stderr } = await command(args);
  expect(stderr).toMatch(/^error: .*\n$/);
  expect(stderr).toMatch(text);
  expect(status).toBe(2);
  expect(existsSync(folder)).toBe(false);
});

it("exits with 1 after a checkpoint when a reward always throws", async () => {
  const { args, folder } = await setUp(
    { max_steps: 9 },
    "export default () => { throw new Error('\\u001b[2Jbroken'); }",
  );
  const { status, stderr } = await command(args);
  expect(stderr).toMatch(/Reward mine failed on 8 of 8 completions.*broken/);
  expect(stderr).not.toContain("\u001b");
  expect(status).toBe(1);
  expect(readdirSync(folder)).toContain("checkpoint-3");
});

it("goes on when a reward never returns for some completion", async () => {
  const source = "export default ({ row }) => { while (row.prompt === 'Q'); return 1; }";
  const { args, metrics } = await setUp(
    { reward_timeout: 0.3, shuffle_dataset: false, num_generations: 2, per_device_train_batch_size: 4 },
    source,
  );
  expect((await command(args)).status).toBe(0);
  expect(metrics().map((line) => line["rewards/mine/failures"])).toEqual([0, 2, 0]);
});

it.for([
  ["SIGINT", 130],
  ["SIGTERM", 143],
])("saves on %s to its process group, and resumes to the same weights", async ([signal, expected]) => {
  const options = { max_steps: 80, logging_steps: 7 };
  const { args, folder, weights, metrics } = await setUp(options);
  const running = startCommand(args);
  await vi.waitFor(() => expect(running.output.stdout).toContain("step 1/"), { timeout: 60_000, interval: 5 });
  process.kill(-running.child.pid, signal);
  const { status, stdout, stderr } = await running.ended;
  expect(stdout).toMatch(/saved the checkpoint in .*checkpoint-\d+/);
  expect(stderr).not.toContain("failed");
  expect(status).toBe(expected);
  expect(readdirSync(folder)).not.toContain("model.safetensors");

  expect((await command([...args, "--resume-from-checkpoint"])).stdout).toContain("resumed from");
  const unbroken = await setUp(options);
  await command(unbroken.args);
  expect(weights().equals(unbroken.weights())).toBe(true);
  expect(metrics().map(({ loss }) => loss)).toEqual(unbroken.metrics().map(({ loss }) => loss));
});

it("evaluates a model: mean reward, pass@k and a row for each completion", async () => {
  const { args, folder, completions } = await setUp({}, `export default (input) => Number((${residue})(input) === 0)`);
  const { status, stdout } = await command(["eval", ...args]);
  expect(status).toBe(0);
  expect(stdout).toMatch(/evaluation, 13 rows: {2}reward 0\.\d+ \[0\.\d+, 0\.\d+\] {2}pass@1 0\.\d+ {2}pass@2/);
  const passing = completions().filter(({ reward }) => reward === 1);
  expect(completions()).toHaveLength(52);
  expect(readJson(folder, "evaluation.json")).toMatchObject({
    rows: 13,
    reward: expect.closeTo(passing.length / 52),
    "pass@1": expect.closeTo(passing.length / 52),
    "pass@4": expect.closeTo(new Set(passing.map(({ row }) => row)).size / 13),
  });
});

it("keeps one live line on a terminal", () => {
  let screen = "";
  const terminal = { isTTY: true, columns: 120, write: (text) => (screen += text) };
  vi.stubEnv("TERM", "xterm");
  const display = new Display(terminal, terminal);
  vi.unstubAllEnvs();
  display.show({ type: "step", step: 5, totalSteps: 100, seconds: 2, sampledTokens: 300, metrics: { reward: 0.5 } });
  display.show({ type: "activity", activity: "sampling" });
  expect(screen).toMatch(/step 5\/100 \[-+\] {2}reward 0.500 {2}150 tokens\/s {2}3m10s left {2}sampling/);
  // As with num_iterations, where only some steps sample.
  screen = "";
  display.show({ type: "step", step: 6, totalSteps: 100, seconds: 2, sampledTokens: 0, metrics: { loss: 7 } });
  display.show({ type: "activity", activity: "training" });
  expect(screen).toContain("reward 0.500");
});

it("prints the run's pace even on the line of a step that did not sample", () => {
  let printed = "";
  const file = { write: (text) => (printed += text) };
  const display = new Display(file, file);
  display.show({ type: "step", step: 1, totalSteps: 2, seconds: 2, sampledTokens: 300, metrics: { reward: 0.5 } });
  display.show({ type: "step", step: 2, totalSteps: 2, seconds: 1, sampledTokens: 0, metrics: { loss: 7 } });
  expect(printed).toMatch(/step 2\/2 .* 100 tokens\/s/);
});
