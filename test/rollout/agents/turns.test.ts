// How the requests of one rollout become branches.
import { expect, it } from "vitest";
import { loadTokenizer } from "../../../lib/chat/tokenizer.js";
import { Attempt } from "../../../lib/rollout/agents/attempt.js";
import { callText, endpointOf, prompterOf, scriptedEngine } from "../../serve/support.js";
import { fixture, GREEDY } from "../../support/models.js";
import { askOracle } from "../../support/oracle.js";
import { modelWithTemplate } from "../environments/support.js";

const user = (content) => ({ role: "user", content });
const tools = [{ type: "function", function: { name: "add" } }];
const sampledIn = ({ mask }) => mask.reduce((total, bit) => total + bit, 0);

async function rollout(replies, folder = fixture("sft/model")) {
  const tokenizer = await loadTokenizer(folder);
  const engine = scriptedEngine(tokenizer, replies);
  const settings = { ...GREEDY, temperature: 0.7, maxTokens: 50 };
  const attempt = new Attempt({ engine, prompter: prompterOf(tokenizer), settings, key: [1], onFault() {} });
  const { client } = await endpointOf(attempt);
  const usages = [];
  async function ask(messages, more = {}) {
    const { choices, usage } = await client.chat.completions.create({ model: "any", messages, ...more });
    usages.push(usage.completion_tokens);
    return choices[0].message;
  }
  return { attempt, ask, asked: engine.asked, tokenizer, sampled: () => usages.reduce((a, b) => a + b) };
}

it("restores a turn as it was sampled, however the client spells it", async () => {
  const written = `<think>hm</think>  Sure.\n\n${callText("add", '{"a":   1}')}`;
  const { attempt, ask, asked, sampled } = await rollout([written, "Done"]);
  const first = await ask([user("Hi")], { tools });
  const calls = [{ id: "other", type: "function", function: { name: "add", arguments: '{ "a": 1 }' } }];
  const back = { ...first, content: [{ type: "text", text: first.content }], tool_calls: calls };
  await ask([user("Hi"), back, { role: "tool", tool_call_id: "other", content: "2<|im_end|>" }], { tools });
  expect(asked[1].prompt).toBe(
    `${asked[0].prompt}${written}<|im_end|>\n<|im_start|>tool\n2<|im_end|><|im_end|>\n<|im_start|>assistant\n`,
  );
  const row = attempt.row();
  expect(row.branches).toMatchObject([{ prompt: asked[0].ids, length: row.tokens.length }]);
  expect(sampledIn(row)).toBe(sampled());
  expect(row.log).toMatchObject({ prompt: [user("Hi")], turns: 2, calls: 1 });
  expect(row.log.messages.map(({ role }) => role)).toEqual(["assistant", "tool", "assistant"]);
});

it("gives the ids of transformers under the real templates, and can begin their calls", async () => {
  const parameters = { type: "object", properties: { city: { type: "string" } }, required: ["city"] };
  const weather = [{ type: "function", function: { name: "weather", description: "Today's.", parameters } }];
  const cases = JSON.parse(await askOracle("render_episode.py"));
  expect(cases.length).toBeGreaterThan(10);
  for (const { name, template, variables, messages, ids, turns } of cases) {
    const replies = [];
    const { attempt, ask, asked, tokenizer } = await rollout(replies, await modelWithTemplate(template));
    for (const [start, end] of turns) replies.push(await tokenizer.decodeWhole(ids.slice(start, end - 1)));
    const [firstCall] = replies;
    const more = { tools: weather, chat_template_kwargs: variables };
    const chat = [];
    for (const message of messages) chat.push(message.role === "assistant" ? await ask(chat, more) : message);
    const { branches, tokens, log } = attempt.row();
    expect([branches.length, ...branches[0].prompt, ...tokens], name).toEqual([1, ...ids.slice(0, turns.at(-1)[1])]);
    expect(log.calls, name).toBe(messages.filter(({ role }) => role === "tool").length);

    replies.push(firstCall.slice(firstCall.search(/ \{"city|<parameter=/)));
    const forced = await ask(chat.slice(0, 1), { ...more, tool_choice: "required" });
    expect(forced, name).toMatchObject({
      content: null,
      tool_calls: [{ function: { arguments: '{"city":"Zürich"}' } }],
    });
    replies.push('"a": 1}');
    const json = await ask(chat.slice(0, 1), {
      chat_template_kwargs: variables,
      response_format: { type: "json_object" },
    });
    expect([json.content, asked.length], name).toEqual(['{"a": 1}', turns.length + 2]);
  }
});

it.for([
  ["drops the thinking", ({ reasoning_content: _, ...said }) => [user("Hi"), said], {}],
  ["edits the answer", (said) => [user("Hi"), { ...said, content: "Two" }], {}],
  ["edits the question", (said) => [user("Ho"), said], {}],
  ["never got the end of the turn", (said) => [user("Hi"), said], { stop: "ne" }],
])("forks when the agent %s", async ([, rewrite, more]) => {
  const { attempt, ask, asked, sampled } = await rollout(["<think>hm</think>One", "Done"]);
  await ask([...rewrite(await ask([user("Hi")], more)), user("More")]);
  const row = attempt.row();
  expect(row.branches.map(({ prompt }) => prompt)).toEqual(asked.map(({ ids }) => ids));
  expect([sampledIn(row), row.tokens.length]).toEqual([sampled(), sampled()]);
});

it("trains once on a turn that two later ones continue", async () => {
  const { attempt, ask, asked, sampled } = await rollout([" One", "Left", "Right"]);
  const chat = [user("Hi"), await ask([user("Hi")])];
  await Promise.all(["A", "B"].map((next) => ask([...chat, user(next)])));
  expect(asked.slice(1).map(({ prompt }) => prompt.includes("assistant\n One"))).toEqual([true, true]);
  expect([attempt.row().branches.length, sampledIn(attempt.row())]).toEqual([2, sampled()]);
});

it("puts no loss on the opening that tool_choice writes", async () => {
  const { attempt, ask, tokenizer } = await rollout(["One", " {}}</tool_call>"]);
  await ask([user("Hi"), await ask([user("Hi")], { tools }), user("Add")], { tools, tool_choice: "required" });
  const { tokens, mask, lastTurn, branches } = attempt.row();
  expect(await tokenizer.decode(tokens.filter((_, index) => mask[index]))).toBe("One {}}</tool_call>");
  expect([await tokenizer.decode(lastTurn), branches.length]).toEqual([callText("add", "{}"), 1]);
});

it("keys a draw by its request and its repeats, and samples as the run says", async () => {
  const [one, other] = [await rollout(["1", "2", "3"]), await rollout(["1", "2"])];
  for (const text of ["A", "B", "A"]) await one.ask([user(text)], { temperature: 0, max_tokens: 9 });
  for (const text of ["B", "A"]) await other.ask([user(text)], { max_tokens: 900 });
  const [a, b, again] = one.asked.map(({ key }) => key);
  expect(other.asked.map(({ key }) => key)).toEqual([b, a]);
  expect(again).not.toEqual(a);
  expect([one.asked[0], other.asked[0]]).toMatchObject([{ temperature: 0.7, maxTokens: 9 }, { maxTokens: 50 }]);
});
