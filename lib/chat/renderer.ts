// The one place where messages become tokens, and where sampled tokens are read back as a turn.
//
// A chat's ids are only ever appended to: a prompt, the assistant's turns, and the replies between them. Rendering a
// longer chat again can change its earlier tokens (Qwen3 drops old thinking), so each piece is cut from a probe chat.

import { badModel } from "../common/errors.js";
import type { ChatMessage, Prompt, ToolSchema } from "../common/messages.js";
import { escapeThinkTags, stripMarkers } from "./markers.js";
import {
  assistantMessage,
  badChat,
  callsOf,
  readMessage,
  readMessages,
  readTools,
  templateData,
  thinkingFieldOf,
  withResultsInOrder,
  withToolList,
  withToolsAsText,
} from "./messages.js";
import {
  ANSWER,
  assistantText,
  checkCallsReadable,
  checkNothingLost,
  forTemplate,
  MARK,
  openTurnOf,
  QUESTION,
  type TemplateTraits,
  type TurnUse,
  traitsOf,
} from "./template-traits.js";
import type { Tokenizer } from "./tokenizer.js";
import {
  afterOpening,
  type CallFormat,
  endsInThinking,
  openingAtEnd,
  type ParsedTurn,
  parseTurn,
} from "./tool-calls.js";

/** What a row or a call adds to its messages. */
export interface ChatSettings {
  tools?: readonly ToolSchema[];
  /** For the template, as `chat_template_kwargs`. */
  variables?: Record<string, unknown> | null;
}

export interface RenderedPrompt {
  /** It may contain markers, which `encode` handles. */
  text: string;
  /** The model's next token lies inside its thinking. */
  startsInThinking: boolean;
  encode(): Promise<Int32Array>;
}

const readAll = (messages: readonly object[]) => withResultsInOrder(readMessages(messages));

export class Renderer {
  private readonly variables: Record<string, unknown>;
  private readonly tools: readonly ToolSchema[];
  private knownTraits: TemplateTraits | undefined;

  constructor(
    private readonly tokenizer: Tokenizer,
    { tools = [], variables }: ChatSettings = {},
  ) {
    const { tools: amongVariables, ...others } = variables ?? {};
    this.variables = others;
    this.tools = tools.length > 0 ? tools : readTools(amongVariables, "tools in chat_template_kwargs");
  }

  /** Found on first use, so that plain prompts never run the template. */
  private get traits(): TemplateTraits {
    this.knownTraits ??= traitsOf(this.tokenizer, this.variables);
    return this.knownTraits;
  }

  /** The token that ends an assistant's turn: the template's, or else the tokenizer's EOS. */
  get endToken(): number | undefined {
    return this.traits.endOfTurn?.id ?? this.tokenizer.eosTokenId;
  }

  /** Throws unless the calls that the model will write can be read. */
  checkCallFormat(): void {
    if (this.tools.length === 0 || this.traits.callFormat) return;
    throw badModel(
      "The model's chat template writes tool calls in a form that is not supported. Those are JSON or <function=NAME> in <tool_call> tags, and bare JSON.",
    );
  }

  /** A string is used as it is. Messages open an assistant's turn or, if they end with one, leave it open. */
  prompt(prompt: Prompt): RenderedPrompt {
    const { tokenizer } = this;
    if (typeof prompt === "string")
      return { text: prompt, startsInThinking: endsInThinking(prompt), encode: () => tokenizer.encodePrompt(prompt) };
    const messages = this.withTools(readAll(prompt));
    const last = messages.at(-1);
    const opened = last?.role === "assistant" ? this.continued(messages.slice(0, -1), last) : this.opened(messages);
    return { ...opened, encode: () => tokenizer.encode(opened.text) };
  }

  /** Opens a new assistant's turn, even after another. */
  async nextTurn(messages: readonly ChatMessage[]): Promise<{ ids: Int32Array; startsInThinking: boolean }> {
    const { text, startsInThinking } = this.opened(this.withTools(readAll(messages)));
    return { ids: await this.tokenizer.encode(text), startsInThinking };
  }

