// Parses an assistant's text into thinking, reply and tool calls. Nothing here runs a call.
import { messageOf } from "../common/errors.js";
import { parseKeepingNumbers, pickMembers, tryParse } from "../common/json.js";
import type { ToolCall, ToolSchema } from "../common/messages.js";
import { isRecord, nestsDeeperThan } from "../common/values.js";
import { endOfXmlCall, XML_SHAPE, xmlCallAsJson } from "./xml-calls.js";

/**
 * "tagged" is JSON between <tool_call> tags, as Qwen3 writes it. "xml" has a tag for the function and for each argument
 * there instead, as Qwen3.5 does. "bare" is a turn that is all JSON, as Llama 3's is.
 */
export type CallFormat = "tagged" | "xml" | "bare";

export interface ParsedTurn {
  /** What is inside the think tags. */
  thinking: string;
  /** What is outside them. Thinking that is never closed leaves nothing. */
  reply: string;
  /** The turn without its calls. */
  content: string;
  calls: ToolCall[];
  /** There is no valid call, but something that looks like one. This is often the first sign of a collapsing policy. */
  isGarbled?: boolean;
}

export const THINK = "<think>";
export const END_THINK = "</think>";
export const CALL = "<tool_call>";
export const END_CALL = "</tool_call>";
const BARE_CALL = /^\s*(?:<\|python_tag\|>\s*)?(?=\{\s*"(?:name|type)")/;
const GARBLED_JSON = /<\/?tool_(call|response)>|\{\s*"name"/;
const GARBLED_XML = /<\/?tool_(call|response)>|<(function|parameter)=/;
export const MAX_NESTING = 100;
const SHAPE = 'a tool call is {"name": "...", "arguments": {...}}';

const malformed = (error: string): ToolCall => ({ name: "", arguments: {}, error });

/** Arguments may come as JSON text. Tables pad them with the other tools' names, as nulls, and those are dropped. */
export function argumentsOf(given: unknown): Record<string, unknown> | undefined {
  const value = typeof given === "string" ? tryParse(given.trim() || "{}", parseKeepingNumbers) : (given ?? {});
  return isRecord(value) ? pickMembers(value, (_, item) => item !== null) : undefined;
}

function readCall(json: string): ToolCall {
  let value: unknown;
  try {
    value = parseKeepingNumbers(json);
  } catch (error) {
    return malformed(`the tool call is not valid JSON (${messageOf(error).split(/, (\.\.\.)?"/)[0]})`);
  }
  if (!isRecord(value) || typeof value.name !== "string") return malformed(SHAPE);
  const given = argumentsOf(value.arguments ?? value.parameters);
  if (nestsDeeperThan(MAX_NESTING, given)) return malformed(`the arguments are nested more than ${MAX_NESTING} deep`);
  return given ? { name: value.name, arguments: given } : malformed(SHAPE);
}

function readXmlCall(call: string, tools: readonly ToolSchema[]): ToolCall {
  const json = xmlCallAsJson(call, tools);
  return json === undefined ? malformed(XML_SHAPE) : readCall(json);
}

/** Returns a function that finds where the JSON at `start` ends. A closing tag inside one of its strings is text. */
function jsonEndFinder(text: string): (start: number) => number {
  // What a failed scan has covered is not scanned again, which keeps the time linear.
  let failedAt = 0;
  return (start) => {
    if (start >= failedAt) {
      let [index, isInString] = [start, false];
      for (; index < text.length; index++) {
        const character = text[index];
        if (!isInString && text.startsWith(END_CALL, index)) return index;
        // A raw newline inside a string, or a backslash outside one, means that a quote is missing.
        if (character === (isInString ? "\n" : "\\")) break;
        if (character === "\\") index++;
        if (character === '"') isInString = !isInString;
      }
      failedAt = index;
    }
    const first = text.indexOf(END_CALL, start);
    return first < 0 ? text.length : first;
  };
}

/** Whether only white space lies between the start of a line, or the end of a tag, and `index`. */
function beginsLine(text: string, index: number): boolean {
  let before = index - 1;
  while (text[before] === " " || text[before] === "\t") before--;
  return before < 0 || text[before] === "\n" || text[before] === ">";
}

interface Span {
  kind: "thinking" | "text" | "call";
  start: number;
  end: number;
}

/** After the first block of thinking, a <think> in the middle of a line is treated as text. */
function spansOf(text: string, format: CallFormat, startsInThinking: boolean): Span[] {
  const tags = /<\/?think>|<tool_call>/g;
  const endOfJson = jsonEndFinder(text);
  let spans: Span[] = [];
  let [done, hasThought] = [0, false];
  function add(kind: Span["kind"], end: number): void {
    spans.push({ kind, start: done, end: Math.min(end, text.length) });
    done = tags.lastIndex = Math.min(end, text.length);
    hasThought ||= kind === "thinking";
  }
  function addThinking(): void {
    const end = text.indexOf(END_THINK, done);
    add("thinking", end < 0 ? text.length : end + END_THINK.length);
  }
  if (startsInThinking) addThinking();
  while (format !== "bare" || !BARE_CALL.test(text.slice(done))) {
    const { 0: tag, index = 0 } = tags.exec(text) ?? {};
    if (tag === undefined) break;
    if (tag === CALL && format !== "bare") {
      const start = index + CALL.length;
      const end = (format === "xml" ? endOfXmlCall(text, start) : undefined) ?? endOfJson(start);
      add("text", index);
      add("call", end + END_CALL.length);
    } else if (tag === THINK && (!hasThought || beginsLine(text, index))) {
      add("text", index);
      addThinking();
    } else if (tag === END_THINK && !hasThought) {
      // Some models leave the opening tag out.
      [spans, done] = [[], 0];
      add("thinking", index + END_THINK.length);
    }
  }
  add("text", text.length);
  return spans;
}

const inside = (text: string, opening: string, closing: string) =>
  text.slice(text.startsWith(opening) ? opening.length : 0, text.endsWith(closing) ? -closing.length : undefined);

/**
 * A call inside the model's thinking is not a call. `startsInThinking` is for a prompt that wrote the opening tag.
 * The schemas of `tools` give the arguments of an "xml" call their types.
 */
export function parseTurn(
  text: string,
  format: CallFormat,
  startsInThinking = false,
  tools: readonly ToolSchema[] = [],
): ParsedTurn {
  const spans = spansOf(text, format, startsInThinking);
  const textsOf = (...kinds: Span["kind"][]) =>
    spans.filter(({ kind }) => kinds.includes(kind)).map(({ start, end }) => text.slice(start, end));
  const thoughts = textsOf("thinking");
  const thinking = thoughts.map((thought) => inside(thought, THINK, END_THINK)).join("\n");
  const reply = textsOf("text", "call").join("");
  if (format === "bare") {
    return BARE_CALL.test(reply)
      ? { thinking, reply, content: thoughts.join(""), calls: [readCall(reply.replace(BARE_CALL, ""))] }
      : { thinking, reply, content: text, calls: [] };
  }
  const calls = textsOf("call")
    .map((call) => inside(call, CALL, END_CALL))
    .map((call) => (format === "xml" ? readXmlCall(call, tools) : readCall(call)));
  return {
    thinking,
    reply,
    content: calls.length > 0 ? textsOf("thinking", "text").join("").trim() : text,
    calls,
    isGarbled: calls.length === 0 && (format === "xml" ? GARBLED_XML : GARBLED_JSON).test(reply),
  };
}

/** The opening tag, with the white space after it, if `text` ends with one. */
export function openingAtEnd(text: string): string | undefined {
  return text.trimEnd().endsWith(THINK) ? text.slice(text.lastIndexOf(THINK)) : undefined;
}

/** Whether a plain prompt leaves the model inside its thinking. A tag in the middle of a sentence is only a mention. */
export function endsInThinking(text: string): boolean {
  const start = text.lastIndexOf(THINK);
  return start > text.lastIndexOf(END_THINK) && (openingAtEnd(text) !== undefined || beginsLine(text, start));
}

interface SplitContent {
  /** With its tags, as it was written. Empty if there is none. */
  block: string;
  thinking: string;
  reply: string;
  /** The thinking is never closed. */
  isOpen: boolean;
}

/** Splits an assistant's text. Under a template that `opens` the thinking, the text needs no opening tag. */
export function splitThinking(content: string, opens: boolean): SplitContent {
  const opening = /^\s*<think>/.exec(content)?.[0] ?? "";
  const onOwnLine = content.search(/(?<=^|\n)<\/think>|<\/think>\n/);
  const end = onOwnLine < 0 && (opening || opens) ? content.indexOf(END_THINK) : onOwnLine;
  if (opening && end < 0) return { block: content, thinking: content.slice(opening.length), reply: "", isOpen: true };
  if (end < 0 || (!opening && content.slice(0, end).includes(THINK)))
    return { block: "", thinking: "", reply: content, isOpen: false };
  const [block, reply] = [content.slice(0, end + END_THINK.length), content.slice(end + END_THINK.length)];
  return { block, thinking: content.slice(opening.length, end), reply, isOpen: false };
}

/** Thinking in the tags and line ends that Qwen3 and DeepSeek-R1 write. */
export const thinkingBlock = (thinking: string) => `${THINK}\n${thinking.trim()}\n${END_THINK}\n\n`;

/** Removes the opening tag, for text that continues a prompt which already has it. */
export const afterOpening = (text: string) => text.replace(/^\s*<think>\n?/, "");
