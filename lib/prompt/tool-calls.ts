// Reads the tool calls out of a turn's text. Nothing here runs any of it.
import { messageOf } from "../shared/errors.js";
import type { ToolCall } from "../shared/messages.js";
import { isRecord, nestsDeeperThan } from "../shared/values.js";

/** "tagged" is JSON between <tool_call> tags, as Qwen writes it. "bare" is a turn that is all JSON, as Llama 3's is. */
export type CallFormat = "tagged" | "bare";

export interface ParsedTurn {
  /** What the turn says besides its calls. */
  content: string;
  calls: ToolCall[];
  /** It has no call, but the look of one under the wrong tags, which is how a policy's collapse often starts. */
  isGarbled?: boolean;
}

const TAGGED_CALL = /<tool_call>(.*?)(?:<\/tool_call>|$)/gs;
const END_OF_THINKING = "</think>";
const MAX_NESTING = 100;
const SHAPE = 'a tool call is {"name": "...", "arguments": {...}}';

const malformed = (error: string): ToolCall => ({ name: "", arguments: {}, error });

/** Arguments may come as JSON text. Tables pad them with the other tools' names, as nulls, and those are dropped. */
export function argumentsOf(given: unknown): Record<string, unknown> | undefined {
  try {
    const value: unknown = typeof given === "string" ? JSON.parse(given) : (given ?? {});
    return isRecord(value) ? Object.fromEntries(Object.entries(value).filter(([, item]) => item !== null)) : undefined;
  } catch {
    return undefined;
  }
}

function readCall(json: string): ToolCall {
  let value: unknown;
  try {
    value = JSON.parse(json);
  } catch (error) {
    return malformed(`the tool call is not valid JSON (${messageOf(error).split(/, (\.\.\.)?"/)[0]})`);
  }
  if (!isRecord(value) || typeof value.name !== "string") return malformed(SHAPE);
  const given = argumentsOf(value.arguments ?? value.parameters);
  if (nestsDeeperThan(MAX_NESTING, given)) return malformed(`the arguments are nested more than ${MAX_NESTING} deep`);
  return given ? { name: value.name, arguments: given } : malformed(SHAPE);
}

/** A call inside the model's thinking is not a call. */
export function parseTurn(text: string, format: CallFormat): ParsedTurn {
  const end = text.lastIndexOf(END_OF_THINKING);
  const thought = end >= 0 ? end + END_OF_THINKING.length : text.trimStart().startsWith("<think>") ? text.length : 0;
  const [thinking, said] = [text.slice(0, thought), text.slice(thought)];
  if (format === "bare") {
    const json = said.replace("<|python_tag|>", "").trim();
    return /^\{\s*"(name|type)"/.test(json)
      ? { content: thinking, calls: [readCall(json)] }
      : { content: text, calls: [] };
  }
  const calls = [...said.matchAll(TAGGED_CALL)].map(([, json = ""]) => readCall(json));
  return {
    content: calls.length > 0 ? (thinking + said.replace(TAGGED_CALL, "")).trim() : text,
    calls,
    isGarbled: calls.length === 0 && /<\/?tool_(call|response)>|\{\s*"name"/.test(said),
  };
}
