// An agent on Vercel's AI SDK: npm install ai @ai-sdk/openai zod
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

// `--environment` takes this export as it is.
export const tools = {
  add: tool({
    description: "a + b",
    inputSchema: z.object({ a: z.number(), b: z.number() }),
    execute: ({ a, b }) => a + b,
  }),
};

export default async function agent({ row, baseURL, apiKey, model, signal }) {
  const { text } = await generateText({
    model: createOpenAI({ baseURL, apiKey })(model),
    prompt: row.prompt,
    tools,
    stopWhen: stepCountIs(4),
    abortSignal: signal,
  });
  return Number(text.match(/\d+/g)?.at(-1) === String(row.answer));
}
