// An endpoint whose model says what the test tells it to. All else is real: the tokenizer, the template and the server.
import OpenAI from "openai";
import { onTestFinished } from "vitest";
import { loadTokenizer } from "../../lib/chat/tokenizer.js";
import { openEndpoint } from "../../lib/serve/endpoint.js";
import { modelAnswerer } from "../../lib/serve/model-answerer.js";
import { Prompter } from "../../lib/serve/prompter.js";
import { ItemStore } from "../../lib/serve/response-items.js";
import { fixture, GREEDY } from "../support/models.js";

export const callText = (name, given) => `<tool_call>{"name": "${name}", "arguments": ${given}}</tool_call>`;

/** Each reply is text, or a function of the request's abort signal. Text that ends in … is cut off there. */
export function scriptedEngine(tokenizer, replies) {
  const asked = [];
  async function draw({ prompt, listeners, endOfTurn, key }, settings, signal) {
    const next = replies.shift();
    asked.push({ ...settings, key, ids: prompt, prompt: await tokenizer.decodeWhole(prompt) });
    const text = typeof next === "function" ? await next(signal, listeners) : next;
    const isCut = text.endsWith("…");
    const ids = await tokenizer.encodeInside(isCut ? text.slice(0, -1) : text);
    const tokens = Int32Array.from(isCut ? ids : [...ids, endOfTurn]);
    for (const [index, id] of tokens.entries()) listeners?.[0].add(id, index === tokens.length - 1);
    const zeros = new Float32Array(tokens.length);
    return { tokens, logprobs: zeros, entropies: zeros, finishReason: isCut ? "length" : "stop" };
  }
  return { asked, tokenizer, model: {}, sample: ([group], settings, signal) => [[draw(group, settings, signal)]] };
}

export const prompterOf = (tokenizer, settings = {}) =>
  new Prompter(tokenizer, undefined, { chat: true, systemPrompt: null, variables: null, maxTokens: 2000, ...settings });

export async function endpointOf(served, limits = {}) {
  const place = { host: "127.0.0.1", port: 0, prefix: "", servedAt: () => served };
  const endpoint = await openEndpoint({ ...place, maxRequestBytes: 2 ** 20, maxRequests: 8, ...limits });
  onTestFinished(() => endpoint.close());
  const access = { baseURL: `${endpoint.origin}/v1`, apiKey: served.apiKey ?? "unused" };
  return { ...access, client: new OpenAI({ ...access, maxRetries: 0 }) };
}

export async function scripted(replies, { folder = fixture("sft/model"), apiKey = undefined, ...limits } = {}) {
  const tokenizer = await loadTokenizer(folder);
  const engine = scriptedEngine(tokenizer, replies);
  const answer = modelAnswerer(engine, prompterOf(tokenizer), { ...GREEDY, temperature: 1, maxTokens: 100 }, 4096);
  return { asked: engine.asked, ...(await endpointOf({ model: "m", apiKey, items: new ItemStore(), answer }, limits)) };
}
