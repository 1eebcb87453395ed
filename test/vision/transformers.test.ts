// Both families against what transformers and PEFT computed (test/oracles/make_vision.py).

import { createHash } from "node:crypto";
import { existsSync, readFileSync } from "node:fs";
import { cp, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { beforeEach, describe, expect, it } from "vitest";
import { cacheFolder } from "../../bench/peer/python.js";
import { loadPolicy } from "../../lib/index.js";
import { openModelFolder, towerParametersOf } from "../../lib/models/folder.js";
import { lossSettingsOf } from "../../lib/policy/loss.js";
import { toleranceFor } from "../support/expected.js";
import { GREEDY, openEngine, readJson } from "../support/models.js";
import { needTool } from "../support/needs.js";
import { askOracle } from "../support/oracle.js";
import { scratchFolder } from "../support/scratch.js";
import { distance, largestGap, partOf, readTensors } from "../support/tensors.js";
import { encoderFor, needFfmpeg, picture, VISION_FAMILIES } from "./support.js";

beforeEach(() => needFfmpeg());

describe.for(VISION_FAMILIES)("%s", (family) => {
  const folder = picture(family);
  const { groups, temperature, videoFrames } = readJson(folder, "expected.json");

  const promptsFor = (engine) =>
    Promise.all(
      groups.map(
        (
          (encode) =>
          ({ messages }) =>
            encode(messages)
        )(encoderFor(engine, { videoFrames })),
      ),
    );

  async function rowsFor(engine, completions = groups.map((group) => group.completions)) {
    return (await promptsFor(engine)).flatMap(({ ids, pictures }, group) =>
      completions[group].map(({ tokens, logprobs, weights }) => ({
        prompt: ids,
        pictures,
        tokens: Int32Array.from(tokens),
        logprobs,
        advantage: 1,
        weight: 1,
        surrogateScales: Float32Array.from(weights),
      })),
    );
  }

  async function expectLogprobs(engine, rows) {
    const scores = await engine.score(rows, temperature);
    for (const [index, row] of rows.entries())
      expect(largestGap(scores[index].logprobs, row.logprobs), `row ${index}`).toBeLessThan(1e-4);
  }

  async function expectGradients(engine, rows, wanted) {
    await engine.forwardBackward(rows, lossSettingsOf({ temperature }));
    const actual = await partOf(engine, "gradients");
    expect(Object.keys(actual).sort()).toEqual(Object.keys(wanted).sort());
    for (const [tensor, values] of Object.entries(wanted))
      expect(distance({ values }, { values: actual[tensor] }) / distance({ values }), tensor).toBeLessThan(
        toleranceFor(tensor),
      );
  }

  it("gives the same ids, positions and pixels", async () => {
    for (const [index, { ids, pictures }] of (await promptsFor(await openEngine(folder))).entries()) {
      const { name, prompt, positions, pixels } = groups[index];
      const visuals = await pictures?.load();
      expect([...ids], name).toEqual(prompt);
      expect([...(visuals?.positions ?? prompt.flatMap((_, at) => [at, at, at]))], name).toEqual(positions);
      const hashes = visuals?.pictures.map((one) => createHash("sha256").update(one.pixels).digest("hex"));
      expect(hashes ?? [], name).toEqual(pixels);
    }
  });

  it("gives the same log-probs", async () => {
    const engine = await openEngine(folder);
    await expectLogprobs(engine, await rowsFor(engine));
  });

  it("gives the same greedy tokens", async () => {
    const engine = await openEngine(folder, { ignoreEos: true });
    const requests = (await promptsFor(engine)).map(async ({ ids, pictures }) => ({
      prompt: ids,
      visuals: await pictures?.load(),
      size: 1,
      key: [],
    }));
    const sampled = await Promise.all(engine.sample(await Promise.all(requests), { ...GREEDY, maxTokens: 12 }).flat());
    expect(sampled.map(({ tokens }) => [...tokens])).toEqual(groups.map(({ greedy }) => greedy));
  });

  it.for([{}, { recompute: true, passTokens: 1 }])(
    "gives the same gradient for every tensor, with %o",
    async (plan) => {
      const engine = await openEngine(folder, { trainsTower: true, plan });
      await expectGradients(engine, await rowsFor(engine), readTensors(join(folder, "gradients.safetensors")));
    },
  );

  it("freezes all of the tower and nothing else, and holds no gradient or moments for it", async () => {
    const engine = await openEngine(folder);
    const all = Object.entries(readTensors(join(folder, "gradients.safetensors")));
    const isInTower = ([name]) => name.includes("visual.");
    await expectGradients(engine, await rowsFor(engine), Object.fromEntries(all.filter((entry) => !isInTower(entry))));
    const frozen = all.filter(isInTower).reduce((count, [, values]) => count + values.length, 0);
    expect(towerParametersOf(engine.model)).toBe(frozen);
    const held = await engine.reserve();
    expect(held.weights - held.gradients).toBeGreaterThanOrEqual(4 * frozen);
    expect(held.moments).toBe(2 * held.gradients);
  });

  it("gives PEFT's log-probs and gradients with an adapter on the decoder and the tower", async () => {
    const engine = await openEngine(`${folder}-lora`);
    const rows = await rowsFor(engine, readJson(`${folder}-lora`, "expected.json"));
    await expectLogprobs(engine, rows);
    await expectGradients(engine, rows, readTensors(join(`${folder}-lora`, "gradients.safetensors")));
  });

  it("transformers loads the model, an adapter and a merged adapter as they were saved", async () => {
    const paths = [];
    for (const [suffix, merged] of [
      ["", false],
      ["-lora", false],
      ["-lora", true],
    ]) {
      const saved = await scratchFolder();
      await using policy = await loadPolicy(folder + suffix, { dtype: "float32" });
      await policy.save(saved, { merged });
      expect(readJson(saved, "processor_config.json")).toEqual(readJson(folder, "processor_config.json"));
      paths.push(saved, folder + suffix);
    }
    expect(await askOracle("check_saved_vision.py", ...paths)).toBe("same size\nsame size\nother size\n");
  });

  it("takes pictures in a policy's prompts, and never samples a placeholder", async () => {
    await using policy = await loadPolicy(folder, { dtype: "float32" });
    const prompt = [
      {
        role: "user",
        content: [
          { type: "image", image: picture("wide.png") },
          { type: "text", text: "What is it?" },
        ],
      },
    ];
    const [{ tokens, logprobs }] = groups[0].completions;
    expect(largestGap((await policy.logprobs([{ prompt, tokens }], { temperature }))[0], logprobs)).toBeLessThan(1e-4);

    const [samples] = await policy.sample([prompt], { n: 64, maxTokens: 60, temperature: 20, seed: 1 });
    const seen = new Set(samples.flatMap((sample) => sample.tokens));
    expect(Array.from({ length: 107 }, (_, id) => id).filter((id) => !seen.has(id))).toEqual([100, 101, 102, 103]);
    const [scored] = await policy.logprobs([{ prompt, tokens: samples[0].tokens }], { temperature: 20 });
    expect(largestGap(scored, samples[0].logprobs)).toBeLessThan(1e-4);
    await policy.close();
    await expect(policy.sample([prompt])).rejects.toMatchObject({ code: "CLOSED" });
  });

  it("writes the prompts that the real chat template does", async () => {
    const [name, opening] = family.startsWith("qwen3_5")
      ? ["qwen3_5_think", "<think>\n"]
      : [family.replace("_moe", ""), ""];
    const template = join(cacheFolder, "oracle/lib/python3.11/site-packages/trl/chat_templates", `${name}.jinja`);
    needTool(existsSync(template), "TRL's copy of the template, which .ci/run installs");
    const copy = await scratchFolder();
    await cp(folder, copy, { recursive: true });
    await rm(join(copy, "chat_template.jinja"));
    // As older checkpoints have it: the tokenizer's own template knows nothing of pictures.
    await writeFile(
      join(copy, "chat_template.json"),
      JSON.stringify({ chat_template: readFileSync(template, "utf8") }),
    );
    await writeFile(
      join(copy, "tokenizer_config.json"),
      JSON.stringify({ ...readJson(copy, "tokenizer_config.json"), chat_template: "text" }),
    );
    const engine = await openEngine(copy);
    for (const [index, { ids }] of (await promptsFor(engine)).entries()) {
      const wanted = [...groups[index].prompt, ...(await engine.tokenizer.encode(opening))];
      expect([...ids.subarray(-wanted.length)]).toEqual(wanted);
    }
  });
});

it("reads Qwen2.5-VL's older files: a flat config, and one file for the processor", async () => {
  const [folder, copy] = [picture("qwen2_5_vl"), await scratchFolder()];
  await cp(folder, copy, { recursive: true });
  const {
    text_config: { rope_parameters: rope, ...text },
    ...rest
  } = readJson(folder, "config.json");
  const flat = {
    ...text,
    ...rest,
    rope_theta: rope.rope_theta,
    rope_scaling: { type: "mrope", mrope_section: rope.mrope_section },
  };
  await writeFile(join(copy, "config.json"), JSON.stringify(flat));
  await rm(join(copy, "processor_config.json"));
  await writeFile(
    join(copy, "preprocessor_config.json"),
    JSON.stringify({ min_pixels: 500, max_pixels: 2600, size: { shortest_edge: 1, longest_edge: 2 } }),
  );
  const [older, newer] = [await openModelFolder(copy), await openModelFolder(folder)];
  expect(older.spec).toEqual(newer.spec);
  expect(older.vision).toEqual({ ...newer.vision, video: newer.vision.image });
});
