// A shop assistant on the AI SDK. It looks up a price, multiplies, and answers: see docs/agents.md.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

export const toolsFor = (prices) => ({
  price: tool({
    description: "The price of one item",
    inputSchema: z.object({ item: z.string() }),
    execute: ({ item }) => (Object.hasOwn(prices, item) ? prices[item] : "No such item"),
  }),
  multiply: tool({
    description: "a times b",
    inputSchema: z.object({ a: z.number(), b: z.number() }),
    execute: ({ a, b }) => a * b,
  }),
});

export default async function agent({ row, baseURL, apiKey, model, signal }) {
  const { text } = await generateText({
    model: createOpenAI({ baseURL, apiKey })(model),
    prompt: row.question,
    tools: toolsFor(row.prices),
    stopWhen: stepCountIs(4),
    abortSignal: signal,
  });
  return Number(text.match(/\d+/g)?.at(-1) === String(row.answer));
}
