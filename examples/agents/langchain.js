// A tool loop on LangChain: npm install @langchain/openai @langchain/core zod
import { tool } from "@langchain/core/tools";
import { ChatOpenAI } from "@langchain/openai";
import { z } from "zod";

const add = tool(({ a, b }) => String(a + b), {
  name: "add",
  description: "a + b",
  schema: z.object({ a: z.number(), b: z.number() }),
});

export default async function agent({ row, baseURL, apiKey, model, signal }) {
  const chat = new ChatOpenAI({ model, apiKey, configuration: { baseURL } }).bindTools([add]);
  const messages = [{ role: "user", content: row.prompt }];
  for (let turn = 0; turn < 4; turn++) {
    const message = await chat.invoke(messages, { signal });
    if (!message.tool_calls?.length) return Number(message.text.match(/\d+/g)?.at(-1) === String(row.answer));
    messages.push(message);
    for (const call of message.tool_calls) {
      const refusal = (error) => ({ role: "tool", tool_call_id: call.id, content: error.message });
      messages.push(await add.invoke(call).catch(refusal));
    }
  }
  return 0;
}
