// Normalises chat messages and tools in the formats of TRL, OpenAI, ShareGPT and verl to the one that templates take.
import { CohortError } from "../common/errors.js";
import { mapLeaves, parseKeepingNumbers, pickMembers, spellingOf, tryParse } from "../common/json.js";
import type { ChatMessage, ToolSchema } from "../common/messages.js";
import { isRecord, nestsDeeperThan, type Row } from "../common/values.js";
import { numberLiteral } from "./markers.js";
import { argumentsOf, MAX_NESTING, type ParsedTurn } from "./tool-calls.js";

export const MESSAGE_EXAMPLE = '{"role": "user", "content": "..."}';

const ROLES = new Map(
  Object.entries({
    system: ["system", "developer"],
    user: ["user", "human"],
    assistant: ["assistant", "gpt", "chatgpt", "function_call"],
    tool: ["tool", "function", "ipython", "observation", "function_response"],
  }).flatMap(([role, names]) => names.map((name) => [name, role])),
);
const THINKING_KEYS = ["reasoning_content", "reasoning", "thinking"];

export const badChat = (reason: string) => new CohortError("BAD_DATA", `${reason}.`);

/** A table's cell holds a list or an object as JSON text. Other text is given back as it is. */
export function fromJson(value: unknown): unknown {
  const parsed = typeof value === "string" ? tryParse(value.trim() || "[]", parseKeepingNumbers) : undefined;
  return parsed === undefined ? value : parsed;
}

/** Normalises one message, and is idempotent. `name` identifies it in errors. */
export function readMessage(value: unknown, name: string): ChatMessage {
  const bad = (reason: string) => badChat(`${name} ${reason}`);
  // Parquet gives every message the keys of all the others, as nulls, and templates test for a key's presence.
  const given = isRecord(value) ? pickMembers(value, (key, item) => (item ?? null) !== null || key === "content") : {};
  const { from, value: said, function_call: oldCall, refusal: refused, ...message } = given;
  const givenRole = message.role ?? from;
  if (typeof givenRole !== "string" || givenRole === "")
    throw bad(`has no role. A message looks like ${MESSAGE_EXAMPLE}`);
  const role = ROLES.get(givenRole.toLowerCase()) ?? givenRole;
  if (message.role !== undefined && from !== undefined) message.from = from;
  if ((message.content ?? said ?? refused ?? null) !== null) message.content ??= said ?? refused;
  if (typeof message.content === "number")
    message.content = spellingOf(given, said === undefined ? "content" : "value") ?? String(message.content);
  if (givenRole === "function_call") [message.tool_calls, message.content] = [message.content, null];
  if (oldCall) message.tool_calls ??= [oldCall];
  if (message.audio !== undefined) throw bad('has "audio", which no model here takes');

  const { content = null } = message;
  const mayLackText = message.tool_calls || THINKING_KEYS.some((key) => message[key]);
  const isData = role === "tool" && "content" in message;
  if (typeof content !== "string" && !Array.isArray(content) && !isData && !(content === null && mayLackText))
    throw bad(`has no text as content. A message looks like ${MESSAGE_EXAMPLE}`);
  const odd = ["weight", "loss_mask"].find((key) => ![0, 1, false, true].some((flag) => flag === (message[key] ?? 1)));
  if (odd) throw bad(`has the ${odd} ${JSON.stringify(message[odd])}; it can be 0 or 1`);
  return { ...message, role };
}

export const readMessages = (messages: readonly unknown[], of = "") =>
  messages.map((message, index) => readMessage(message, `message ${index + 1}${of && ` of ${of}`}`));

/** OpenAI's `weight` and verl's `loss_mask` can take a turn out of the loss. */
export const carriesLoss = ({ weight, loss_mask: mask }: ChatMessage) => Boolean(weight ?? 1) && Boolean(mask ?? 1);

interface Call {
  id?: unknown;
  name: string;
  arguments: Row;
}

/** A message's tool calls, from any of the common formats. */
export function callsOf({ tool_calls: calls }: ChatMessage): Call[] {
  return [fromJson(calls) ?? []]
    .flat()
    .map(fromJson)
    .map((call) => {
      const outer: Row = isRecord(call) ? call : {};
      const { name, arguments: given, parameters } = isRecord(outer.function) ? outer.function : outer;
      const read = argumentsOf(given ?? parameters);
      if (typeof name === "string" && name !== "" && read && !nestsDeeperThan(MAX_NESTING, read))
        return { id: outer.id ?? undefined, name, arguments: read };
      throw badChat('tool_calls must be a list of calls such as {"name": "...", "arguments": {...}}');
    });
}

/** Prepares data that a template will print as JSON: strings go through `asText`, and numbers keep their literals. */
export const templateData = (data: unknown, asText: (text: string) => string) =>
  mapLeaves(data, (leaf, literal) =>
    literal ? numberLiteral(literal) : typeof leaf === "string" ? asText(leaf) : leaf,
  );

export const isPicture = (part: unknown) => isRecord(part) && (part.type === "image" || part.type === "video");

/** The text of one part of a message's content, if it is text. */
export function textOfPart(part: unknown): string | undefined {
  if (!isRecord(part)) return typeof part === "string" ? part : undefined;
  const text = part.type === "refusal" ? part.refusal : part.text;
  return typeof text === "string" && /^((in|out)put_)?text$|^refusal$/.test(String(part.type ?? "text"))
    ? text
    : undefined;
}

