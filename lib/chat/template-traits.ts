// Finds what a chat template supports by rendering short probe chats, and adapts messages so that it drops nothing.

import { CohortError } from "../common/errors.js";
import type { ChatMessage, ToolSchema } from "../common/messages.js";
import { escapeThinkTags, newMarker, stripMarkers, tokenEscaper } from "./markers.js";
import { assistantMessage, badChat, callsOf, isPicture, templateData, textOf, thinkingFieldOf } from "./messages.js";
import type { Tokenizer } from "./tokenizer.js";
import {
  afterOpening,
  type CallFormat,
  END_THINK,
  openingAtEnd,
  parseTurn,
  splitThinking,
  THINK,
  thinkingBlock,
} from "./tool-calls.js";
import { breaksXmlCall } from "./xml-calls.js";

export const MARK = newMarker("example");
export const QUESTION: ChatMessage = { role: "user", content: "?" };
export const ANSWER: ChatMessage = { role: "assistant", content: MARK };
const TOOL: ToolSchema = {
  type: "function",
  function: { name: MARK, description: "?", parameters: { type: "object", properties: {} } },
};
const PICTURE_TOKEN = /^<\|(image_pad|video_pad|vision_start|vision_end)\|>$/;
/** Bounds the cache, since every row may have its own template variables. */
const MAX_CACHED_TRAITS = 64;

export interface TemplateTraits {
  /** What follows the text of an assistant's last turn. */
  closing: string;
  /** The token in `closing` that ends the turn. */
  endOfTurn: { id: number; text: string } | undefined;
  /** The opening think tag and its line end, if the generation prompt has one. */
  thinkOpening: string | undefined;
  /** Whether the template renders `reasoning_content`, and `tools`. */
  supportsThinking: boolean;
  supportsTools: boolean;
  supportsPictures: boolean;
  /** Undefined for a format that `parseTurn` does not support. */
  callFormat: CallFormat | undefined;
  /** Escapes the tokens in a message's text that would end its turn, open another, or stand for a picture. */
  escapeTurnTokens(text: string): string;
}

function probe(tokenizer: Tokenizer, variables: Record<string, unknown>): TemplateTraits {
  function render(messages: ChatMessage[], opensTurn: boolean, tools?: ToolSchema[]): string {
    try {
      const own = { add_generation_prompt: opensTurn, ...(tools && { tools }) };
      return tokenizer.renderPrompt(messages, { ...variables, ...own });
    } catch (error) {
      // A template may reject a probe and still accept real chats. If it is broken, the real chats report that.
      if (error instanceof CohortError) return "";
      throw error;
    }
  }
  function callFormatAfter(before: string): CallFormat | undefined {
    const call = assistantMessage({ content: "", calls: [{ name: MARK, arguments: { a: 1 } }] });
    const whole = render([QUESTION, call], false, [TOOL]);
    let shared = 0;
    while (shared < before.length && before[shared] === whole[shared]) shared++;
    // The turn is cut after its call, since what closes a turn would spoil bare JSON.
    const endOf = (format: CallFormat) => (format === "xml" ? whole.length : whole.lastIndexOf("}") + 1);
    return (["tagged", "xml", "bare"] as const).find(
      (format) => parseTurn(whole.slice(shared, endOf(format)), format).calls[0]?.name === MARK,
    );
  }
  const [asked, withTools] = [render([QUESTION], true), render([QUESTION], true, [TOOL])];
  const closing = render([QUESTION, ANSWER], false).split(MARK)[1] ?? "";
  const added = [...tokenizer.addedTokens].filter(([text]) => text.trim() !== "");
  const [end] = added
    .filter(([text]) => closing.includes(text))
    .sort(([a], [b]) => closing.indexOf(a) - closing.indexOf(b) || b.length - a.length);
  // With an explicit system message and no generation prompt, the only added tokens are those that delimit turns.
  const frame = render([{ ...QUESTION, role: "system" }, QUESTION, ANSWER], false) || render([QUESTION, ANSWER], false);
  const isFrame = (text: string, id: number) =>
    (frame.includes(text) && text !== THINK && text !== END_THINK) ||
    id === tokenizer.eosTokenId ||
    PICTURE_TOKEN.test(text);
  const withReasoning = { role: "assistant", content: "?", reasoning_content: MARK };
  const supportsTools = withTools.includes(MARK);
  return {
    closing,
    endOfTurn: end && { text: end[0], id: end[1] },
    thinkOpening: openingAtEnd(asked),
    supportsThinking: render([QUESTION, withReasoning], false).includes(MARK),
    supportsTools,
    supportsPictures: render([{ role: "user", content: [{ type: "image" }] }], true).includes("<|image_pad|>"),
    callFormat: supportsTools ? callFormatAfter(withTools) : "tagged",
    escapeTurnTokens: tokenEscaper(added.flatMap(([text, id]) => (isFrame(text, id) ? text : []))),
  };
}

const traitsCache = new WeakMap<Tokenizer, Map<string, TemplateTraits>>();

export function traitsOf(tokenizer: Tokenizer, variables: Record<string, unknown>): TemplateTraits {
  const known = traitsCache.get(tokenizer) ?? new Map<string, TemplateTraits>();
  const key = JSON.stringify(variables);
  const traits = known.get(key) ?? probe(tokenizer, variables);
  if (known.size >= MAX_CACHED_TRAITS) known.clear();
  traitsCache.set(tokenizer, known.set(key, traits));
  return traits;
}

