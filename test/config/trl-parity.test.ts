import { readFileSync } from "node:fs";
import { describe, expect, it } from "vitest";
import { canonicalName } from "../../lib/config/names.js";
import { refusal, resolve } from "./resolving.js";

type Values = Record<string, unknown>;

const fixture: { grpo: Values; rloo: Values; sft: Values; cases: { given: Values; derived: Values | null }[] } =
  JSON.parse(readFileSync(new URL("../fixtures/config/trl-defaults.json", import.meta.url), "utf8"));

/** What TRL's None stands for, where a config here holds that instead of null. */
const meaningOfNone = (trl: Values): Values => ({
  output_dir: "trainer_output",
  steps_per_generation: trl.gradient_accumulation_steps,
  generation_batch_size: trl.per_device_train_batch_size,
  num_generations_eval: trl.num_generations,
  epsilon_high: trl.epsilon,
  eval_steps: trl.logging_steps,
  resume_from_checkpoint: false,
  tf32: false,
});

// As TRL reads it.
const defaultOf = (trl: Values, name: string) =>
  name === "report_to" && trl[name] === "none" ? [] : (trl[name] ?? meaningOfNone(trl)[name] ?? null);

describe.each(["grpo", "rloo"] as const)("TRL's config for %s", (algorithm) => {
  // Unset, these two follow from the memory and from who samples; TRL's defaults would fix them.
  const { ds3_gather_for_generation: _, vllm_importance_sampling_correction: __, ...trl } = fixture[algorithm];

  it("has the same defaults", () => {
    const shared = Object.entries(resolve({ algorithm }).config).filter(([name]) => name in trl);
    expect(shared.length).toBeGreaterThan(45);
    expect(shared).toEqual(shared.map(([name]) => [name, defaultOf(trl, name)]));
  });

  it("has no field that is unknown here", () => {
    expect(Object.keys(trl).filter((name) => canonicalName(name) === undefined)).toEqual([]);
  });

  it("changes nothing when given whole, and only options that are used here can get a notice", () => {
    const { config, notices } = resolve({ algorithm }, trl);
    expect(config).toEqual(resolve({ algorithm }).config);
    expect(notices.filter((notice) => !notice.includes("has no effect when"))).toEqual([]);
  });
});

it("knows every field of TRL's SFTConfig, and has its defaults", () => {
  // Rows are shuffled in each epoch, as TRL's sampler does whatever it is told, and chats train the assistant only.
  const { shuffle_dataset: _, assistant_only_loss: __, remove_unused_columns: ___, loss_type, ...trl } = fixture.sft;
  const { config, notices } = resolve({ algorithm: "sft" }, { ...trl, loss_type });
  const shared = Object.entries(resolve({ algorithm: "sft" }).config).filter(([name]) => name in trl);
  expect(shared.length).toBeGreaterThan(25);
  expect(shared).toEqual(shared.map(([name]) => [name, defaultOf(trl, name)]));
  expect(config).toEqual(resolve({ algorithm: "sft" }).config);
  expect(notices.filter((notice) => !notice.includes("has no effect when"))).toEqual([]);
});

it.each(fixture.cases)("derives or refuses as TRL does: $given", async ({ given, derived }) => {
  if (derived === null) expect(await refusal(() => resolve(given))).toContain("(flags)");
  else expect(resolve(given).config).toMatchObject(derived);
});
