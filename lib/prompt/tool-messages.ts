// Tool calls and results as chat messages, for templates that know tools and for those that do not.
import type { ChatMessage, ToolSchema } from "../shared/messages.js";
import { isRecord } from "../shared/values.js";
import { argumentsOf, type ParsedTurn } from "./tool-calls.js";

interface Call {
  name: unknown;
  arguments: unknown;
}

export function assistantMessage({ content, calls }: ParsedTurn): ChatMessage {
  const toolCalls = calls.map(({ name, arguments: given }) => ({
    type: "function",
    function: { name, arguments: given },
  }));
  return { role: "assistant", content, ...(calls.length > 0 && { tool_calls: toolCalls }) };
}

/** A message's calls, in any of the usual spellings. */
function callsOf({ tool_calls: calls }: ChatMessage): Call[] {
  return (Array.isArray(calls) ? calls : []).filter(isRecord).map((call) => {
    const { name, arguments: given } = isRecord(call.function) ? call.function : call;
    return { name, arguments: argumentsOf(given) ?? given };
  });
}

/** What templates expect, with `asText` applied to all that a tool or a database may have written. */
export function forTemplate(message: ChatMessage, asText: (text: string) => string): ChatMessage {
  const { tool_calls: _, ...plain } = message;
  const content = message.content ?? "";
  if (message.role === "tool")
    return { ...plain, content: asText(typeof content === "string" ? content : JSON.stringify(content)) };
  const calls = callsOf(message).map((call) => ({
    type: "function",
    function: JSON.parse(JSON.stringify(call), (_, value) => (typeof value === "string" ? asText(value) : value)),
  }));
  return { ...plain, content, ...(calls.length > 0 && { tool_calls: calls }) };
}

const tagged = (tag: string, text: unknown) => `<${tag}>\n${text}\n</${tag}>`;

/** For a template that ignores tools: calls and results become text, in the tags that `parseTurn` reads. */
export function spelledOut(message: ChatMessage): ChatMessage {
  if (message.role === "tool") return { role: "user", content: tagged("tool_response", message.content) };
  const calls = callsOf(message).map((call) => tagged("tool_call", JSON.stringify(call)));
  return calls.length > 0
    ? { role: message.role, content: [message.content, ...calls].filter(Boolean).join("\n") }
    : message;
}

/** For such a template too: the tools go at the end of the system message. */
export function withToolList(messages: readonly ChatMessage[], tools: readonly ToolSchema[]): ChatMessage[] {
  const list = [
    "You have these tools:",
    ...tools.map((tool) => JSON.stringify(tool.function)),
    `To call one, write:\n${tagged("tool_call", '{"name":"...","arguments":{...}}')}`,
  ].join("\n");
  const [first, ...rest] = messages;
  if (first?.role === "system") return [{ ...first, content: `${first.content}\n\n${list}` }, ...rest];
  return [{ role: "system", content: list }, ...messages];
}
