// Runs on rows that mix text, images and video.
import { spawnSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { beforeEach, describe, expect, it } from "vitest";
import { loadPolicy } from "../../lib/index.js";
import { readJson } from "../support/models.js";
import { command, flagsOf, resultsIn, run, SMALL_RUN, supervise } from "../support/runs.js";
import { scratchFolder } from "../support/scratch.js";
import { distance, readTensors, sameWeights } from "../support/tensors.js";
import { needFfmpeg, picture, rowsFile, VISION_FAMILIES } from "./support.js";

beforeEach(() => needFfmpeg());

const reward = ({ completionIds }) => completionIds.reduce((a, b) => a + b) % 5;
// In order and two to a step, so that one rank has pictures while the other has none, and in one step neither has.
const ROWS = [
  { prompt: "What?", image: picture("wide.png") },
  { prompt: "What?", image: picture("clear.png") },
  { prompt: "Only text" },
  { prompt: "When?", video: picture("clip.mkv") },
  { prompt: "Text" },
  { prompt: "More text" },
  { prompt: "Both?", images: [picture("small.png"), picture("turned.jpg")] },
  { prompt: "Text again" },
];
const BASE = { max_steps: 4, shuffle_dataset: false, adam_epsilon: 1e-4, log_completions: true };

async function optionsFor(family, more = {}) {
  return { ...BASE, model: picture(family), data: await rowsFile(ROWS), ...more };
}

async function onTwoRanks(options, env = {}) {
  const file = join(await scratchFolder(), "reward.js");
  await writeFile(file, `export default ${reward}`);
  const output_dir = options.output_dir ?? (await scratchFolder());
  const perRank = options.sampler_processes ? 8 : 4;
  const flags = { ...SMALL_RUN, threads: 1, processes: 2, per_device_train_batch_size: perRank, ...options };
  return { ...resultsIn(output_dir), ...(await command(flagsOf({ ...flags, reward: file, output_dir }), env)) };
}

const tensorsIn = (folder, options = {}) =>
  readTensors(join(folder, `${options.lora_r ? "adapter_" : ""}model.safetensors`));
const only = (tensors, inTower) =>
  Object.fromEntries(Object.entries(tensors).filter(([name]) => name.includes("visual.") === inTower));
const idsOf = ({ completions }) => completions().map(({ completion_ids: ids }) => ids);

function expectSameRun(actual, expected, options) {
  expect(idsOf(actual)).toEqual(idsOf(expected));
  for (const [step, { grad_norm }] of expected.metrics().entries())
    expect(Math.abs(actual.metrics()[step].grad_norm - grad_norm)).toBeLessThanOrEqual(1e-3 * grad_norm);
  const wanted = tensorsIn(expected.folder, options);
  const update = distance(wanted, options.lora_r ? undefined : tensorsIn(options.model));
  expect(distance(wanted, tensorsIn(actual.folder, options)) / update).toBeLessThan(1e-3);
}

describe.for(VISION_FAMILIES)("%s", (family) => {
  it.for([
    ["frozen", "bfloat16"],
    ["trained", "float32"],
  ])("leaves a %s tower as it should, in %s", async ([vision_tower, dtype]) => {
    const { folder } = await run(await optionsFor(family, { reward, vision_tower, dtype, weight_decay: 0.1 }));
    const [before, after] = [tensorsIn(picture(family)), tensorsIn(folder)];
    const changed = Object.keys(before).filter((name) => distance({ a: before[name] }, { a: after[name] }) > 0);
    expect(changed).toEqual(Object.keys(vision_tower === "frozen" ? only(before, false) : before));
  });

  it("trains from sampling's activations as it does going forward, though two prompts have the same tokens", async () => {
    const options = await optionsFor(family, {
      reward,
      vision_tower: "trained",
      temperature: 0.3,
      max_completion_length: 2,
    });
    expectSameRun(
      await run({ ...options, reuse_activations: true }),
      await run({ ...options, reuse_activations: false }),
      options,
    );
  });
});

it.for([
  ["qwen2_5_vl", { zero_stage: 0, vision_tower: "trained" }],
  ["qwen3_vl", { zero_stage: 1, vision_tower: "trained", beta: 0.1 }],
  ["qwen2_5_vl", { zero_stage: 2, vision_tower: "trained", token_weight_span: 0.7 }],
  ["qwen3_vl", { zero_stage: 3, vision_tower: "trained", beta: 0.1, offload: true, ds3_gather_for_generation: false }],
  ["qwen2_5_vl", { zero_stage: 3, beta: 0.1, ds3_gather_for_generation: false, max_decode_rows: 3 }],
  ["qwen3_vl", { zero_stage: 3, lora_r: 2, lora_target_modules: "all-linear", vision_tower: "trained", beta: 0.1 }],
  ["qwen2_5_vl", { zero_stage: 2, lora_r: 2, lora_target_modules: "all-linear", lora_bias: "all" }],
  ["qwen3_vl", { sampler_processes: 1, vision_tower: "trained", vllm_importance_sampling_correction: false }],
])("two processes give the run of one: %s, %o", async ([family, settings]) => {
  const options = await optionsFor(family, settings);
  const actual = await onTwoRanks(options);
  expect(actual.status, actual.stderr).toBe(0);
  expectSameRun(actual, await run({ ...options, reward, sampler_processes: 0 }), options);
  if (options.lora_r) {
    const inTower = Object.keys(only(tensorsIn(actual.folder, options), true));
    expect(inTower.length > 0).toBe(options.vision_tower === "trained");
  }
});

it("encodes a group's pictures once for sampling, the reference and every use of the batch", async () => {
  const rows = ROWS.slice(0, 2).concat(ROWS.slice(3, 4), ROWS.slice(6, 7));
  const more = { data: await rowsFile(rows), beta: 0.1, num_iterations: 2, reuse_activations: false, profile: true };
  const { folder } = await run(await optionsFor("qwen3_vl", { reward, ...more }));
  const slices = JSON.parse(readFileSync(join(folder, "trace.json"), "utf8"));
  expect((slices.traceEvents ?? slices).filter(({ name }) => name === "vision tower")).toHaveLength(2);
});

it("resumes in the middle of a batch with pictures, bit for bit", async () => {
  const options = await optionsFor("qwen2_5_vl", { reward, num_iterations: 2, save_steps: 3, vision_tower: "trained" });
  const { folder, weights } = await run(options);
  const wanted = weights();
  for (const name of ["checkpoint-4", "finished.json", "model.safetensors"])
    await rm(join(folder, name), { recursive: true });
  await run({ ...options, output_dir: folder, resume_from_checkpoint: true });
  expect(sameWeights(weights(), wanted)).toBe(true);
});

describe("a picture that cannot be read", () => {
  async function withDamage(name) {
    const file = join(await scratchFolder(), name);
    // Its header is whole, so only decoding shows the damage.
    if (name === "cut.png") await writeFile(file, readFileSync(picture("wide.png")).subarray(0, 2000));
    const data = await rowsFile(ROWS.with(3, { prompt: "Bad", image: file }));
    return {
      options: await optionsFor("qwen2_5_vl", { data, eval_data: data, eval_on_start: false }),
      named: `${data}, line 4: the image ${file}`,
    };
  }

  it.for(["missing.png", "cut.png"])("%s stops the run with its row, or is skipped", async (name) => {
    const { options, named } = await withDamage(name);
    const stopped = await onTwoRanks(options);
    expect(stopped).toMatchObject({ status: 2, stderr: expect.stringContaining(named) });
    expect(stopped.stdout.includes("checkpoint-1")).toBe(name === "cut.png");

    const skipped = await onTwoRanks({ ...options, bad_media: "skip" });
    expect(skipped).toMatchObject({ status: 0, stderr: expect.stringContaining(`Skipping ${named}`) });
    expect(skipped.completions().map(({ row }) => row)).not.toContain(3);
    expect(skipped.completions()).toHaveLength(32);
  });

  it("says how to install ffmpeg, even when skipping, and so does the doctor", async () => {
    const env = { COHORT_FFPROBE: "no-such-program" };
    const refused = await onTwoRanks(await optionsFor("qwen3_vl", { bad_media: "skip" }), env);
    expect(refused).toMatchObject({
      status: 2,
      stderr: expect.stringMatching(/line 4: Video needs ffmpeg.*apt install/),
    });
    expect(await command(["doctor"], env)).toMatchObject({
      status: 0,
      stdout: expect.stringMatching(/video: .*apt install/),
    });
  });
});

it("never cuts a prompt's placeholders", async () => {
  const options = await optionsFor("qwen2_5_vl", { reward, max_prompt_length: 40 });
  await expect(run(options)).rejects.toThrow(/line 1: a prompt of \d+ tokens is over .* Its pictures take \d+/);
});

it("says that a text model is not shown the pictures", async () => {
  const { notices } = await run({ data: await rowsFile(ROWS), max_steps: 1 });
  expect(notices).toContainEqual(expect.stringContaining('not shown column "image"'));
});

it("imitates rows with pictures, with the loss that their log-probs give", async () => {
  const [model, images] = [picture("qwen3_vl"), [picture("wide.png"), picture("small.png")]];
  const data = await rowsFile(images.map((image) => ({ prompt: "Q", completion: "!", image })));
  const { metrics } = await supervise({ model, data, per_device_train_batch_size: 2, num_train_epochs: 1 });
  await using policy = await loadPolicy(model, { dtype: "float32" });
  const tokens = [0, readJson(model, "config.json").text_config.eos_token_id];
  const rows = images.map((image) => ({
    tokens,
    prompt: [
      {
        role: "user",
        content: [
          { type: "image", image },
          { type: "text", text: "Q" },
        ],
      },
    ],
  }));
  expect(metrics()[0].loss).toBeCloseTo(-(await policy.logprobs(rows)).flat().reduce((a, b) => a + b) / 4, 4);
});

it("shows an episode the pictures of its row", async () => {
  const environment = join(await scratchFolder(), "twice.js");
  await writeFile(
    environment,
    'export const step = ({ turn }) => ({ observation: "Again", reward: turn, done: turn > 1 });',
  );
  const options = await optionsFor("qwen2_5_vl", { reward, max_steps: 1, max_completion_length: 90 });
  const [plain, episodes] = [
    await run(options),
    await run({ ...options, environment, stop_strings: [..."abcdefghijklmnopqrstuvwxyz"] }),
  ];
  const starts = ({ completions }) => completions().map((row) => [row.prompt_ids, row.completion_ids.slice(0, 1)]);
  expect(starts(episodes)).toEqual(starts(plain));
  expect(episodes.completions()[0].loss_mask).toContain(0);
});

it("lets the process end when a policy that has read a picture is idle", () => {
  const prompt = [{ role: "user", content: [{ type: "image", image: picture("small.png") }] }];
  const script = `const { loadPolicy } = await import("cohort-rl");
    const policy = await loadPolicy(${JSON.stringify(picture("qwen3_vl"))});
    console.log((await policy.sample([${JSON.stringify(prompt)}], { maxTokens: 1 }))[0].length);`;
  const options = { encoding: "utf8", timeout: 60_000 };
  expect(spawnSync(process.execPath, ["--input-type=module", "--eval", script], options)).toMatchObject({
    status: 0,
    stdout: "1\n",
  });
});

it("imitates a chat whose later turns bring pictures", async () => {
  const [model, images] = [picture("qwen3_vl"), [picture("wide.png"), picture("small.png")]];
  const asked = ["Q", "<image>R", "S<image>"];
  const conversations = asked.flatMap((value) => [
    { from: "human", value },
    { from: "gpt", value: "!" },
  ]);
  const { metrics } = await supervise({ model, data: [{ conversations, images }], max_steps: 1 });
  await using policy = await loadPolicy(model, { dtype: "float32" });
  const [text, image] = [(text) => ({ type: "text", text }), (index) => ({ type: "image", image: images[index] })];
  const chat = ["Q", [image(0), text("R")], [text("S"), image(1)]].flatMap((content) => [
    { role: "user", content },
    { role: "assistant", content: "!" },
  ]);
  const tokens = [0, readJson(model, "config.json").text_config.eos_token_id];
  const logprobs = (await policy.logprobs([1, 3, 5].map((end) => ({ prompt: chat.slice(0, end), tokens })))).flat();
  expect(metrics()[0].loss).toBeCloseTo(-logprobs.reduce((a, b) => a + b) / 6, 4);
});
