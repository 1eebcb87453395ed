// The same conversation twice: as an environment's step, and as an agent on OpenAI's client.
import OpenAI from "openai";
import type { AgentInput, StepInput } from "../../lib/index.js";

export const [TURNS, TURN_TOKENS] = [4, 24];
const REPLY = "w1 ".repeat(10).trim();

export const step = ({ turn }: StepInput) => ({ observation: REPLY, done: turn === TURNS });

export default async function talk({ row, baseURL, apiKey, model }: AgentInput<{ prompt: string }>): Promise<number> {
  const { completions } = new OpenAI({ baseURL, apiKey }).chat;
  const messages: OpenAI.ChatCompletionMessageParam[] = [{ role: "user", content: row.prompt }];
  for (let turn = 0; turn < TURNS; turn++) {
    const { choices } = await completions.create({ model, messages, max_tokens: TURN_TOKENS });
    messages.push(...choices.map(({ message }) => message), { role: "user", content: REPLY });
  }
  return 0;
}