/** Content may be a list of parts, if all of them are text. A tool's may be any data. */
export function textOf({ role, content }: ChatMessage): string {
  if (typeof content === "string") return content;
  const parts: unknown[] = Array.isArray(content) ? content : [];
  const isTyped = (part: unknown) => isRecord(part) && part.type && textOfPart(part) !== undefined;
  if (role === "tool" && !(parts.length > 0 && parts.every(isTyped)))
    return JSON.stringify(templateData(content ?? null, String));
  const odd = parts.find((part) => textOfPart(part) === undefined);
  if (odd === undefined) return parts.map(textOfPart).join("");
  const type = JSON.stringify(isRecord(odd) ? odd.type : typeof odd);
  throw badChat(`a message of the role ${role} has content that is not text, in a part of the type ${type}`);
}

/** The thinking that an assistant's message has beside its content. */
export function thinkingFieldOf(message: ChatMessage): string | undefined {
  const key = THINKING_KEYS.find((name) => message[name]);
  if (key === undefined) return undefined;
  const thinking = message[key];
  if (typeof thinking === "string") return thinking;
  throw badChat(`the ${key} of a message must be text`);
}

/** Most templates omit call ids, so tool results must be in the order of their calls. */
export function withResultsInOrder(messages: readonly ChatMessage[]): ChatMessage[] {
  const ordered = [...messages];
  for (const [index, message] of messages.entries()) {
    if (!message.tool_calls || messages[index + 2]?.role !== "tool") continue;
    const ids = callsOf(message).map(({ id }) => id);
    const placeOf = ({ tool_call_id: id }: ChatMessage) => ids.indexOf(id ?? null);
    const results = messages.slice(index + 1, index + 1 + ids.length);
    if (results.every((result) => placeOf(result) >= 0))
      ordered.splice(index + 1, results.length, ...results.sort((a, b) => placeOf(a) - placeOf(b)));
  }
  return ordered;
}

/** Parquet pads each tool with the keys of all the others, as nulls. */
function withoutNulls(value: unknown): unknown {
  if (Array.isArray(value)) return value.some(isRecord) ? value.map(withoutNulls) : value;
  if (!isRecord(value)) return value;
  const kept = pickMembers(value, (key, item) => item !== null || key === "default");
  for (const [key, item] of Object.entries(kept)) Reflect.set(kept, key, withoutNulls(item));
  return kept;
}

/** Tools as objects or JSON text, with or without OpenAI's wrapper. `name` says where they are from. */
export function readTools(given: unknown, name: string): ToolSchema[] {
  const listed = fromJson(given ?? []);
  if (typeof listed === "string") throw badChat(`${name} is not JSON`);
  const tools = Array.isArray(listed) ? listed.map(fromJson) : [];
  if (!Array.isArray(listed) || !tools.every(isRecord) || nestsDeeperThan(MAX_NESTING, tools))
    throw badChat(`${name} must be a list of tools, each with a name and a JSON schema`);
  return tools.map((padded) => {
    const tool = withoutNulls(padded) as Row;
    return (isRecord(tool.function) ? tool : { type: "function", function: tool }) as unknown as ToolSchema;
  });
}

export function assistantMessage({ content, calls }: Pick<ParsedTurn, "content" | "calls">): ChatMessage {
  const toolCalls = calls.map(({ name, arguments: given }) => ({
    type: "function",
    function: { name, arguments: given },
  }));
  return { role: "assistant", content, ...(calls.length > 0 && { tool_calls: toolCalls }) };
}

const tagged = (tag: string, text: unknown) => `<${tag}>\n${text}\n</${tag}>`;

/** For a template that ignores tools: calls and results become text, in the tags that `parseTurn` reads. */
export function withToolsAsText(messages: readonly ChatMessage[]): ChatMessage[] {
  return messages.flatMap((message, index) => {
    if (message.role !== "tool") {
      const calls = callsOf(message).map(({ id: _, ...call }) => tagged("tool_call", JSON.stringify(call)));
      const { tool_calls: _, content, ...rest } = message;
      if (calls.length === 0) return message;
      const gap = content === "" || String(content).endsWith("\n") ? "" : "\n";
      return { ...rest, content: content + gap + calls.join("\n") };
    }
    // A turn's results make one message, since some templates insist that the roles alternate.
    if (messages[index - 1]?.role === "tool") return [];
    const end = messages.findIndex(({ role }, later) => later > index && role !== "tool");
    const results = messages
      .slice(index, end < 0 ? undefined : end)
      .map(({ content }) => tagged("tool_response", content));
    return { role: "user", content: results.join("\n") };
  });
}

/** For a template that ignores tools: lists them at the end of the system message. */
export function withToolList(messages: readonly ChatMessage[], tools: readonly ToolSchema[]): ChatMessage[] {
  const list = [
    "You have these tools:",
    ...tools.map((tool) => JSON.stringify(templateData(tool.function, String))),
    `To call one, write:\n${tagged("tool_call", '{"name":"...","arguments":{...}}')}`,
  ].join("\n");
  return withSystemText(messages, list);
}

/** Adds `text` to the end of the system message, or as one. */
export function withSystemText(messages: readonly ChatMessage[], text: string): ChatMessage[] {
  const [first, ...rest] = messages;
  if (first?.role === "system") return [{ ...first, content: `${textOf(first)}\n\n${text}` }, ...rest];
  return [{ role: "system", content: text }, ...messages];
}
