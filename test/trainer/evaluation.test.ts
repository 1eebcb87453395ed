import { expect, it } from "vitest";
import { meanInterval } from "../../lib/common/intervals.js";
import { mean } from "../../lib/common/statistics.js";
import { chunks } from "../../lib/common/values.js";
import { resolveConfig } from "../../lib/trainer/config.js";
import { readLines } from "../support/models.js";
import { residue, run, supervise } from "../support/runs.js";

const evaluatedIn = (folder: string, step: number) =>
  readLines(folder, "eval_completions.jsonl").filter((line) => line.step === step);

it("evaluates before the first step unless told not to, with intervals over rows", async () => {
  const { folder, metrics } = await run({ test_split_size: 5, max_steps: 1 });
  const [before] = metrics();
  const byRow = chunks(
    evaluatedIn(folder, 0).map(({ reward }) => reward),
    4,
  ).map(mean);
  expect([before.step, byRow.length]).toEqual([0, 5]);
  for (const name of ["eval_reward", "eval_rewards/residue/mean"])
    expect([before[`${name}_ci_low`], before[`${name}_ci_high`]]).toEqual(meanInterval(byRow));
  expect(
    (await run({ test_split_size: 5, max_steps: 1, eval_on_start: false })).metrics().map(({ step }) => step),
  ).toEqual([1]);
});

it("evaluates greedily, once a row, and trains as it would have", async () => {
  const options = { test_split_size: 3, max_steps: 1, threads: 1 };
  const [plain, greedy, reseeded] = [
    await run(options),
    await run({ ...options, eval_temperature: 0 }),
    await run({ ...options, eval_temperature: 0, seed: 1 }),
  ];
  expect(evaluatedIn(greedy.folder, 0).map(({ group }) => group)).toEqual([0, 1, 2]);
  expect(evaluatedIn(greedy.folder, 0)).toEqual(evaluatedIn(reseeded.folder, 0));
  expect(greedy.weights().equals(plain.weights())).toBe(true);
});

it.for([
  [{ temperature: 0 }, {}, 0, 1],
  [{ temperature: 0 }, { num_generations: 4, num_generations_eval: 2 }, 0, 1],
  [{ temperature: 0, num_generations: 4 }, {}, 0, 4],
  [{}, { eval_temperature: 0, num_generations: 4 }, 0, 1],
  [{ num_generations: 2 }, { eval_temperature: 0 }, 0, 2],
  [{ temperature: 0.5 }, { eval_temperature: 0, num_generations: 4 }, 0.5, 4],
] as const)("the eval command takes %j over %j as temperature %f and %i completions", ([flags, file, ...expected]) => {
  const { config } = resolveConfig("eval", [
    { source: "flags", values: flags },
    { source: "file", values: { model: "m", data: "d", reward: "math", ...file } },
  ]);
  expect([config.eval_temperature ?? config.temperature, config.num_generations_eval]).toEqual(expected);
});

const turns = (word: string) => [
  { role: "user", content: `Say ${word}` },
  { role: "assistant", content: word },
];
const CHATS = ["a", "b", "c"].map((word) => ({ messages: turns(word) }));
const SUPERVISED = { data: CHATS, eval_data: CHATS, max_steps: 2, threads: 1 };
const REWARDED = { reward: residue, max_completion_length: 4, log_completions: true };

it("scores a supervised run's held-out rows with rewards, without their answers, and trains the same", async () => {
  const [plain, scored] = [await supervise(SUPERVISED), await supervise({ ...SUPERVISED, ...REWARDED })];
  const completions = evaluatedIn(scored.folder, 2);
  expect(completions.map(({ prompt }) => prompt)).toEqual(CHATS.map(({ messages }) => messages.slice(0, 1)));
  const { eval_loss, eval_entropy } = plain.result.metrics;
  expect(scored.result.metrics).toMatchObject({
    eval_loss,
    eval_entropy,
    eval_reward: mean(completions.map(({ reward }) => reward)),
  });
  expect(scored.weights().equals(plain.weights())).toBe(true);
  expect(scored.notices).toEqual(plain.notices);

  const more = { max_steps: 3, output_dir: plain.folder, resume_from_checkpoint: true };
  expect((await supervise({ ...SUPERVISED, ...REWARDED, ...more })).result.metrics).toHaveProperty("eval_reward");
});

it("prompts as it trains where only the completion is a chat", async () => {
  const rows = [{ prompt: "Say a", completion: turns("a").slice(1) }];
  const { folder } = await supervise({ ...SUPERVISED, ...REWARDED, data: rows, eval_data: rows });
  expect(evaluatedIn(folder, 0)[0].prompt).toEqual(turns("a").slice(0, 1));
});

it("tries a supervised run's rewards in a dry run, and refuses to show the model its answer", async () => {
  const { result } = await supervise({ ...SUPERVISED, ...REWARDED, dry_run: true });
  expect(Object.keys(result.dryRun.samples[0].rewards)).toEqual(["residue"]);
  await expect(supervise({ ...SUPERVISED, ...REWARDED, prompt_column: "messages" })).rejects.toThrow(
    /ends with its answer/,
  );
});
