import { cpSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, it } from "vitest";
import { HIDDEN } from "../../lib/common/secrets.js";
import { PROMPT_OPTIONS, readRecorded } from "../../lib/runs/prompt-settings.js";
import { fixture, readJson, readLines } from "../support/models.js";
import { command, flagsOf, run, SMALL_RUN, supervise } from "../support/runs.js";
import { scratchFolder } from "../support/scratch.js";

const readPromptSettings = (folder) => readRecorded(folder, PROMPT_OPTIONS);

const PROMPTING = { system_prompt: "Be brief.", chat_template_kwargs: { mood: "calm" }, stop_strings: ["END"] };

it("finds a run's settings from its adapter, its merged model and a checkpoint, even one that was moved", async () => {
  const { folder } = await run({ ...PROMPTING, max_steps: 1, lora_r: 2, merge_lora: true });
  const moved = await scratchFolder();
  cpSync(join(folder, "checkpoint-1"), moved, { recursive: true });
  for (const model of [folder, join(folder, "merged"), join(folder, "checkpoint-1"), moved])
    expect((await readPromptSettings(model))?.settings).toEqual({ chat: true, ...PROMPTING });
  expect(await readPromptSettings(SMALL_RUN.model)).toBeUndefined();
  expect(await readPromptSettings("some/hub-model")).toBeUndefined();
});

it("knows that a run's rows were chats, without --chat", async () => {
  const messages = ["user", "assistant"].map((role) => ({ role, content: "Hi" }));
  const { folder } = await supervise({ data: [{ messages }], max_steps: 1 });
  expect((await readPromptSettings(folder))?.settings).toEqual({ chat: true });
});

it("reads a released run", async () => {
  const { max_completion_length } = readJson(fixture("formats/v4-episodes/run_config.json"));
  const recorded = await readRecorded(fixture("formats/v4-episodes/checkpoint-1"), ["chat", "max_completion_length"]);
  expect(recorded?.settings).toEqual({ chat: true, max_completion_length });
});

it.for([
  ["{", "cannot be read"],
  [
    JSON.stringify({ format_version: 1, stop_strings: [HIDDEN] }),
    "held a secret, so it is not used; give --stop-strings",
  ],
  [JSON.stringify({ format_version: 1, max_pixels: "many" }), "is not valid"],
])("says what it cannot use of %s", async ([text, notice]) => {
  const folder = await scratchFolder();
  writeFileSync(join(folder, "run_config.json"), text);
  const { settings, notices } = await readPromptSettings(folder);
  expect([settings, notices]).toEqual([{}, [expect.stringContaining(notice)]]);
});

it("evaluates a run's model as it was prompted, unless a flag says otherwise", async () => {
  const data = join(await scratchFolder(), "rows.jsonl");
  writeFileSync(data, '{"prompt": "One"}\n{"prompt": "Two"}\n');
  const { folder } = await run({ data, system_prompt: "Be brief.", max_steps: 1 });
  async function evaluated(...flags: string[]) {
    const output_dir = await scratchFolder();
    const options = { model: folder, data, reward: "length", device: SMALL_RUN.device, output_dir };
    const { stderr } = await command(["eval", ...flagsOf(options), ...flags]);
    return { stderr, prompt: readLines(output_dir, "completions.jsonl")[0].prompt };
  }
  const taken = await evaluated();
  expect(taken.prompt[0]).toEqual({ role: "system", content: "Be brief." });
  expect(taken.stderr).toContain('chat true, system_prompt "Be brief.", max_completion_length 12.');
  expect((await evaluated("--no-chat")).prompt).toBe("One");
});
