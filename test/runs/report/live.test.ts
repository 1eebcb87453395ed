import { existsSync, readdirSync } from "node:fs";
import { mkdir, rm } from "node:fs/promises";
import { join } from "node:path";
import { expect, it, vi } from "vitest";
import { residue, run, SMALL_RUN } from "../../support/runs.js";
import { scratchFolder } from "../../support/scratch.js";
import { dataIn } from "./support.js";

const runIn = (folder) => dataIn(join(folder, "report.html")).runs[0];

it("is fresh during a run, and whole at its end", async () => {
  const output_dir = await scratchFolder();
  let [calls, during] = [0, undefined];
  async function reward(input) {
    // The second step waits here until the page has the first.
    if (++calls === 9) {
      await vi.waitUntil(() => existsSync(join(output_dir, "report.html")) && runIn(output_dir).step === 1, 100_000);
      during = runIn(output_dir);
    }
    return residue(input);
  }
  await run({ output_dir, reward, threads: 1, eval_data: SMALL_RUN.data, max_eval_rows: 2, eval_on_start: false });
  expect(during).toMatchObject({ state: "running", step: 1, totalSteps: 3 });
  const { state, logs, series } = runIn(output_dir);
  expect([state, logs.map(({ kind, groups }) => `${kind} ${groups.length}`)]).toEqual([
    "finished",
    ["training 6", "evaluation 2"],
  ]);
  expect(Object.fromEntries(series).eval_reward.steps).toEqual([3]);
  expect(readdirSync(output_dir).filter((name) => name.endsWith(".partial"))).toEqual([]);
});

it("says that a run has failed", async () => {
  const output_dir = await scratchFolder();
  await expect(run({ output_dir, threads: 1, max_steps: 9, reward: () => Number.NaN })).rejects.toThrow("has failed");
  expect(runIn(output_dir)).toMatchObject({ state: "failed", step: 3, warnings: [] });
});

it("costs one notice, and not the run, if it cannot be written", async () => {
  const { folder: output_dir } = await run({ threads: 1, max_steps: 1 });
  await rm(join(output_dir, "report.html"));
  await mkdir(join(output_dir, "report.html"));
  const { result, notices } = await run({ output_dir, threads: 1, max_steps: 2, resume_from_checkpoint: true });
  expect([result.step, notices]).toEqual([
    2,
    [expect.stringContaining("max_steps was 1"), expect.stringContaining("report.html could not be written")],
  ]);
});
