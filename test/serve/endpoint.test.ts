// The two APIs, through the real clients.
import { request } from "node:http";
import { createOpenAI } from "@ai-sdk/openai";
import { ChatOpenAI } from "@langchain/openai";
import { Agent, tool as agentTool, OpenAIProvider, Runner, setTracingDisabled } from "@openai/agents";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import OpenAI from "openai";
import { describe, expect, it, vi } from "vitest";
import { z } from "zod";
import { defer } from "../../lib/common/deferred.js";
import { CohortError } from "../../lib/common/errors.js";
import { modelWithTemplate, THINKING_TEMPLATE } from "../rollout/environments/support.js";
import { callText, scripted } from "./support.js";

setTracingDisabled(true);

const ASK = { model: "m", messages: [{ role: "user", content: "Hi" }] };
const numbers = z.object({ a: z.number(), b: z.number() });
const tools = ["add", "sub"].map((name) => ({
  type: "function",
  function: { name, parameters: z.toJSONSchema(numbers) },
}));
const [ADD, SUB] = [callText("add", '{"a": 1, "b": 2}'), callText("sub", '{"a": 12345678901234567890, "b": 1.0}')];
const untilAborted = (signal) =>
  new Promise((_, reject) => signal.addEventListener("abort", () => reject(signal.reason)));