  /** The start of a turn that is a call: up to the tool's name or, given that, up to its arguments. */
  callOpening(name?: string): string {
    const call = { name: name ?? MARK, arguments: { [MARK]: 1 } };
    // The model writes the start of the arguments itself, since their first token spans it.
    return this.upToMark(assistantMessage({ content: "", calls: [call] })).replace(/\s*\{"$|<parameter=$/, "");
  }

  /** The start of a turn whose reply begins with `text`. */
  textOpening(text: string): string {
    return this.upToMark({ role: "assistant", content: text + MARK });
  }

  /** A finished chat as its template writes it, for a classifier to score. */
  whole(messages: readonly object[]): string {
    return this.render(this.withTools(readAll(messages)), false);
  }

  /** The ids that the model would have to sample to give `message`, in a new turn or in one that a prompt has begun. */
  async turn(message: ChatMessage, isBegun = false): Promise<Int32Array> {
    const { tokenizer, traits } = this;
    const before = this.render([QUESTION], true);
    const text = this.turnText(readMessage(message, "a message"), before, isBegun);
    const [start, all] = await Promise.all([tokenizer.encode(before), tokenizer.encode(before + text)]);
    // The start of the text can merge with the turn's header into one token.
    const isApart = !isBegun && start.every((id, index) => id === all[index]);
    const ids = isApart ? all.subarray(start.length) : await tokenizer.encodeInside(text);
    if (traits.endOfTurn) return ids.subarray(0, ids.lastIndexOf(traits.endOfTurn.id) + 1 || ids.length);
    return Int32Array.from([...ids, this.endToken ?? []].flat());
  }

  /** The ids from a turn that ended with `lastToken` to the start of the next. A missing end token is added. */
  async reply(
    messages: readonly ChatMessage[],
    lastToken: number | undefined,
    opensTurn = true,
  ): Promise<{ ids: Int32Array; startsInThinking: boolean }> {
    const { tokenizer, traits } = this;
    const given = readAll(messages);
    const text = this.afterMark(this.render([QUESTION, ANSWER, ...given], opensTurn));
    checkNothingLost([ANSWER, ...given], text, traits);
    const isClosed = lastToken === this.endToken;
    const ids = await tokenizer.encodeInside(isClosed && !traits.endOfTurn ? text.slice(traits.closing.length) : text);
    return {
      ids: isClosed && traits.endOfTurn ? ids.subarray(ids.indexOf(traits.endOfTurn.id) + 1) : ids,
      startsInThinking: openingAtEnd(text) !== undefined,
    };
  }

  /** Decodes one sampled turn. `text` keeps special tokens, which some models mark calls with, except a final one. */
  async parse(tokens: Int32Array, startsInThinking: boolean): Promise<ParsedTurn & { text: string }> {
    const { tokenizer } = this;
    const text = await (tokens.at(-1) === this.endToken
      ? tokenizer.decodeWhole(tokens.subarray(0, -1))
      : tokenizer.decodeTurn(tokens));
    return { text, ...this.read(text, startsInThinking) };
  }

  /** Parses the text of a turn. */
  read(text: string, startsInThinking: boolean): ParsedTurn {
    return parseTurn(text, this.callFormatOf(text), startsInThinking, this.tools);
  }

  /** Without tools, bare JSON is an answer, and the prompt itself may have asked for calls in either kind of tags. */
  private callFormatOf(text: string): CallFormat {
    if (this.tools.length > 0) return this.traits.callFormat ?? "tagged";
    return text.includes("<function=") && this.traits.callFormat === "xml" ? "xml" : "tagged";
  }

  private withTools(messages: ChatMessage[]): ChatMessage[] {
    return this.tools.length > 0 && !this.traits.supportsTools ? withToolList(messages, this.tools) : messages;
  }

  private opened(messages: readonly ChatMessage[]): Omit<RenderedPrompt, "encode"> {
    const text = this.render(messages, true);
    return { text, startsInThinking: openingAtEnd(text) !== undefined };
  }

  private continued(earlier: readonly ChatMessage[], last: ChatMessage): Omit<RenderedPrompt, "encode"> {
    if (callsOf(last).length > 0)
      throw badChat("the prompt ends with tool_calls. Add their results, or remove that turn");
    const thinking = openTurnOf(last, this.traits);
    if (thinking === undefined) {
      const marked = { ...last, content: assistantText(last, this.traits) + MARK };
      const text = this.render([...earlier, marked], false, "begun");
      return { text: text.slice(0, -(MARK + this.afterMark(text)).length), startsInThinking: false };
    }
    const { text, startsInThinking } = this.opened(earlier);
    const begun = this.traits.escapeTurnTokens(thinking);
    return { text: text + (startsInThinking ? afterOpening(begun) : begun), startsInThinking: true };
  }

  private turnText(message: ChatMessage, before: string, isBegun: boolean): string {
    const { traits } = this;
    checkCallsReadable(message, traits);
    const unclosed = openTurnOf(message, traits);
    if (isBegun || unclosed !== undefined) {
      if (thinkingFieldOf(message))
        throw badChat("a turn that has begun already cannot take reasoning_content. Put it in the text");
      const text = assistantText(message, traits);
      const content = MARK + escapeThinkTags(!isBegun && traits.thinkOpening ? afterOpening(text) : text);
      return this.afterMark(this.render([QUESTION, { ...message, content }], false, "begun"));
    }
    const whole = this.render([QUESTION, message], false, "sampled");
    if (whole.startsWith(before)) return whole.slice(before.length);
    const advice = "Check --chat-template-kwargs: a turn with thinking needs thinking on";
    throw badChat(`the chat template does not begin this assistant turn as it begins a new one. ${advice}`);
  }

  private upToMark(message: ChatMessage): string {
    const text = this.turnText(message, this.render([QUESTION], true), false);
    return text.slice(0, -(MARK + this.afterMark(text)).length);
  }

  private afterMark(text: string): string {
    const start = text.indexOf(MARK);
    if (start < 0) throw badModel("The model's chat template leaves out the assistant's turns.");
    return text.slice(start + MARK.length);
  }

  /** `use` applies to the last message. */
  private render(messages: readonly ChatMessage[], opensTurn: boolean, use: TurnUse = "history"): string {
    const { tokenizer, traits } = this;
    const adapted = messages.map((message, index) =>
      forTemplate(message, traits, tokenizer.asText, index === messages.length - 1 ? use : "history"),
    );
    const variables: Record<string, unknown> = { ...this.variables, add_generation_prompt: opensTurn };
    if (traits.supportsTools && this.tools.length > 0)
      variables.tools = templateData(this.tools, traits.escapeTurnTokens);
    const chat = traits.supportsTools ? adapted : withToolsAsText(adapted);
    const text = stripMarkers(tokenizer.renderPrompt(chat, variables));
    checkNothingLost(messages, text, traits);
    return text;
  }
}
