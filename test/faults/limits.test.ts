// Past a limit of docs/limits.md the refusal is one clear line, from a process with little memory and processor time.

import { execFileSync } from "node:child_process";
import { readFileSync, renameSync, rmSync, symlinkSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { gzipSync } from "node:zlib";
import { expect, it } from "vitest";
import { compileBounded } from "../../lib/chat/chat-template.js";
import { parseTurn } from "../../lib/chat/tool-calls.js";
import { openModelFolder } from "../../lib/models/folder.js";
import { COHORT, start } from "../distributed/support.js";
import { changedModel, fixture, readJson } from "../support/models.js";
import { flagsOf, SMALL_RUN } from "../support/runs.js";
import { scratchFolder } from "../support/scratch.js";

const MIB = 2 ** 20;
const CAPS = { NODE_OPTIONS: "--max-old-space-size=512" };
const CPU_SECONDS = 20;

const write = (name, content) => (folder) => writeFileSync(join(folder, name), content());
const replace = (name, make) => (folder) => {
  rmSync(join(folder, name), { force: true });
  make(join(folder, name), folder);
};
const option = (flag, name, content) => (folder) => {
  write(name, content)(folder);
  return [flag, join(folder, name)];
};
const template = (source) => write("chat_template.jinja", () => source);
const config = (changes) => (folder) =>
  write("config.json", () => JSON.stringify({ ...readJson(folder, "config.json"), ...changes }))(folder);
const lengthThen = (length, text) =>
  Buffer.concat([Buffer.from(BigUint64Array.of(BigInt(length)).buffer), Buffer.from(text)]);
const gzipBomb = () => Buffer.concat(Array(1000).fill(gzipSync(Buffer.alloc(16 * MIB, " "))));

it.for([
  [
    "a row",
    option("--data", "d.jsonl", () => `{"prompt": "${"a".repeat(65 * MIB)}"}`),
    /line 1: the row is larger than 64 MiB/,
  ],
  [
    "a prompt",
    option("--data", "d.jsonl", () => `{"prompt": "${"a ".repeat(20 * MIB)}"}`),
    /line 1: a prompt of over 8 MiB/,
  ],
  [
    "a nested row",
    option("--data", "d.jsonl", () => `{"a": ${"[".repeat(MIB)}`),
    /line 1: .* nested more than 100 deep/,
  ],
  ["gzipped rows", option("--data", "d.gz", () => gzipBomb().subarray(0, MIB)), /d.gz: it unpacks to over 200 times/],
  [
    "a Parquet file on which the decoder spins",
    option("--data", "d.parquet", () => readFileSync(fixture("data/spinning.parquet"))),
    /d.parquet: the Parquet decoder ran past its deadline/,
  ],
  ["a gzipped config", option("--config", "c.yaml.gz", () => gzipBomb().subarray(0, MIB / 2)), /larger than 1 MiB/],
  ["a nested config", option("--config", "c.yaml", () => `chat_template_kwargs: ${"[".repeat(100_000)}`), /c.yaml/],
  [
    "a header",
    write("model.safetensors", () => lengthThen(20 * MIB, "[".repeat(20 * MIB))),
    /header is larger than 16 MiB/,
  ],
  ["a nested header", write("model.safetensors", () => lengthThen(15 * MIB, "[".repeat(15 * MIB))), /4 million lists/],
  ["a tensor", config({ vocab_size: 2 ** 24, hidden_size: 2 ** 24 }), /has shape .* but config.json calls for/],
  ["layers", config({ num_hidden_layers: 2 ** 24 }), /more than the 1024 allowed/],
  [
    "a model's file",
    (folder) => truncateSync(join(folder, "tokenizer.json"), 2 ** 32),
    /tokenizer.json: it is larger than 128 MiB/,
  ],
  ["a file with no end", replace("vocab.txt", (path) => symlinkSync("/dev/zero", path)), /vocab.txt: it is not a file/],
  [
    "weights that are a pipe",
    replace("model.safetensors", (path) => execFileSync("mkfifo", [path])),
    /it is not a file/,
  ],
  [
    "a link out of the folder",
    replace("vocab.txt", (path) => symlinkSync(process.execPath, path)),
    /outside the model's folder/,
  ],
  [
    "a shard out of the folder",
    replace("model.safetensors", (path) =>
      writeFileSync(`${path}.index.json`, '{"weight_map": {"a": "../a.safetensors"}}'),
    ),
    /not a safetensors file beside it/,
  ],
  [
    "a pickle",
    replace("model.safetensors", (_, folder) => writeFileSync(join(folder, "pytorch_model.bin"), "")),
    /is a pickle/,
  ],
  [
    "a model's own code",
    config({ model_type: "mine", auto_map: { AutoModel: "code.Mine" } }),
    /model_type "mine" is not/,
  ],
  [
    "a template that loops",
    template("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}"),
    /did not finish/,
  ],
  [
    "a template that doubles a list",
    template("{% set n = namespace(l=[1]) %}{% for i in range(60) %}{% set n.l = n.l + n.l %}{% endfor %}"),
    /far larger than the prompt/,
  ],
])("refuses %s", async ([, prepare, message]) => {
  const model = await changedModel("qwen2");
  const flags = [
    ...flagsOf({ ...SMALL_RUN, model, reward: "format", chat: true, output_dir: join(model, "out") }),
    ...(prepare(model) ?? []),
  ];
  const { status, stderr } = await start(
    ["sh", "-c", `ulimit -t ${CPU_SECONDS}; exec "$@"`, "sh", ...COHORT, ...flags],
    CAPS,
  ).ended;
  expect([status, stderr]).toEqual([2, expect.stringMatching(message)]);
  expect(stderr).toMatch(/^error: .{20,500}\n$/);
});

it.for([
  "{% set n = namespace(s='a') %}{% for i in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
  "{% set n = namespace(l=[]) %}{% for i in range(60) %}{% set n.l = [n.l, n.l] %}{% endfor %}{{ n.l | tojson }}",
  "{% set n = namespace(l=[]) %}{% for i in range(60) %}{% set m = namespace() %}{% set l = [m, m] %}{% set m.l = n.l %}{% set n.l = l %}{% endfor %}{{ n.l | tojson }}",
  "{% set s = 'a' | indent(500000, true) %}{% for i in range(400000) %}{% set t = s | upper %}{% endfor %}",
  "{% set s = 'a' | indent(500000, true) %}{% for i in range(900) %}{{ s }}{% endfor %}",
  "{% set r = range(50000) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
])("stops the template %s", (source) => {
  expect(() => compileBounded(source)({})).toThrow(/far larger than the prompt|did not finish/);
});

it("renders a long chat within those limits", () => {
  const messages = Array(3000).fill({ role: "user", content: "word ".repeat(200) });
  const source = readFileSync("test/fixtures/sft/model/chat_template.jinja", "utf8");
  expect(compileBounded(source)({ messages }).length).toBeGreaterThan(3_000_000);
});

it("takes a tool call that is nested too deep for a malformed one", () => {
  const text = `<tool_call>{"name": "a", "arguments": {"b": ${"[".repeat(9999)}${"]".repeat(9999)}}}</tool_call>`;
  expect(parseTurn(text, "tagged").calls).toEqual([
    { name: "", arguments: {}, error: expect.stringContaining("100 deep") },
  ]);
});

it("refuses a tool call with a long unclosed string without searching it again and again", () => {
  const text = `<tool_call>{"name": "a", "arguments": {"b": 1.0, "c": "${'\\"'.repeat(500_000)}}}</tool_call>`;
  expect(parseTurn(text, "tagged").calls).toEqual([{ name: "", arguments: {}, error: expect.any(String) }]);
});

it("trains on a file that is larger than its heap", async () => {
  const folder = await scratchFolder();
  const data = join(folder, "rows.jsonl");
  const row = `${JSON.stringify({ prompt: "One more word:", notes: "n".repeat(10_000) })}\n`;
  writeFileSync(data, Buffer.alloc(20_000 * row.length, row));
  const flags = flagsOf({ ...SMALL_RUN, data, reward: "format", output_dir: join(folder, "out") });
  const { status, stdout } = await start([...COHORT, ...flags], { NODE_OPTIONS: "--max-old-space-size=96" }).ended;
  expect([status, stdout]).toEqual([0, expect.stringContaining("20,000 rows")]);
});

it("takes a model whose files are links to namesakes, or to blobs", async () => {
  const [model, elsewhere] = [await changedModel("qwen2"), await scratchFolder()];
  for (const [name, target] of [
    ["tokenizer.json", "tokenizer.json"],
    ["config.json", "ab".repeat(20)],
  ]) {
    renameSync(join(model, name), join(elsewhere, target));
    symlinkSync(join(elsewhere, target), join(model, name));
  }
  expect((await openModelFolder(model)).sideFiles.has("tokenizer.json")).toBe(true);
});
