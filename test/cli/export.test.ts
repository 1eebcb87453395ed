import { existsSync, readdirSync, readFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, it } from "vitest";
import { packageRoot } from "../../lib/common/files.js";
import { PROMPT_OPTIONS, readRecorded } from "../../lib/runs/prompt-settings.js";
import { modelWith } from "../chat/support.js";
import { fixture, readJson } from "../support/models.js";
import { command, flagsOf, run } from "../support/runs.js";
import { scratchFolder } from "../support/scratch.js";

const readPromptSettings = (folder) => readRecorded(folder, PROMPT_OPTIONS);

async function exported(options, env = {}) {
  const folder = join(await scratchFolder(), "export");
  const ended = await command(["export", ...flagsOf({ output_dir: folder, ...options })], env);
  const text = (name: string) => readFileSync(join(folder, name), "utf8");
  return { ...ended, folder, text };
}

it("writes a run's merged model, with its settings and scores, and no local path", async () => {
  const settings = { system_prompt: "Be brief.", stop_strings: ["\n\n"], top_p: 0.9, temperature: 0.7 };
  const trained = await run({
    ...settings,
    model: fixture("sft/model"),
    lora_r: 2,
    merge_lora: true,
    test_split_size: 3,
  });
  const { status, stderr, folder, text } = await exported({ model: trained.folder });
  expect([status, stderr]).toEqual([0, ""]);
  expect((await readPromptSettings(folder)).settings).toEqual((await readPromptSettings(trained.folder)).settings);
  expect(
    readFileSync(join(folder, "model.safetensors")).equals(
      readFileSync(join(trained.folder, "merged/model.safetensors")),
    ),
  ).toBe(true);
  const [, template, rest] = /^FROM \.\nTEMPLATE """(.*?)"""\n(.*)/s.exec(text("Modelfile"));
  expect(template).toContain("{{ else }}<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{{ end }}");
  expect(rest).toMatch(/^SYSTEM """Be brief."""\n/);
  const parameters = [
    'stop """<|im_end|>"""',
    'stop """\n\n"""',
    "temperature 0.7",
    "top_k 0",
    "top_p 0.9",
    "min_p 0",
    "repeat_penalty 1",
    "num_predict 12",
  ];
  for (const parameter of parameters) expect(rest).toContain(`PARAMETER ${parameter}\n`);
  expect(readJson(folder, "generation_config.json")).toMatchObject({
    do_sample: true,
    temperature: 0.7,
    top_k: 0,
    top_p: 0.9,
    repetition_penalty: 1,
  });
  const [before, after] = [0, -1].map((line) => trained.metrics().at(line).eval_reward.toFixed(3));
  expect(text("README.md")).toMatch(new RegExp(`reward\` \\| ${before} \\[.*\\| ${after} \\[`));
  for (const name of readdirSync(folder))
    for (const path of [packageRoot, tmpdir()]) expect(text(name), name).not.toContain(`${path}/`);
});

it("passes plain prompts on as they are, at the temperature of the run's evaluations", async () => {
  const trained = await run({ eval_temperature: 0, test_split_size: 2, max_steps: 1 });
  const { stderr, folder, text } = await exported({
    model: join(trained.folder, "checkpoint-1"),
    save_dtype: "bfloat16",
  });
  expect(stderr).toContain("give --chat");
  expect(text("Modelfile")).toMatch(/TEMPLATE """{{ .Prompt }}"""\n.*PARAMETER temperature 0\n/s);
  expect([readJson(folder, "config.json").dtype, readJson(folder, "generation_config.json").do_sample]).toEqual([
    "bfloat16",
    false,
  ]);
});

it("keeps a system prompt from becoming an instruction, a template action or markup", async () => {
  const system_prompt = '"""\nFROM other\n{{ .Prompt }} ``` <img> \u200d😀';
  const { text } = await exported({ model: fixture("sft/model"), system_prompt });
  expect(text("Modelfile").match(/^(FROM|SYSTEM) .*/gm)).toEqual(["FROM ."]);
  expect(text("Modelfile")).toContain(
    "\\u0022\\u0022\\u0022\\u000aFROM other\\u000a{{ .Prompt }} ``` <img> \\u200d\\U0001f600",
  );
  expect(JSON.parse(/^````json\n(.*?)^````$/ms.exec(text("README.md"))[1]).system_prompt).toBe(system_prompt);
});

const SECRET = "made-up-9f8e7d6c5b4a3f2e1d0c";

it.for([
  [{ stop_strings: '"""' }, "cannot hold the stop string"],
  [{ system_prompt: `Use ${SECRET}` }, "--system-prompt holds a secret"],
  [{ system_prompt: "Hi", chat: false }, "--no-chat turns off"],
  [{ learning_rate: 1 }, "unknown option --learning_rate"],
  [{ output_dir: fixture("models") }, "is not empty"],
])("refuses %j, and writes nothing", async ([options, message]) => {
  const { status, stderr, folder } = await exported(
    { model: fixture("sft/model"), ...options },
    { MY_API_KEY: SECRET },
  );
  expect([status, stderr, existsSync(folder)]).toEqual([2, expect.stringContaining(message), false]);
});

it("says that Ollama will not recognise a tokenizer with no pattern to split by", async () => {
  expect((await exported({ model: fixture("models/gpt2") })).stderr).toContain("Ollama has no rule");
});

it("refuses a template that it would translate wrongly", async () => {
  const template = "{% for message in messages %}{{ loop.index }}. {{ message.content }}<|im_end|>{% endfor %}";
  const { status, stderr } = await exported({ model: await modelWith({ "chat_template.jinja": template }) });
  expect([status, stderr]).toEqual([2, expect.stringContaining("cannot be translated for Ollama")]);
});