/** How a turn is rendered. A template may drop the thinking of "history"; "sampled" continues the generation prompt. */
export type TurnUse = "history" | "begun" | "sampled";

/** An assistant's text. Some data sets end it with the token that the template adds again. */
export function assistantText(message: ChatMessage, { endOfTurn }: TemplateTraits): string {
  const text = textOf(message);
  return endOfTurn && text.trimEnd().endsWith(endOfTurn.text) ? text.slice(0, text.lastIndexOf(endOfTurn.text)) : text;
}

/** The text of an assistant's turn whose thinking is never closed. */
export function openTurnOf(message: ChatMessage, traits: TemplateTraits): string | undefined {
  const { isOpen, block } = splitThinking(assistantText(message, traits), false);
  return isOpen ? block : undefined;
}

function withThinking(message: ChatMessage, traits: TemplateTraits, use: TurnUse) {
  const { thinkOpening, supportsThinking, escapeTurnTokens } = traits;
  const [text, field] = [
    escapeTurnTokens(assistantText(message, traits)),
    escapeTurnTokens(thinkingFieldOf(message) ?? ""),
  ];
  const inline = splitThinking(text, thinkOpening !== undefined);
  const isInline = inline.block !== "" && !inline.isOpen && (!field || field.trim() === inline.thinking.trim());
  const [thinking, reply] = isInline ? [inline.thinking, inline.reply] : [field, text];
  if (supportsThinking) {
    return isInline || field
      ? {
          reasoning_content: escapeThinkTags(thinking),
          content: escapeThinkTags(isInline ? reply.replace(/^\n+/, "") : reply),
        }
      : { content: escapeThinkTags(reply) };
  }
  const mustClose = use === "sampled" && thinkOpening !== undefined;
  const block = isInline ? inline.block : field || mustClose ? thinkingBlock(field) : "";
  if (use === "history") return { content: block + escapeThinkTags(reply) };
  return { content: escapeThinkTags((thinkOpening && block ? thinkOpening + afterOpening(block) : block) + reply) };
}

/** `asText` escapes whatever may have come from a tool or a database. */
export function forTemplate(
  message: ChatMessage,
  traits: TemplateTraits,
  asText: (text: string) => string,
  use: TurnUse,
): ChatMessage {
  const { tool_calls: _, reasoning_content: __, ...plain } = message;
  const { role, content } = message;
  const mark = role === "tool" ? asText : traits.escapeTurnTokens;
  const supportsPictures = traits.supportsPictures && role !== "assistant" && (role !== "tool" || traits.supportsTools);
  if (supportsPictures && Array.isArray(content) && content.some(isPicture)) {
    const asPart = (part: unknown) => ({ type: "text", text: mark(textOf({ role, content: [part] })) });
    return { ...plain, content: content.map((part) => (isPicture(part) ? part : asPart(part))) };
  }
  if (role === "tool") return { ...plain, content: mark(textOf(message)) };
  const calls = callsOf(message).map(({ id, ...call }) => ({
    ...(id !== undefined && { id }),
    type: "function",
    function: templateData(call, (text) => escapeThinkTags(asText(text))),
  }));
  return {
    ...plain,
    ...(role === "assistant" ? withThinking(message, traits, use) : { content: mark(textOf(message)) }),
    ...(calls.length > 0 && { tool_calls: calls }),
  };
}

/** Throws if the model could not write one of the message's calls so that it is read back the same. */
export function checkCallsReadable(message: ChatMessage, { callFormat }: TemplateTraits): void {
  if (callFormat !== "xml") return;
  for (const call of callsOf(message)) {
    const [key] = Object.entries(call.arguments).find(([, value]) => breaksXmlCall(value)) ?? [];
    if (key !== undefined)
      throw badChat(
        `the argument ${key} of ${call.name} holds a tool call's own tags, which this chat template cannot escape`,
      );
  }
}

/** Templates silently drop what they do not support. Throws if `text`, the rendering of `messages`, lacks something. */
export function checkNothingLost(messages: readonly ChatMessage[], text: string, traits: TemplateTraits): void {
  function need(written: string, what: string): void {
    if (!text.includes(stripMarkers(traits.escapeTurnTokens(written)).trim()))
      throw badChat(`the chat template leaves out ${what}. Remove it, or see --chat-template-path`);
  }
  const firstNames = new Map<string, unknown>();
  for (const message of messages) {
    const { role, name } = message;
    if (role === "tool") continue;
    if (role === "assistant" && message.tool_calls && traits.callFormat === "bare")
      need(assistantText(message, traits) + (thinkingFieldOf(message) ?? ""), "the text of a turn that has tool_calls");
    const isLoneSystem =
      role === "system" &&
      message === messages[0] &&
      !messages.some((other) => other !== message && other.role === role);
    if (role !== "assistant" && role !== "user" && !isLoneSystem)
      need(textOf(message), `a message of the role ${JSON.stringify(role)}`);
    if (typeof name !== "string" || name === "") continue;
    if (!firstNames.has(role)) firstNames.set(role, name);
    if (firstNames.get(role) !== name) need(name, `the "name" that tells one ${role} from another`);
  }
}
