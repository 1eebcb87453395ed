// The calls of Qwen3.5 and Qwen3-Coder, read back from the real templates and from text that a model might write.
import fc from "fast-check";
import { describe, expect, it } from "vitest";
import { Renderer } from "../../lib/chat/renderer.js";
import { parseTurn } from "../../lib/chat/tool-calls.js";
import { loadPolicy } from "../../lib/index.js";
import { fixture } from "../support/models.js";
import { askOracle } from "../support/oracle.js";
import { assistant, exampleRow, modelWith, user, withTemplate } from "./support.js";

const toolWith = (properties, more = {}) => ({
  type: "function" as const,
  function: { name: "f", description: "?", parameters: { type: "object", properties, ...more } },
});
const parameter = (key, value) => `<parameter=${key}>\n${value}\n</parameter>\n`;
const call = (body, name = "f") => `<tool_call>\n<function=${name}>\n${body}</function>\n</tool_call>`;
const callsIn = (text, tools = []) => parseTurn(text, "xml", false, tools).calls;
const MALFORMED = { name: "", arguments: {}, error: expect.stringContaining("a tool call is <function=NAME>") };

describe("under the real templates", () => {
  const TRAPS = [
    "3",
    "True",
    "None",
    "null",
    "[1]",
    "'",
    '"',
    "\\",
    "\n",
    "  ",
    "\t",
    "é",
    "🙂",
    "\u0007",
    "\u200b",
    "a",
  ];
  const TAGS = ["</tool_call>", "<tool_call>", "<think>", "</think>", "<|im_end|>", "</parameter>.", "</function>."];
  const string = fc.array(fc.constantFrom(...TRAPS, ...TAGS), { maxLength: 4 }).map((parts) => parts.join(""));
  const [integer, number] = [fc.integer(), fc.integer({ min: -99, max: 99 }).map((halves) => halves / 2)];
  const leaf = fc.oneof(string, number, fc.boolean(), fc.constant(null));
  const object = fc.dictionary(fc.constantFrom("items", "it's", "k"), fc.oneof(leaf, fc.array(leaf, { maxLength: 2 })));
  const array = fc.array(fc.oneof(leaf, object), { maxLength: 2 });
  const byType = { string, integer, number, boolean: fc.boolean(), object, array };
  const tools = [toolWith(Object.fromEntries(Object.keys(byType).map((type) => [type, { type }])))];
  const anyCall = fc.record({ name: fc.constant("f"), arguments: fc.record(byType, { requiredKeys: [] }) });
  const turns = fc.sample(fc.array(anyCall, { minLength: 1, maxLength: 3 }), { seed: 1, numRuns: 60 });
  const messageOf = (calls) =>
    assistant("So.", { tool_calls: calls.map((one) => ({ type: "function", function: one })) });

  let asking = null;
  async function realTemplates() {
    const chats = { ...turns.map((calls) => ({ messages: [user("?"), messageOf(calls)] })) };
    asking ??= askOracle("render_chats.py", JSON.stringify(chats), "qwen3_(coder|coder_v2|5_nothink|6|8_v2)$");
    return JSON.parse(await asking);
  }

  it("writes random calls as transformers does, and reads them back", async () => {
    const templates = Object.entries(await realTemplates());
    expect(templates).toHaveLength(5);
    for (const [name, { template, texts }] of templates) {
      const tokenizer = await withTemplate(fixture("sft/model"), template);
      const renderer = new Renderer(tokenizer, { tools });
      const { text: opening, startsInThinking } = new Renderer(tokenizer).prompt([user("?")]);
      for (const [index, calls] of turns.entries()) {
        const ids = await renderer.turn(messageOf(calls));
        expect(`${opening}${await tokenizer.decodeWhole(ids)}\n`, name).toBe(texts[index]);
        expect((await renderer.parse(ids, startsInThinking)).calls, name).toEqual(calls);
      }
    }
  });

  it("refuses to train on a call that would be read as another", async () => {
    const tokenizer = await withTemplate(fixture("sft/model"), (await realTemplates()).qwen3_6.template);
    for (const code of ["a\n</parameter>\n<parameter=b>", "<parameter=b>", ["</function></tool_call>"]]) {
      const messages = [user("?"), messageOf([{ name: "f", arguments: { code } }])];
      await expect(exampleRow(tokenizer, { messages })).rejects.toThrow(/the argument code of f holds/);
    }
  });

  it("passes on what the template refuses", async () => {
    const tokenizer = await withTemplate(fixture("sft/model"), (await realTemplates()).qwen3_8_v2.template);
    const system = { role: "system", content: "!" };
    const prompt = (messages, variables = {}) => new Renderer(tokenizer, { tools, variables }).prompt(messages);
    expect(() => prompt([system])).toThrow(/No user query/);
    expect(() => prompt([user("?"), system])).toThrow(/System message must be at the beginning/);
    expect(() => prompt([user("?")], { reasoning_effort: "most" })).toThrow(/Unexpected reasoning effort most/);
  });

  it("serves the library, which reads either kind of tags if it has no tools", async () => {
    const model = await modelWith({ "chat_template.jinja": (await realTemplates()).qwen3_6.template });
    await using policy = await loadPolicy(model, { dtype: "float32", threads: 1 });
    const { startsInThinking } = await policy.renderer().prompt([user("?")]);
    const read = async (text, settings = {}) =>
      policy.renderer(settings).parse(await policy.tokenizer.encode(`${text}<|im_end|>`), { startsInThinking });
    const three = call(parameter("string", 3));
    expect(await read(`Try ${three}\n</think>\n\n${three}`, { tools })).toMatchObject({
      thinking: `Try ${three}\n`,
      calls: [{ name: "f", arguments: { string: "3" } }],
    });
    expect((await read(three, { tools })).calls).toEqual([]);
    expect((await read(`</think>${three}`)).calls).toEqual([{ name: "f", arguments: { string: 3 } }]);
    expect((await read('</think><tool_call>{"name": "f"}</tool_call>')).calls).toEqual([{ name: "f", arguments: {} }]);
  });
});

