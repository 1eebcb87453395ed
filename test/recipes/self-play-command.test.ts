// Whole runs of the command, on models of a few thousand parameters.
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { cp, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { expect, it, vi } from "vitest";
import { callText } from "../../lib/recipes/self-play/environment.js";
import { proposalText, replyText } from "../../lib/recipes/self-play/prompts.js";
import { questionOf } from "../../lib/recipes/self-play/questions.js";
import { fixture, readJson, readLines } from "../support/models.js";
import { command, flagsOf, startCommand } from "../support/runs.js";
import { scratchFolder } from "../support/scratch.js";
import { jsonFile, modelThatSays, poolOf, traceNet, VILLAGE } from "./self-play-support.js";

const SMALL = {
  graph_path: VILLAGE,
  rounds: 1,
  seed_tasks_per_round: 2,
  generator_prompts_per_round: 12,
  generated_tasks_per_round: 3,
  post_training_eval_questions: 4,
  max_graph_context_edges: 8,
  max_steps: 3,
  max_completion_length: 4,
  learning_rate: 1e-3,
  logging_steps: 1,
  log_completions: true,
  threads: 1,
  dtype: "float32",
};

/** The model can ask about the held-out paths and those of round 1, answer some, and look things up. */
async function setUp(file) {
  const pool = await poolOf({ ...SMALL, ...file });
  const paths = [...pool.heldOutPaths, ...pool.trainingPaths(12, [1, "prompts"])];
  const model = await modelThatSays([
    ...paths.map(proposalText),
    ...paths.slice(0, 6).map((path) => replyText(path.at(-1).dst, path)),
    ...["user_ana", "user_ben", "nobody"].map(callText),
  ]);
  const config = await jsonFile({ ...SMALL, model, ...file });
  const folder = await scratchFolder();
  const args = (output_dir, ...flags) => ["self-play", ...flagsOf({ config, output_dir }), ...flags];
  const run = (...flags) => command(args(folder, ...flags));
  return { model, folder, args, run, heldOut: pool.heldOutPaths.map(questionOf) };
}

const weightsIn = (...path) => readFileSync(join(...path, "final_model/model.safetensors"));
const succeeds = async (ended) => {
  const result = await ended;
  expect(result.status, result.stderr).toBe(0);
  return result;
};

it("plays swarm_v2 after a dry run, and to the same weights if it is interrupted", async () => {
  const generator_phase = { max_steps: 40, generation_batch_size: 8 };
  const { model, folder, args, run, heldOut } = await setUp({ pipeline_mode: "swarm_v2", generator_phase });
  await succeeds(run());
  const round = join(folder, "round_001");
  expect(readJson(folder, "self_play_summary.json")).toMatchObject({
    rounds: [
      { fallback_task_count: 3, generator_valid_rate: null, generator: { skipped: true }, answerer: { rows: 5 } },
    ],
    post_training_evaluation: { skipped: true, reason: "dry_run" },
  });
  expect(readdirSync(round).filter((name) => !name.endsWith(".json"))).toEqual([]);

  await succeeds(run("--no-dry-run"));
  const summary = readJson(folder, "self_play_summary.json");
  expect(summary.final_models).toEqual({
    generator: join(round, "generator/final_model"),
    answerer: join(round, "answerer/final_model"),
  });
  const firstTries = readJson(round, "validation_reports.json").filter(({ attempt }) => attempt === 1);
  const valid = firstTries.filter(({ validation }) => validation.is_valid).length;
  expect(summary.rounds[0]).toMatchObject({
    fallback_task_count: 0,
    generator_valid_rate: valid / 12,
    generator: { judge_model: model },
  });
  const rows = readJson(round, "answerer_dataset.json");
  expect(rows.map(({ source }) => source)).toEqual(["base", "base", "model", "model", "model"]);
  expect(rows.filter(({ question }) => heldOut.includes(question))).toEqual([]);

  const written = readLines(round, "generator/completions.jsonl");
  expect(written.some(({ metrics }) => metrics.hardness === 1)).toBe(true);
  expect(written.some(({ messages }) => messages[1]?.content.includes("user_ana works_at"))).toBe(true);
  const asked = readLines(round, "generator/questions.jsonl").flatMap(({ questions }) => questions);
  expect(asked).toEqual([...new Set(asked)]);
  expect(asked.length).toBeGreaterThan(3);
  const { held_out } = readJson(folder, "post_training_evaluation.json");
  expect(held_out.model_evaluations.original_answerer.episodes.map(({ question }) => question)).toEqual(heldOut);
  const { original_generator, finetuned_generator, delta_vs_original } = held_out.summary;
  expect(original_generator.generator_first_tries).toBe(4);
  const gains = {
    ...delta_vs_original,
    generator_valid_rate: finetuned_generator.generator_valid_rate - original_generator.generator_valid_rate,
  };
  for (const name of ["generator_valid_rate", "task_success_rate", "avg_graph_f1"])
    expect(held_out.paired[name]).toMatchObject({ rows: 4, value: expect.closeTo(gains[name]) });

  const other = await scratchFolder();
  const running = startCommand(args(other, "--no-dry-run"));
  await vi.waitFor(() => expect(running.output.stdout).toContain("step 1/40"), { timeout: 60_000, interval: 2 });
  process.kill(-running.child.pid, "SIGINT");
  expect((await running.ended).status).toBe(130);
  const { stdout } = await succeeds(command(args(other, "--no-dry-run")));
  expect(stdout).toMatch(/resumed from .*generator\/checkpoint-/);
  expect(readLines(other, "round_001/generator/questions.jsonl")).toEqual(
    readLines(round, "generator/questions.jsonl"),
  );
  for (const role of ["generator", "answerer"])
    expect(weightsIn(other, "round_001", role).equals(weightsIn(round, role))).toBe(true);
});

it("plays legacy with one adapter through a warm start and three phases, and goes on past a deleted adapter", async () => {
  const modes = { model_topology: "shared", tuning_mode: "lora", phase_schedule: "answerer_generator_answerer" };
  const { model, folder, run } = await setUp({ ...modes, dry_run: false, warm_start: true, warm_start_examples: 4 });
  await succeeds(run());
  const first = readJson(folder, "self_play_summary.json").rounds[0];
  const adapter = join(first.answerer.model_path, "adapter_model.safetensors");
  const deleted = readFileSync(adapter);
  await rm(adapter);
  const { stdout } = await succeeds(run("--rounds", "2"));
  expect(stdout.match(/training: /g)).toHaveLength(4);
  expect(readFileSync(adapter).equals(deleted)).toBe(true);
  const { rounds, warm_start, final_models } = readJson(folder, "self_play_summary.json");
  expect(rounds[0]).toEqual(first);
  const phases = [
    ...warm_start.phases,
    ...rounds.flatMap((round) => [round.answerer_pre, round.generator, round.answerer]),
  ];
  const models = phases.map(({ model_path }) => model_path);
  expect([...phases.map(({ initial_model }) => initial_model), final_models.generator]).toEqual([model, ...models]);
  expect(rounds[1].generator.judge_model).toBe(rounds[1].answerer_pre.model_path);
  for (const saved of models) expect(readJson(saved, "adapter_config.json").base_model_name_or_path).toBe(model);
  const early = (round) => readJson(folder, round, "answerer_pre_dataset.json").slice(2);
  expect(early("round_001")[0]).toMatchObject({
    source: "fallback",
    question: expect.stringMatching(/^\[Adversarial\] /),
  });
  expect(early("round_002").map(({ task_id }) => task_id)).toEqual(["adv_r1_0", "adv_r1_1", "adv_r1_2"]);
  expect(readJson(folder, "post_training_evaluation.json").rounds).toBe(2);

  const refusals = await Promise.all([
    run("--rounds", "1"),
    run("--rounds", "2", "--dry-run"),
    run("--beta", "0.5", "--pipeline-mode", "swarm_v2"),
  ]);
  expect(refusals).toMatchObject(
    [/holds more rounds than 1/, /holds a real run/, /pipeline_mode was "legacy" .*the generator's beta was 0.01/].map(
      (message) => ({
        status: 2,
        stderr: expect.stringMatching(message),
      }),
    ),
  );
});

it("plays the fixed mode on two processes", async () => {
  const file = {
    pipeline_mode: "swarm_v2",
    canonical_graph_mode: "fixed",
    dry_run: false,
    generated_tasks_per_round: 1,
  };
  const { folder, run } = await setUp(file);
  await succeeds(run("--processes", "2"));
  const round = join(folder, "round_001");
  const prompts = readJson(round, "generator_dataset.json");
  const reports = readJson(round, "validation_reports.json").filter(({ source }) => source === "model");
  const strayed = reports.filter(({ validation }) => validation.reasons.includes("path_not_from_prompt"));
  expect(strayed.length).toBeGreaterThan(0);
  for (const { validation, prompt_index } of strayed)
    expect(validation.replayed_edges).not.toEqual(prompts[prompt_index].path);
  expect(readLines(round, "generator/questions.jsonl").map(({ step }) => step)).toEqual([1, 2, 3]);
  expect(readJson(round, "answerer/run_config.json").processes).toBe(2);
});

/** The fixture is this run, stopped in the answerer's phase. Every release has to continue it. */
const KEPT = ["self-play", "--config", "test/fixtures/self-play/v1/run_config.json"];

it("goes on with a run folder of format 1, from a checkpoint that has only weights", async () => {
  const output_dir = await scratchFolder();
  await cp(fixture("self-play/v1"), output_dir, { recursive: true });
  const tasks = readJson(output_dir, "round_001/generated_tasks.json");
  const { stdout, stderr } = await succeeds(command([...KEPT, ...flagsOf({ output_dir })]));
  expect(stdout.match(/training: /g)).toHaveLength(1);
  expect(stderr).toMatch(/answerer\/interrupted-1\/checkpoint-\d+ has no optimizer state/);
  const summary = readJson(output_dir, "self_play_summary.json");
  expect(summary.rounds[0]).toMatchObject({
    generator_valid_rate: 0,
    model_task_count: 0,
    fallback_task_count: tasks.length,
  });
  expect(summary.post_training_evaluation.summary).toMatchObject({ model_task_count: 0, fallback_task_count: 2 });

  await writeFile(join(output_dir, "round_001/generated_tasks.json"), "[{}]");
  expect(await command([...KEPT, ...flagsOf({ output_dir })])).toMatchObject({
    status: 2,
    stderr: expect.stringMatching(/Cannot go on from .*generated_tasks.json: 0.task_id/),
  });
});

it("scores models on the held-out paths with eval", async () => {
  const { folder, args, heldOut } = await setUp({});
  const [name, ...flags] = args(folder);
  const { stdout } = await succeeds(command([name, "eval", ...flags]));
  expect(stdout).toMatch(/held out: generator valid .* \(\d of 4\), answerer right .* \(\d of 4\)/);
  expect(readdirSync(folder)).toEqual(["evaluation.json"]);
  expect(readJson(folder, "evaluation.json").answerer.episodes.map(({ question }) => question)).toEqual(heldOut);
});

it("refuses bad input before it writes anything", async () => {
  const { folder, run } = await setUp({ dry_run: false });
  const tiny = await jsonFile({ graph: { edges: [{ src: "a", rel: "r", dst: "b" }] } });
  await rm(folder, { recursive: true });
  for (const [flags, message] of [
    [["--graph-path", tiny], /file.json has no path to hold out/],
    [["--model", fixture("models/gpt2")], /max_prompt_length, or the model's context, has no room/],
    [["--memory-limit", "0.01"], /memory/],
  ]) {
    expect(await run(...flags)).toMatchObject({ status: 2, stderr: expect.stringMatching(message) });
    expect(existsSync(folder)).toBe(false);
  }
  await cp(tiny, join(folder, "mine.json"));
  expect(await run("--resume-from-checkpoint")).toMatchObject({
    status: 2,
    stderr: expect.stringContaining("is not empty"),
  });
});

it("makes a dry run of Trace Net's published config without its model", async () => {
  const output_dir = await scratchFolder();
  const config = traceNet("configs/self_play_training_hf_l40s_full.json");
  await succeeds(command(["self-play", "--dry-run", ...flagsOf({ config, graph_path: traceNet(), output_dir })]));
  const { rounds } = readJson(output_dir, "self_play_summary.json");
  expect(rounds.map((round) => [round.fallback_task_count, round.answerer.rows])).toEqual(Array(6).fill([24, 34]));
});

it.for(["self-play", "self-play-long", "self-play-lookups"])("takes examples/%s.json as it stands", async (name) => {
  const output_dir = await scratchFolder();
  const flags = flagsOf({ config: `examples/${name}.json`, output_dir });
  expect(await command(["self-play", "--dry-run", ...flags])).toMatchObject({ status: 0, stderr: "" });
  const looksUp = name.endsWith("lookups");
  const chats = readJson(output_dir, `warm_start/${looksUp ? "shared" : "answerer"}_dataset.json`);
  const turns = chats
    .at(-1)
    .messages.slice(2)
    .map(({ content }) => content.slice(0, 6));
  expect(turns).toEqual(looksUp ? ["<tool_", "Facts:", '{"answ'] : ['{"answ']);
});
