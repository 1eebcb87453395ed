// An agent on the OpenAI Agents SDK: npm install @openai/agents zod
import {
  Agent,
  MaxTurnsExceededError,
  ModelBehaviorError,
  OpenAIProvider,
  Runner,
  setTracingDisabled,
  tool,
} from "@openai/agents";
import { z } from "zod";

// Otherwise every rollout is sent to OpenAI as a trace.
setTracingDisabled(true);

const add = tool({
  name: "add",
  description: "a + b",
  parameters: z.object({ a: z.number(), b: z.number() }),
  execute: ({ a, b }) => a + b,
});

export default async function agent({ row, baseURL, apiKey, model, signal }) {
  const runner = new Runner({ modelProvider: new OpenAIProvider({ baseURL, apiKey }) });
  try {
    const calculator = new Agent({ name: "calculator", model, tools: [add] });
    const { finalOutput } = await runner.run(calculator, row.prompt, { maxTurns: 4, signal });
    return Number(finalOutput?.match(/\d+/g)?.at(-1) === String(row.answer));
  } catch (error) {
    // These are the model's mistakes, which it can learn from only if they are scored.
    if (error instanceof MaxTurnsExceededError || error instanceof ModelBehaviorError) return 0;
    throw error;
  }
}