it.for([
  [{ type: "string" }, "3", "3"],
  [{ type: "string" }, "None", "None"],
  [{ type: "string" }, '"a"', '"a"'],
  [{ type: "string" }, "  if a:\n    b\n", "  if a:\n    b\n"],
  [{ type: "string" }, "", ""],
  [{ type: "integer" }, " 3 ", 3],
  [{ type: "integer" }, "three", "three"],
  [{ type: "integer" }, "9007199254740993", "9007199254740993"],
  [{ type: "integer" }, "None", undefined],
  [{ type: "boolean" }, "False", false],
  [{ type: "boolean" }, "true", true],
  [{ type: "array" }, "[1,", "[1,"],
  [{ type: "object" }, "{'a': [None, \"it's True\\x07\"]}", { a: [null, "it's True\u0007"] }],
  [{ type: ["string", "null"] }, "null", undefined],
  [{ type: "string", nullable: true }, "None", undefined],
  [{ type: ["string", "integer"] }, "2.5", "2.5"],
  [{ anyOf: [{ type: "string" }, { type: "number" }] }, "2", 2],
  [{ anyOf: [{ type: "string" }, { type: "null" }] }, "2", "2"],
  [{ enum: ["1", 2] }, "1", "1"],
  [{ enum: ["1", 2] }, "2", 2],
  [{ $ref: "#/$defs/id" }, "7", "7"],
  [{ $ref: "#/properties/a" }, "7", 7],
  [undefined, '{"b": 1}', { b: 1 }],
  [undefined, "Oslo", "Oslo"],
])("reads an argument of the schema %j from %j", ([schema, text, wanted]) => {
  const tools = [toolWith({ a: schema }, { $defs: { id: { type: "string" } } })];
  expect(callsIn(call(parameter("a", text)), tools)).toEqual([{ name: "f", arguments: { a: wanted } }]);
});

const A = parameter("a", 1);
const WHOLE = { name: "f", arguments: { a: 1 } };

it.for([
  ["<tool_call><function=f><parameter=a>1</parameter></function></tool_call>", [WHOLE]],
  [call(A).replace("</tool_call>", ""), [WHOLE]],
  [call(A).slice(0, -30), [MALFORMED]],
  [call(A).replace("</function>", "") + call(A), [MALFORMED, WHOLE]],
  [call(A).replace("</parameter>", "") + call(A), [MALFORMED, WHOLE]],
  [call(A).replace("</tool_call>", "") + call(A), [MALFORMED]],
  [call(`<parameter=b>\n2\n${A}`), [MALFORMED]],
  [call(`Well, ${A}`), [MALFORMED]],
  [call(`${A}So.`), [MALFORMED]],
  [call("</parameter>"), [MALFORMED]],
  [call(A, ""), [MALFORMED]],
  [`<tool_call>{"name": "f"}</tool_call>${call(A)}`, [MALFORMED, WHOLE]],
  [call(parameter("a", "[".repeat(999) + "]".repeat(999))), [{ ...MALFORMED, error: expect.stringMatching(/deep/) }]],
])("finds the calls in case %#", ([text, calls]) => {
  expect(callsIn(text)).toEqual(calls);
});

it("counts a call without its outer tags as garbled", () => {
  expect(parseTurn(`<function=f>\n${A}</function>`, "xml")).toMatchObject({ calls: [], isGarbled: true });
  expect(parseTurn('It is {"name": "Oslo"}.', "xml").isGarbled).toBe(false);
});

it("keeps an argument named __proto__ as data", () => {
  const [{ arguments: given }] = callsIn(call(parameter("__proto__", '{"b": 1}')), [toolWith({})]);
  expect([Object.getPrototypeOf(given), Object.keys(given)]).toEqual([Object.prototype, ["__proto__"]]);
});

it("never throws, and gives only whole calls or errors", () => {
  const pieces = ["<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=a>", "</parameter>"];
  const piece = fc.oneof(fc.constantFrom(...pieces, "\n", "</think>", "'", "\\U00110000"), fc.json({ maxDepth: 1 }));
  const property = fc.property(fc.array(piece), fc.array(piece), (outside, inside) => {
    for (const found of callsIn(call(parameter("a", inside.join(""))) + outside.join("")))
      expect(found).toEqual(found.error ? MALFORMED : { name: "f", arguments: expect.any(Object) });
  });
  fc.assert(property, { seed: 1, numRuns: 500 });
});

// Rescanning the text from each repetition would run far past the test's time limit.
it.for(["<tool_call><function=f>", "<parameter=", "</parameter> ", "</function>", " ", "\\'", '\\"', "\n"])(
  "reads %j repeated half a million times",
  (piece) => {
    const text = `[1.0,'"${piece.repeat(500_000)}`;
    expect(callsIn(call(parameter("a", text)))[0].arguments.a === text).toBe(true);
    expect(callsIn(`<tool_call><function=f><parameter=a>${text}`)).toEqual([MALFORMED]);
  },
);

it.for(["tagged", "xml"] as const)("reads many %s calls whose closing tags all seem to be quoted", (format) => {
  expect(parseTurn('<tool_call>"</tool_call>"'.repeat(40_000), format).calls).toHaveLength(40_000);
});
