// Turns a request into the ids that the model continues.
import { isPicture, readMessages, textOf, withResultsInOrder, withSystemText } from "../chat/messages.js";
import { Renderer } from "../chat/renderer.js";
import type { Tokenizer } from "../chat/tokenizer.js";
import type { ChatMessage } from "../common/messages.js";
import { at, type Row } from "../common/values.js";
import { type EncodedPrompt, type PictureReader, withoutPictures } from "../data/media/picture-reader.js";
import { concatenate } from "../policy/batch.js";
import { badRequest } from "./errors.js";
import { chatKeys, type TurnMemory } from "./turn-memory.js";
import type { ChatRequest } from "./types.js";

export interface PromptSettings {
  /** Without it, the one message of a request is the prompt as it is. */
  chat: boolean;
  /** For a request that has none. */
  systemPrompt: string | null;
  variables: Row | null;
  maxTokens: number;
}

export interface ChatPrompt extends EncodedPrompt {
  /** With placeholders for their pictures. */
  messages: ChatMessage[];
  /** Identifies the chat to a `TurnMemory`. */
  key: string;
  /** `ids` with one placeholder for each picture. */
  unexpanded: Int32Array;
  /** The end of `ids` that was written for the model, to make its turn a call or JSON. */
  opening: Int32Array;
  renderer: Renderer;
  endOfTurn: number | undefined;
  startsInThinking: boolean;
  readsCalls: boolean;
}

const WHERE = "The request";
const NONE = new Int32Array();

const hasPictures = ({ content }: ChatMessage) => Array.isArray(content) && content.some(isPicture);

function jsonInstruction({ schema }: NonNullable<ChatRequest["json"]>): string {
  const fitting = schema ? ` It must match this JSON schema:\n${JSON.stringify(schema)}` : "";
  return `Give your final answer as JSON, with no other text.${fitting}`;
}

/** The sampler cannot be held to a grammar, so the turn is begun for the model. */
function openingOf({ tools, toolChoice, json }: ChatRequest, renderer: Renderer, readsCalls: boolean): string {
  if (typeof toolChoice === "object") return renderer.callOpening(toolChoice.name);
  if (toolChoice === "required")
    return renderer.callOpening(tools.length === 1 ? at(tools, 0).function.name : undefined);
  const wantsObject = json && (json.schema?.type ?? "object") === "object";
  return wantsObject && !readsCalls ? renderer.textOpening("{") : "";
}

export class Prompter {
  constructor(
    private readonly tokenizer: Tokenizer,
    private readonly pictures: PictureReader | undefined,
    private readonly settings: PromptSettings,
  ) {}

  async build(request: ChatRequest, memory?: TurnMemory): Promise<ChatPrompt> {
    const prompt = await (this.settings.chat ? this.chat(request, memory) : this.plain(request));
    this.checkLength(prompt.ids.length);
    return prompt;
  }

  private async chat(request: ChatRequest, memory: TurnMemory | undefined): Promise<ChatPrompt> {
    const { tokenizer, pictures } = this;
    const tools = request.toolChoice === "none" ? [] : request.tools;
    const variables = { ...this.settings.variables, ...request.variables };
    const renderer = new Renderer(tokenizer, { tools, variables });
    renderer.checkCallFormat();
    const given = this.messagesOf(request);
    if (!pictures && given.some(hasPictures)) throw badRequest("messages", "This model takes only text, not images.");
    const {
      prompt: messages,
      imageTokens,
      finish,
    } = (await pictures?.attachToChat(given, {}, WHERE)) ?? withoutPictures(given);
    this.checkLength(imageTokens);

    const keys = chatKeys([tools, variables], given);
    const known = memory?.recall(keys);
    const rest = known
      ? await renderer.reply(messages.slice(known.messages), known.ids.at(-1))
      : await renderer.nextTurn(messages);
    const readsCalls = tools.length > 0;
    const begun = openingOf(request, renderer, readsCalls);
    const opening = begun ? await tokenizer.encodeInside(begun) : NONE;
    const unexpanded = concatenate([known?.ids ?? NONE, rest.ids, opening], Int32Array);
    return {
      ...(await finish(unexpanded)),
      messages,
      key: at(keys, keys.length - 1),
      unexpanded,
      opening,
      renderer,
      endOfTurn: renderer.endToken,
      startsInThinking: rest.startsInThinking,
      readsCalls,
    };
  }

  private async plain({ messages, tools, json }: ChatRequest): Promise<ChatPrompt> {
    const first = at(messages, 0);
    if (messages.length > 1 || first.role !== "user" || hasPictures(first) || tools.length > 0 || json) {
      const takes = "one user message of text, and no tools or JSON format";
      throw badRequest("messages", `This model is served without a chat template, so it takes ${takes}. See --chat.`);
    }
    const renderer = new Renderer(this.tokenizer);
    const { encode, startsInThinking } = renderer.prompt(textOf(first));
    const ids = await encode();
    if (ids.length === 0) throw badRequest("messages", "The prompt is empty.");
    const unused = { key: "", opening: NONE, endOfTurn: undefined, readsCalls: false };
    return { ...unused, ids, unexpanded: ids, messages, renderer, startsInThinking };
  }

  private messagesOf({ messages, json }: ChatRequest): ChatMessage[] {
    const { systemPrompt } = this.settings;
    const read = withResultsInOrder(readMessages(messages));
    const lacksSystem = systemPrompt !== null && !read.some(({ role }) => role === "system");
    const all = lacksSystem ? withSystemText(read, systemPrompt) : read;
    return json ? withSystemText(all, jsonInstruction(json)) : all;
  }

  private checkLength(tokens: number): void {
    const { maxTokens } = this.settings;
    if (tokens <= maxTokens) return;
    const message = `This model's maximum context length is ${maxTokens} tokens of prompt, and the messages have ${tokens}.`;
    throw badRequest("messages", `${message} See --max-prompt-length.`, "context_length_exceeded");
  }
}