describe.for([false, true])("Chat Completions, streaming %s", (streams) => {
  async function ask(reply, more = {}, options = {}) {
    const { client, asked } = await scripted([reply].flat(), options);
    const { completions } = client.chat;
    if (!streams) return { asked, ...(await completions.create({ ...ASK, ...more })) };
    const stream = completions.stream({ ...ASK, ...more, stream_options: { include_usage: true } });
    let reasoning = "";
    for await (const chunk of stream) reasoning += chunk.choices[0]?.delta.reasoning_content ?? "";
    const whole = await stream.finalChatCompletion();
    // The client joins only the fields that it knows.
    if (reasoning) whole.choices[0].message.reasoning_content = reasoning;
    return { asked, ...whole };
  }

  it("gives text, reasoning and usage", async () => {
    const { choices, usage, asked } = await ask("<think>\nhm <b>\n</think>\n\né < 😀 <t", {
      temperature: 0,
      max_tokens: 7,
    });
    expect(choices).toMatchObject([
      { message: { content: "é < 😀 <t", reasoning_content: "hm <b>" }, finish_reason: "stop" },
    ]);
    expect(asked).toMatchObject([
      { prompt: "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", temperature: 0, maxTokens: 7 },
    ]);
    expect(usage).toMatchObject({
      prompt_tokens: asked[0].ids.length,
      total_tokens: asked[0].ids.length + usage.completion_tokens,
    });
    expect(usage.completion_tokens_details.reasoning_tokens).toBeGreaterThan(0);
  });

  it("reads a turn whose thinking the template opened", async () => {
    const { choices } = await ask("so</think>Yes", {}, { folder: await modelWithTemplate(THINKING_TEMPLATE) });
    expect(choices[0].message).toMatchObject({ content: "Yes", reasoning_content: "so" });
  });

  it("gives parallel calls, with their numbers as written", async () => {
    const [{ message, finish_reason }] = (await ask(`Sure.\n${ADD}\n${SUB}`, { tools })).choices;
    expect([message.content, finish_reason]).toEqual(["Sure.", "tool_calls"]);
    expect(message.tool_calls.map((call) => [call.function.name, call.function.arguments])).toEqual([
      ["add", '{"a":1,"b":2}'],
      ["sub", '{"a":12345678901234567890,"b":1.0}'],
    ]);
  });

  it.for([
    ["is malformed", "<tool_call>{oops}</tool_call>", { tools }],
    ["is not allowed", ADD, { tools, tool_choice: "none" }],
  ])("leaves a call that %s in the text", async ([, text, more]) => {
    const [{ message, finish_reason }] = (await ask(text, more)).choices;
    expect([message.content, message.tool_calls, finish_reason]).toEqual([text, undefined, "stop"]);
  });

  it.for([
    ["required", 'add", "arguments": {}}</tool_call>', '<tool_call>{"name": "'],
    [{ type: "function", function: { name: "add" } }, " {}}</tool_call>", '<tool_call>{"name": "add", "arguments":'],
  ])("begins the call for tool_choice %j", async ([choice, rest, opening]) => {
    const { choices, asked } = await ask(rest, { tools, tool_choice: choice, parallel_tool_calls: false });
    expect(asked[0].prompt.split("assistant\n")[1]).toBe(opening);
    expect(asked[0].stopStrings).toEqual(["</tool_call>"]);
    expect(choices[0].message.tool_calls).toMatchObject([{ function: { name: "add", arguments: "{}" } }]);
  });

  it("cuts at a stop string, and reports a length limit, for each of n", async () => {
    const { choices } = await ask(["one END two", "three EN…"], { stop: "END", n: 2 });
    expect(choices.map(({ message, finish_reason }) => [message.content, finish_reason]).sort()).toEqual([
      ["one", "stop"],
      ["three EN", "length"],
    ]);
  });

  it("draws again until the JSON fits its schema, and then gives up", async () => {
    const response_format = { type: "json_schema", json_schema: { name: "n", schema: z.toJSONSchema(numbers) } };
    const { choices, asked } = await ask(['"a": 1}', '"a": 1, "b": 2}'], { response_format });
    expect(choices[0].message.content).toBe('{"a": 1, "b": 2}');
    expect(asked[0].prompt).toMatch(/JSON schema:\n.*"required".*assistant\n\{$/s);
    expect(asked[0].key).not.toEqual(asked[1].key);
    await expect(ask(["a", "b", "c", "d"], { response_format })).rejects.toMatchObject({ status: 422 });
  });
});

describe("Responses", () => {
  it("streams the items that it also gives whole", async () => {
    const reply = `<think>hm</think>Sure.${ADD}`;
    const { client } = await scripted([reply, reply]);
    const body = { model: "m", input: "Hi", tools: [{ type: "function", name: "add" }] };
    const stream = client.responses.stream(body);
    const events = [];
    for await (const event of stream) events.push(event);
    const output = [
      { type: "reasoning", summary: [{ text: "hm" }] },
      { type: "message", content: [{ text: "Sure." }] },
      { type: "function_call", name: "add", arguments: '{"a":1,"b":2}' },
    ];
    expect(await stream.finalResponse()).toMatchObject({ status: "completed", output });
    expect(await client.responses.create(body)).toMatchObject({ output, output_text: "Sure." });
    expect(events.map((event) => event.sequence_number)).toEqual([...events.keys()]);
    expect(events.flatMap(({ type, delta }) => (type === "response.output_text.delta" ? delta : [])).join("")).toBe(
      "Sure.",
    );
  });

  it("continues from a stored response, and from no other", async () => {
    const { client, asked } = await scripted(["One", "Tw…"]);
    const first = await client.responses.create({ model: "m", input: "A", instructions: "Old" });
    const second = await client.responses.create({
      model: "m",
      input: "B",
      previous_response_id: first.id,
      store: false,
    });
    expect(
      asked[1].prompt
        .replace(/<\|im_\w+\|>|\n/g, " ")
        .trim()
        .split(/ +/),
    ).toEqual("user A assistant One user B assistant".split(" "));
    expect(second).toMatchObject({ status: "incomplete", incomplete_details: { reason: "max_output_tokens" } });
    const lost = client.responses.create({ model: "m", input: "C", previous_response_id: second.id });
    await expect(lost).rejects.toMatchObject({ status: 404, param: "previous_response_id" });
  });
});

describe("other SDKs", () => {
  const script = () => scripted([`<think>hm</think>Sure.${ADD}`, "It is 3"]);
  const SECOND_PROMPT = /Sure\.<tool_call>\{"name": "add".*tool\n3<\|im_end\|>/s;

  it.for(["responses", "chat"])("streams a tool loop of the AI SDK over %s", async (api) => {
    const { asked, baseURL, apiKey } = await script();
    const add = tool({ inputSchema: numbers, execute: ({ a, b }) => a + b });
    const model = createOpenAI({ baseURL, apiKey })[api]("m");
    const result = streamText({ model, prompt: "Hi", tools: { add }, stopWhen: stepCountIs(3) });
    expect([await result.text, await result.finishReason]).toEqual(["It is 3", "stop"]);
    expect(asked[1].prompt).toMatch(SECOND_PROMPT);
    expect((await result.usage).inputTokens).toBe(asked[1].ids.length);
  });

  it("streams a tool loop of the Agents SDK", async () => {
    const { asked, baseURL, apiKey } = await script();
    const add = agentTool({ name: "add", description: "", parameters: numbers, execute: ({ a, b }) => a + b });
    const runner = new Runner({ modelProvider: new OpenAIProvider({ baseURL, apiKey }) });
    const result = await runner.run(new Agent({ name: "a", model: "m", tools: [add] }), "Hi", { stream: true });
    await result.completed;
    expect(result.finalOutput).toBe("It is 3");
    expect(asked[1].prompt).toMatch(SECOND_PROMPT);
  });

  it("gives structured output to the AI SDK, the Agents SDK and LangChain", async () => {
    const { baseURL, apiKey } = await scripted(Array(4).fill('"a": 1, "b": 2}'));
    const model = createOpenAI({ baseURL, apiKey })("m");
    const runner = new Runner({ modelProvider: new OpenAIProvider({ baseURL, apiKey }) });
    const chain = (useResponsesApi) =>
      new ChatOpenAI({ model: "m", apiKey, useResponsesApi, configuration: { baseURL } });
    expect([
      (await generateText({ model, prompt: "Hi", output: Output.object({ schema: numbers }) })).output,
      (await runner.run(new Agent({ name: "a", model: "m", outputType: numbers }), "Hi")).finalOutput,
      await chain(false).withStructuredOutput(numbers).invoke("Hi"),
      await chain(true).withStructuredOutput(numbers).invoke("Hi"),
    ]).toEqual(Array(4).fill({ a: 1, b: 2 }));
  });
});

describe("errors", () => {
  const image = (url) => ({ messages: [{ role: "user", content: [{ type: "image_url", image_url: { url } }] }] });

  it.for([
    [{ model: "other" }, 404, "model", /"m" is/],
    [{ messages: [] }, 400, "messages", /Too small/],
    [{ messages: [{ role: "user", text: "Hi" }] }, 400, "messages.0.content", /only an assistant/],
    [{ frequency_penalty: 1 }, 400, "frequency_penalty", /only 0/],
    [{ logprobs: true }, 400, "logprobs", /only false/],
    [{ functions: [] }, 400, "functions", /not supported/],
    [{ tool_choice: "required" }, 400, "tool_choice", /needs tools/],
    [{ tools, tool_choice: { type: "function", function: { name: "mul" } } }, 400, "tool_choice", /"mul"/],
    [image("small.png"), 400, "messages.0.content.0.image_url.url", /data URL/],
    [image("data:image/png;base64,AAAA"), 400, "messages", /only text/],
    [{ messages: [{ role: "user", content: "z".repeat(3000) }] }, 400, "messages", /maximum context length is 2000/],
    [{ messages: [{ role: "user", content: "z".repeat(2 ** 20) }] }, 413, null, /limit of 1/],
  ])("refuses bad request %# before it streams", async ([more, status, param, message]) => {
    const { client, asked } = await scripted([]);
    const error = await client.chat.completions.create({ ...ASK, stream: true, ...more }).catch((thrown) => thrown);
    expect(error).toMatchObject({
      status,
      param,
      type: "invalid_request_error",
      message: expect.stringMatching(message),
    });
    expect(asked).toEqual([]);
  });

  it("needs its key if it has one, and otherwise a loopback name", async () => {
    const { baseURL, client } = await scripted([], { apiKey: "right" });
    expect((await client.models.list()).data).toMatchObject([{ id: "m" }]);
    await expect(new OpenAI({ baseURL, apiKey: "wrong" }).models.list()).rejects.toBeInstanceOf(
      OpenAI.AuthenticationError,
    );
    const open = `${(await scripted([])).baseURL}/models`;
    const response = await new Promise((resolve) =>
      request(open, { headers: { host: "page.example" } }, resolve).end(),
    );
    expect(response.resume().statusCode).toBe(403);
  });

  it("bounds its queue, and stops sampling for a client that has gone", async () => {
    const [begun, dropped] = [defer(), defer()];
    const hang = (signal) => {
      begun.resolve();
      return untilAborted(signal).finally(dropped.resolve);
    };
    const { client } = await scripted([hang, "Next"], { maxRequests: 1 });
    const leaving = new AbortController();
    const first = client.chat.completions.create(ASK, { signal: leaving.signal }).catch(() => "gone");
    await begun.promise;
    await expect(client.chat.completions.create(ASK)).rejects.toBeInstanceOf(OpenAI.RateLimitError);
    leaving.abort();
    await Promise.all([first, dropped.promise]);
    expect((await client.chat.completions.create(ASK)).choices[0].message.content).toBe("Next");
  });

  it.for(["chat", "responses"])("reports a failure in the middle of a %s stream", async (api) => {
    const seen = [];
    async function fail(_, [listener]) {
      listener.add(70, false);
      await vi.waitUntil(() => seen.length > 0);
      throw new CohortError("RUN_FAILED", "out of memory");
    }
    const { client } = await scripted([fail]);
    const stream = await (api === "chat"
      ? client.chat.completions.create({ ...ASK, stream: true })
      : client.responses.create({ model: "m", input: "Hi", stream: true }));
    const reading = (async () => {
      for await (const event of stream) seen.push(event);
    })();
    await expect(reading).rejects.toThrow("out of memory");
  });
});
