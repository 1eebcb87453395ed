// `cohort sql-agent`, as people run it.
import { existsSync, readFileSync } from "node:fs";
import { rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { expect, it } from "vitest";
import { fixture, readJson, readLines } from "../support/models.js";
import { command, flagsOf } from "../support/runs.js";
import { scratchFolder } from "../support/scratch.js";
import { LIBRARY } from "./support.js";

const questions = readJson(LIBRARY.questions_path);

async function sqlAgent(words, options) {
  const output_dir = options.output_dir ?? (await scratchFolder());
  const given = Object.entries({ ...LIBRARY, dtype: "float32", ...options, output_dir }).filter(
    ([, value]) => value !== undefined,
  );
  return { ...(await command(["sql-agent", ...words, ...flagsOf(Object.fromEntries(given))])), folder: output_dir };
}

async function evaluationBy(options) {
  const { status, stderr, folder } = await sqlAgent(["eval"], options);
  expect(status, stderr).toBe(0);
  return readJson(folder, "evaluation.json");
}

async function fileOf(content, name = "questions.json") {
  const file = join(await scratchFolder(), name);
  await writeFile(file, JSON.stringify(content));
  return file;
}

it("evaluates the oracle and a seeded random policy, and reports empty and long golds apart", async () => {
  const raw = (query) => ({ question: "?", db_id: "library", query });
  const questions_path = await fileOf([
    ...questions,
    raw("SELECT 1 WHERE 0"),
    raw("SELECT * FROM book, book b, book c, book d, book e, shelf"),
  ]);
  const oracle = await evaluationBy({ policy: "oracle", questions_path });
  expect(oracle).toMatchObject({
    success_rate: 1,
    n_episodes: 10,
    n_completed: 10,
    by_gold: { empty: { n_episodes: 1 }, long: { n_episodes: 1 } },
  });
  expect(oracle.episodes[0]).toMatchObject({
    episode_index: 0,
    correct: true,
    total_reward: expect.closeTo(1.19),
    steps: 3,
    error: null,
  });
  expect(await evaluationBy({ policy: "oracle", step_budget: 1 })).toMatchObject({ success_rate: 1, avg_steps: 1 });
  const [a, b, c] = [
    await evaluationBy({ policy: "random" }),
    await evaluationBy({ policy: "random" }),
    await evaluationBy({ policy: "random", seed: 1 }),
  ];
  expect(a).toEqual(b);
  expect(a.episodes).not.toEqual(c.episodes);
  expect(a.success_rate).toBeLessThan(0.5);
});

it("teaches a tiny model by the warm start, goes on with GRPO, resumes, and repeats from its config", async () => {
  const model = fixture("sft/model");
  const options = {
    model_name: model,
    questions_path: await fileOf([questions[0], questions[0]]),
    warm_start: true,
    warm_start_epochs: 150,
    warm_start_learning_rate: 0.01,
    max_new_tokens: 100,
    temperature: 0.5,
    max_steps: 2,
    save_steps: 1,
    logging_steps: 1,
  };
  const { status, stderr, folder } = await sqlAgent([], options);
  expect([status, stderr]).toEqual([0, ""]);
  const [first] = readLines(folder, "metrics.jsonl");
  expect(first.kl).toBeLessThan(1e-6);
  expect(first["rewards/sql-agent/correctness"]).toBeGreaterThan(0);
  const parts = ["correctness", "progress", "operational"].map((name) => first[`rewards/sql-agent/${name}`]);
  expect(parts.reduce((a, b) => a + b)).toBeCloseTo(first.reward);

  const { questions_path } = options;
  expect(await evaluationBy({ model, questions_path, examples: 1, examples_path: questions_path })).toMatchObject({
    success_rate: 0,
    n_completed: 2,
  });
  expect(await evaluationBy({ model: folder, questions_path, processes: 2, threads: 1 })).toMatchObject({
    success_rate: 1,
    avg_steps: 3,
  });

  const config = join(folder, "run_config.json");
  const weights = readFileSync(join(folder, "model.safetensors"));
  expect(await command(["sql-agent", "--config", config])).toMatchObject({
    status: 2,
    stderr: expect.stringContaining("is not empty"),
  });
  expect((await command(["--config", config])).stderr).toContain("cohort sql-agent --config");
  for (const name of ["checkpoint-2", "finished.json", "model.safetensors"])
    await rm(join(folder, name), { recursive: true });
  expect(
    (await command(["sql-agent", "--config", config, "--resume-from-checkpoint", "--shaping", "none"])).stderr,
  ).toMatch(/environment_options\.shaping was/);
  expect(
    (await command(["sql-agent", "--config", config, "--resume-from-checkpoint", "--warm-start-epochs", "151"])).status,
  ).toBe(0);
  expect(readFileSync(join(folder, "model.safetensors")).equals(weights)).toBe(true);
});

it("runs both stages on two processes, with an adapter", async () => {
  const options = {
    model: fixture("sft/model"),
    warm_start: true,
    lora_r: 2,
    processes: 2,
    threads: 1,
    max_new_tokens: 8,
    max_steps: 1,
  };
  const { status, stderr, folder } = await sqlAgent(["train"], {
    ...options,
    eval_questions_path: LIBRARY.questions_path,
  });
  expect(status, stderr).toBe(0);
  expect(readJson(folder, "adapter_config.json").base_model_name_or_path).toBe(options.model);
  expect(readLines(folder, "metrics.jsonl")[0]).toHaveProperty(["eval_rewards/sql-agent/mean"], 0);
});

it.for([
  [{ step_budget: 0 }, /--step_budget .*at least 1/],
  [{ num_generations: 1 }, /num_generations 1 .*at least 2/],
  [{ num_generations: 3 }, /must be a multiple of --num_generations 3/],
  [{ max_new_tokens: 0 }, /--max_new_tokens/],
  [{ learning_rate: 0 }, /learning_rate must be above 0/],
  [{ difficulty_filter: "simple" }, /--difficulty_filter .*easy, medium, hard/],
  [{ difficulty_filter: "hard" }, /has no question of difficulty_filter hard/],
  [{ db_dir: undefined, questions_path: undefined }, /missing --questions-path, --db-dir/],
  [{ step_budgte: 3 }, /did you mean --step_budget/],
  [{ config: { step_budgit: 3 } }, /did you mean step_budget/],
  [{ policy: "oracle" }, /cohort sql-agent eval/],
  [{ warm_start: true, model: fixture("sft/model"), merge_lora: true }, /--merge-lora needs/],
  [{ config: { difficulty_filter: [] } }, /difficulty_filter .*one or more/],
  [{ config: { model_name: "a", model: "b" } }, /the same option/],
  [{ rows: { database_name: "../library" } }, /(line|row) \d: database_name: expected only letters/],
  [{ rows: { database_name: "absent" } }, /(line|row) \d: .*no database file .*absent.sqlite/],
  [{ rows: { gold_sql: "SELECT nothing" } }, /(line|row) \d: .*the gold SQL fails/],
  [{ rows: { gold_sql: undefined } }, /(line|row) \d: there is no "gold_sql" or "query"/],
])("refuses %j before it loads a model", async ([{ rows, config, ...options }, message]) => {
  const files = {
    ...(rows && { questions_path: await fileOf([questions[0], { ...questions[1], ...rows }]) }),
    ...(config && { config: await fileOf(config) }),
  };
  const output_dir = join(await scratchFolder(), "out");
  const { status, stderr } = await sqlAgent([], { ...options, ...files, output_dir });
  expect([status, stderr]).toEqual([2, expect.stringMatching(message)]);
  expect(existsSync(output_dir)).toBe(false);
});

it("lists its own options and defaults in its help", async () => {
  expect((await command(["sql-agent", "--help"])).stdout).toMatch(/--max-new-tokens.*--step-budget.*Qwen\/Qwen3-0.6B/s);
});
