// A tool loop on OpenAI's own client: npm install openai
import OpenAI from "openai";

const parameters = {
  type: "object",
  properties: { a: { type: "number" }, b: { type: "number" } },
  required: ["a", "b"],
};
const tools = [{ type: "function", function: { name: "add", description: "a + b", parameters } }];

export default async function agent({ row, baseURL, apiKey, model, signal }) {
  const client = new OpenAI({ baseURL, apiKey });
  const messages = [{ role: "user", content: row.prompt }];
  for (let turn = 0; turn < 4; turn++) {
    const { choices } = await client.chat.completions.create({ model, messages, tools }, { signal });
    const { message } = choices[0];
    if (!message.tool_calls) return Number(message.content.match(/\d+/g)?.at(-1) === String(row.answer));
    messages.push(message);
    for (const call of message.tool_calls) {
      const { a, b } = JSON.parse(call.function.arguments);
      messages.push({ role: "tool", tool_call_id: call.id, content: String(a + b) });
    }
  }
  return 0;
}
