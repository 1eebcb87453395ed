import { join } from "node:path";
import { expect, it } from "vitest";
import { fixture, readJson } from "../support/models.js";
import { run, supervise } from "../support/runs.js";

const UNSET = { learning_rate: undefined, max_steps: 1 };

function settingsOf({ folder }) {
  const { lora_alpha: alpha, target_modules: targets } = readJson(folder, "adapter_config.json");
  return [readJson(folder, "run_config.json").learning_rate, alpha, targets.length];
}

it.for([
  [{ lora_r: 4 }, [5e-5, 32, 7]],
  [{ lora_r: 4, lora_alpha: 2, lora_target_modules: "q_proj", learning_rate: 1e-6 }, [1e-6, 2, 1]],
  [{ lora_r: 4, use_rslora: true }, [5e-5, 8, 7]],
  [{ use_peft: true }, [1e-6, 32, 2]],
])("gives %j the rate, alpha and number of targets %j", async ([options, wanted]) => {
  expect(settingsOf(await run({ ...UNSET, ...options }))).toEqual(wanted);
});

it("gives a supervised adapter its own rate, which a saved adapter gets too, and a whole model does not", async () => {
  const data = [{ prompt: "a", completion: "b" }];
  const first = await supervise({ ...UNSET, data, lora_r: 4, lora_alpha: 3 });
  expect(settingsOf(first)).toEqual([1e-3, 3, 7]);
  expect(settingsOf(await run({ ...UNSET, model: first.folder }))).toEqual([5e-5, 3, 7]);
  expect(settingsOf(await run({ ...UNSET, model: first.folder, lora_r: 4 }))).toEqual([5e-5, 3, 7]);
  expect(readJson((await run(UNSET)).folder, "run_config.json").learning_rate).toBe(1e-6);
});

it("keeps the values that a run began with, when it is resumed or repeated", async () => {
  // As an earlier release recorded `--lora-r 4`.
  const recorded = { learning_rate: 1e-6, lora_alpha: null, lora_target_modules: null };
  const options = { ...UNSET, lora_r: 4, max_steps: 2, save_steps: 1 };
  const { folder } = await run({ ...options, ...recorded });
  const resumed = await run({ ...options, resume_from_checkpoint: join(folder, "checkpoint-1") });
  const finished = await run({ ...options, resume_from_checkpoint: true, output_dir: folder });
  const repeated = await run({ ...UNSET, model: fixture("models/qwen2"), config: join(folder, "run_config.json") });
  expect([resumed, finished, repeated].map(settingsOf)).toEqual(Array(3).fill([1e-6, 8, 2]));
  expect(finished.notices.join()).toContain("already finished");
});
