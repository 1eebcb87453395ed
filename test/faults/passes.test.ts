import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { openCheckpoint } from "../../lib/runs/checkpoint.js";
import { fixture, readLines } from "../support/models.js";
import { scratchFolder } from "../support/scratch.js";
import { distance, readTensors } from "../support/tensors.js";
import { faultyRun, PROCESS_COUNTS } from "./support.js";

const weightsIn = (...folder) => readTensors(join(...folder, "model.safetensors"));

describe.for(PROCESS_COUNTS)("on %i", (processes) => {
  it("makes a pass that runs out of memory again smaller, to the same weights", async () => {
    const large = { per_device_train_batch_size: 128 / processes, num_generations: 32, max_completion_length: 40 };
    const run = await faultyRun(processes, { ...large, max_steps: 2, zero_stage: 3, reuse_activations: false });
    const roomy = join(run.scratch, "roomy");
    expect((await run.go(["--output-dir", roomy])).stderr).not.toContain("memory");
    const { status, stderr } = await run.go([], { COHORT_MAX_TENSOR_MIB: "3" });
    expect([status, stderr]).toEqual([
      0,
      expect.stringContaining("note: Step 1: a pass ran out of memory, and was done again"),
    ]);
    const moved = distance(weightsIn(roomy), weightsIn(fixture("models/qwen2")));
    expect(distance(weightsIn(roomy), weightsIn(run.folder)) / moved).toBeLessThan(1e-2);
    const passTokensIn = async (folder) => (await openCheckpoint(join(folder, "checkpoint-2"))).state.plan.passTokens;
    expect(await passTokensIn(run.folder)).toBeLessThan(await passTokensIn(roomy));
  });

  it("goes on sampling with fewer rows when the cache does not fit, to the same completions", async () => {
    const long = { per_device_train_batch_size: 64, num_generations: 16, max_completion_length: 400 };
    const shards = { zero_stage: 3, ds3_gather_for_generation: false, reuse_activations: false };
    const run = await faultyRun(processes, { ...long, ...shards, max_steps: 1, log_completions: true });
    const roomy = join(run.scratch, "roomy");
    await run.go(["--output-dir", roomy]);
    const { status, stderr } = await run.go([], { COHORT_MAX_TENSOR_MIB: "1" });
    expect([status, stderr]).toEqual([0, expect.stringContaining("note: Step 1: sampling ran out of memory")]);
    const idsIn = (folder) => readLines(folder, "completions.jsonl").map(({ completion_ids: ids }) => ids);
    expect(idsIn(run.folder)).toEqual(idsIn(roomy));
  });

  it("leaves the weights as they were in a step whose gradient overflows in one group", async () => {
    const rows = readFileSync(fixture("trl/rows.jsonl"), "utf8").trim().split("\n");
    const data = join(await scratchFolder(), "rows.jsonl");
    writeFileSync(
      data,
      rows.map((row, index) => JSON.stringify({ ...JSON.parse(row), overflows: index === 3 })).join("\n"),
    );
    const run = await faultyRun(
      processes,
      { data, scale_rewards: "none", save_steps: 1, shuffle_dataset: false, zero_stage: 2, max_steps: 3 },
      "if (input.row.overflows) return 1e30 * input.completionIds[0]",
    );
    const { status, stderr } = await run.go();
    expect([status, stderr]).toEqual([0, expect.stringContaining("Step 2: the loss or its gradient is not finite")]);
    expect(run.metrics().map((line) => line.skipped_updates)).toEqual([0, 1, 1]);
    const [first, second, third] = [1, 2, 3].map((step) => weightsIn(run.folder, `checkpoint-${step}`));
    expect(distance(first, second)).toBe(0);
    expect(distance(second, third)).toSatisfy((moved) => moved > 0 && moved < Number.POSITIVE_INFINITY);
  });
});
