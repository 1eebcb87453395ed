// The ocr recipe through the command: its flags, training, eval and score.

import { existsSync } from "node:fs";
import { mkdir, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { expect, it } from "vitest";
import { parseArguments } from "../../lib/cli/arguments.js";
import { resolveConfig } from "../../lib/trainer/config.js";
import { readJson } from "../support/models.js";
import { needData } from "../support/needs.js";
import { command, flagsOf, resultsIn } from "../support/runs.js";
import { scratchFolder } from "../support/scratch.js";
import { pdfOf, picture } from "../vision/support.js";

const SMALL = { model_name: picture("qwen2_5_vl"), max_completion_length: 12, dtype: "float32", page_size: 100 };
const ocr = (options, words = [], env = {}) => command(["ocr", ...words, ...flagsOf(options)], env);

async function configOf(line, ...more) {
  const {
    layers,
    recipe,
    notices: own,
  } = await parseArguments(["ocr", "--train_bench_data_folder", "b", ...line.split(" "), ...more]);
  const { config, notices } = resolveConfig("train", layers);
  return { ...config, ...recipe.options, notices: [...own, ...notices] };
}

it("has olmOCR's defaults, with a batch of whole groups and no evaluation on the training pages", async () => {
  expect(await configOf("--reward_bench")).toMatchObject({
    model: "Qwen/Qwen2.5-VL-7B-Instruct",
    output_dir: "outputs/grpo_test",
    reward: ["ocr:bench"],
    num_generations: 28,
    gradient_accumulation_steps: 28,
    vllm_importance_sampling_correction: true,
    eval_strategy: "no",
    notices: [expect.stringContaining("rounded up to 28")],
  });
  expect(await configOf("--reward_bench --processes 7 --save_strategy no")).toMatchObject({
    gradient_accumulation_steps: 8,
    notices: [],
  });
});

it.for([
  [
    "--reward_eos --reward_bench 0.5 --reward length",
    { reward: ["ocr:bench", "ocr:eos", "length"], reward_weights: [0.5, 1, 1] },
  ],
  [
    "--reward_eos --lr_schedule constant",
    { lr_scheduler_type: "constant_with_warmup", warmup_steps: 100, num_train_epochs: 1 },
  ],
  ["--reward_eos --vllm_importance_sampling_correction False", { vllm_importance_sampling_correction: false }],
  ["--reward_eos --vllm_mode none", { vllm_importance_sampling_correction: false }],
  ["--reward_eos --vllm_mode server --processes 8", { sampler_processes: 1 }],
  [
    "--reward_eos --vllm_importance_sampling_mode token_truncate --vllm_importance_sampling_cap 2",
    { vllm_importance_sampling_clip_max: 2 },
  ],
  ["--reward_eos --eval_bench_data_folder e", { eval_strategy: "steps", eval_steps: 50, max_eval_rows: 10 }],
  ["--reward_eos --max_eval_samples 0 --max_train_samples 3", { max_eval_rows: null, max_train_samples: 3 }],
  ["--reward_eos --bench_type_filter table --bench_type_filter math", { bench_type_filter: ["table", "math"] }],
  [
    "--reward_eos --per_device_eval_batch_size 2 --cast_lm_head_to_fp32 --importance_sampling_level sequence",
    { cast_lm_head_to_fp32: true },
  ],
  ["--reward_eos --s3_save_path s3://b/p", { s3_save_path: "s3://b/p" }],
])("reads %s", async ([line, wanted]) => {
  expect(await configOf(line)).toMatchObject(wanted);
});

it("adds a reward flag to those of a config file, and needs at least one", async () => {
  const file = join(await scratchFolder(), "ocr.yaml");
  await writeFile(file, "reward_bench: 2\nreward_eos: true\n");
  expect(await configOf("--no-reward_eos --reward_medoid --config", file)).toMatchObject({
    reward: ["ocr:bench", "ocr:medoid"],
    reward_weights: [2, 1],
  });
  await expect(configOf("--seed 1")).rejects.toThrow("missing a reward, such as --reward-bench");
  await expect(configOf("--reward_eos --loss_type exo")).rejects.toThrow("--loss_type");
});

/** Two pages of one PDF. The first has tests in both files. */
async function smallBench(more = []) {
  const folder = await scratchFolder();
  await mkdir(join(folder, "pdfs/sub"), { recursive: true });
  await writeFile(join(folder, "pdfs/sub/a.pdf"), pdfOf([1, 0, 0], [0, 0, 1]));
  const lines = (...tests) =>
    tests.map((test, id) => JSON.stringify({ pdf: "sub/a.pdf", page: 1, id: `${id}`, ...test })).join("\n");
  const letters = [..."aeiou"].map((text) => ({ type: "present", text, case_sensitive: false }));
  await writeFile(join(folder, "letters.jsonl"), lines(...letters, { ...letters[0], page: 2 }));
  await writeFile(
    join(folder, "rest.jsonl"),
    lines({ type: "absent", text: "x" }, { type: "math", math: "y" }, ...more),
  );
  return folder;
}

it("logs pass rates as ratios of counts over steps and ranks, once though both bench rewards are on", async () => {
  const [bench, output_dir, prompt_file] = [
    await smallBench(),
    await scratchFolder(),
    join(await scratchFolder(), "prompt.txt"),
  ];
  await writeFile(prompt_file, "\ufeffRead it.\r\n\r\n");
  const options = { ...SMALL, train_bench_data_folder: bench, eval_bench_data_folder: bench, output_dir, prompt_file };
  const sizes = {
    processes: 2,
    num_generations: 4,
    gradient_accumulation_steps: 2,
    max_steps: 2,
    log_completions: true,
  };
  const { status, stdout, stderr } = await ocr(
    { ...options, ...sizes },
    ["--reward_bench", "--reward_bench_macroavg"],
    { COHORT_CHROMIUM: "none" },
  );
  expect(status, stderr).toBe(0);
  expect(stderr.match(/MathML/g)).toHaveLength(1);
  expect(stdout.match(/Passed .* of tests/g)).toHaveLength(1);

  const [[, line], completions] = [resultsIn(output_dir).metrics(), resultsIn(output_dir).completions()];
  const passed = completions.reduce(
    (count, { row, rewards }) => count + Math.round(rewards.bench * (row === 0 ? 7 : 1)),
    0,
  );
  expect(passed).toBeGreaterThan(0);
  expect(line).toMatchObject({
    "bench_reward/total_completions": 8,
    "bench_reward/overall_pass_rate": passed / 32,
    "bench_reward/present/avg_tests_per_completion": 3,
    "bench_reward/jsonl_rest.jsonl/total_tests": 8,
    "eval_bench_reward/total_completions": 8,
  });
  expect(Object.keys(line).filter((name) => /passed|tally/.test(name))).toEqual([]);
  expect(completions[0].prompt).toEqual([
    { role: "user", content: [{ type: "text", text: "Read it." }, { type: "image" }] },
  ]);
});

it("names a PDF that is missing, by its test's line", async () => {
  const bench = await smallBench([{ pdf: "gone.pdf", type: "present", text: "a" }]);
  const options = { ...SMALL, bench, num_generations: 8, max_steps: 1, reward_eos: 1 };
  const named = expect.stringMatching(/rest.jsonl, line 3: page 1 of the PDF .*gone.pdf cannot be used/);
  expect(await ocr({ ...options, output_dir: await scratchFolder() })).toMatchObject({ status: 2, stderr: named });
  expect(await ocr({ ...options, output_dir: await scratchFolder(), bad_media: "skip" })).toMatchObject({
    status: 0,
    stderr: named,
  });
});

it("transcribes pages into the benchmark's names, which score gives the same verdicts", async () => {
  const [bench, outputs] = [await smallBench(), await scratchFolder()];
  const evaluated = await ocr({ ...SMALL, bench, outputs, num_generations: 2, temperature: 1, processes: 2 }, ["eval"]);
  expect(evaluated.status, evaluated.stderr).toBe(0);
  for (const name of ["a_pg1_repeat1.md", "a_pg2_repeat2.md"])
    expect(existsSync(join(outputs, "sub", name)), name).toBe(true);
  const scored = JSON.parse((await ocr({ bench, outputs }, ["score", "--json"])).stdout);
  expect(scored).toMatchObject({ scoring: "upstream", pages_without_output: 0 });
  expect(scored.tests).toHaveLength(9);
  expect(readJson(outputs, "evaluation.json")).toMatchObject(scored);
  expect(await ocr({ bench }, ["score"])).toMatchObject({ status: 2, stderr: "error: missing --outputs\n" });
  expect((await ocr({ bench, outputs, model: "m" }, ["score"])).stderr).toContain("this command takes --bench");
});

it.for([
  ["qwen2_5_vl", 1288],
  ["qwen3_vl", 512],
])("trains %s on the real PDFs at %i pixels, at stage 3 with offload, and resumes", async ([family, page_size]) => {
  const bench = process.env.COHORT_OCR ?? "../shared/data/ocr";
  needData(bench, "COHORT_OCR");
  const output_dir = await scratchFolder();
  const rewards = ["--reward_bench", "--reward_medoid", "--reward_front_matter", "--reward_eos"];
  const sizes = {
    processes: 2,
    zero_stage: 3,
    offload: true,
    num_generations: 4,
    max_steps: 2,
    save_steps: 1,
    warmup_steps: 0,
  };
  const first = await ocr({ ...SMALL, model_name: picture(family), page_size, bench, output_dir, ...sizes }, rewards);
  expect(first.status, first.stderr).toBe(0);
  const { metrics, weights } = resultsIn(output_dir);
  const [wanted, [{ step_time, ...line }]] = [weights(), metrics()];
  expect(line.grad_norm).toBeGreaterThan(0);
  for (const name of ["checkpoint-2", "finished.json", "model.safetensors"])
    await rm(join(output_dir, name), { recursive: true });
  const resumed = await ocr({ config: join(output_dir, "run_config.json") }, ["--resume_from_checkpoint"]);
  expect(resumed).toMatchObject({ status: 0, stdout: expect.stringContaining("checkpoint-1") });
  expect(weights().equals(wanted)).toBe(true);
  expect(metrics()[0]).toMatchObject(line);
});
