// No change between a run and its resume goes unnoticed.
import { copyFile, readFile, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { decodeState, encodeState } from "../../lib/runs/state.js";
import { fixture } from "../support/models.js";
import { run } from "../support/runs.js";
import { scratchFolder } from "../support/scratch.js";

const BASE = { max_steps: 1, max_completion_length: 2 };
const resume = (output_dir, options) => run({ ...BASE, resume_from_checkpoint: true, ...options, output_dir });
const otherRows = { data: [{ prompt: "a" }, { prompt: "b" }] };

describe("a finished run", () => {
  it.for(["steps", "no"])("is not passed off as another, with save_strategy %s", async (save_strategy) => {
    const { folder } = await run({ ...BASE, save_strategy });
    const { folder: trained } = await run(BASE);
    for (const [change, reason] of [
      [otherRows, /--data holds other rows/],
      [{ ...otherRows, dry_run: true }, /--data holds other rows/],
      [{ learning_rate: 0.5 }, /learning_rate was 0.001 and is now 0.5/],
      [{ model: trained }, /--model has other weights/],
      [{ lora_r: 2 }, /only one of the two runs trains an adapter/],
    ]) {
      await expect(resume(folder, { save_strategy, ...change })).rejects.toMatchObject({
        code: "BAD_CHECKPOINT",
        message: expect.stringMatching(reason),
      });
    }
    expect(
      (await resume(folder, { save_strategy, save_dtype: "bfloat16", eval_data: otherRows.data })).notices,
    ).toEqual([
      expect.stringContaining("at the start and at the end"),
      expect.stringMatching(/save_dtype was "float32" and is now "bfloat16"; the rows to evaluate on are others/),
      expect.stringContaining("already finished"),
    ]);
  });

  it("that recorded no hashes is compared by its options", async () => {
    const options = { save_strategy: "no" };
    const { folder } = await run({ ...BASE, ...options });
    await writeFile(join(folder, "finished.json"), '{"format_version": 1, "step": 1}');
    await expect(resume(folder, { ...options, ...otherRows })).rejects.toThrow(/data was/);
    await rm(join(folder, "model.safetensors"));
    expect((await resume(folder, options)).notices).toEqual([
      expect.stringContaining("no hash of its rows"),
      expect.stringContaining("already finished"),
    ]);
  });
});

it("notes a change to a file that a reward imports", async () => {
  const home = await scratchFolder();
  const reward = join(home, "score.mjs");
  await writeFile(
    reward,
    'import { scale } from "./scale.mjs";\nexport default ({ completionIds: [id] }) => id * scale;',
  );
  await writeFile(join(home, "scale.mjs"), "export const scale = 1;");
  const { folder } = await run({ ...BASE, reward });
  await writeFile(join(home, "scale.mjs"), "export const scale = -1;");
  const { notices, result } = await resume(folder, { reward, max_steps: 2 });
  expect(notices).toContain(
    "Since the run was saved: max_steps was 1 and is now 2; the reward file score.mjs has changed.",
  );
  expect(result.step).toBe(2);
});

it("refuses a changed picture, and takes one that has only moved", async () => {
  async function rowsWith(picture) {
    const home = await scratchFolder();
    await copyFile(fixture("vision", picture), join(home, "a.png"));
    const content = [
      { type: "image", image: "a.png" },
      { type: "text", text: "What?" },
    ];
    await writeFile(join(home, "rows.jsonl"), JSON.stringify({ prompt: [{ role: "user", content }] }));
    return { model: fixture("vision/qwen2_5_vl"), data: join(home, "rows.jsonl"), per_device_train_batch_size: 4 };
  }
  const { folder } = await run({ ...BASE, ...(await rowsWith("wide.png")) });
  const changed = { ...(await rowsWith("small.png")), max_steps: 2 };
  await expect(resume(folder, changed)).rejects.toThrow(/a picture or video that --data names has changed/);
  expect((await resume(folder, await rowsWith("wide.png"))).notices).toEqual([
    expect.stringContaining("already finished"),
  ]);

  const path = join(folder, "checkpoint-1/state.msgpack");
  const state = decodeState(await readFile(path), path);
  const { data, rows, model } = state.fingerprints;
  await writeFile(path, encodeState({ ...state, fingerprints: { data, rows, model } }));
  expect((await resume(folder, changed)).notices).toContainEqual(expect.stringContaining("no hash of its pictures"));
});
