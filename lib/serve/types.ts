// A request and its answer, in the one form that both of OpenAI's APIs are read into and written from.
import type { SamplingSettings } from "../../bindings/types.js";
import type { ChatMessage, ToolSchema } from "../common/messages.js";
import type { Row } from "../common/values.js";

export type Filters = Omit<SamplingSettings, "stopStrings">;

export interface ChatRequest {
  /** A picture is a part `{ type: "image", image }`, with a data URL. */
  messages: ChatMessage[];
  tools: ToolSchema[];
  toolChoice: "auto" | "none" | "required" | { name: string };
  parallelCalls: boolean;
  /** The answer has to be JSON. */
  json?: { schema?: Row };
  /** For the chat template. */
  variables: Row;
  maxTokens?: number;
  stop: string[];
  filters: Partial<Filters>;
  seed?: number;
}

export interface AnswerCall {
  id: string;
  name: string;
  /** JSON text. */
  arguments: string;
}

export interface Answer {
  reasoning: string;
  content: string;
  calls: AnswerCall[];
  finishReason: "stop" | "length" | "tool_calls";
  tokens: { prompt: number; completion: number; reasoning: number };
}

export interface Delta {
  kind: "reasoning" | "content";
  text: string;
}

export interface Listener {
  signal: AbortSignal;
  /** Which of a request's `n` answers this is. */
  choice: number;
  /** Text is wanted as it is drawn. Otherwise it is all delivered at the end. */
  streams: boolean;
  onDelta(delta: Delta): void;
}

export type Answerer = (request: ChatRequest, listener: Listener) => Promise<Answer>;

/** A server-sent event. */
export interface StreamEvent {
  event?: string;
  data: object | "[DONE]";
}

/** One HTTP request of either API. It passes its events to the function that it was made with. */
export interface Exchange {
  model: string;
  request: ChatRequest;
  choices: number;
  streams: boolean;
  add(choice: number, delta: Delta): void;
  /** Gives the body of a response that is not streamed. */
  finish(answers: Answer[]): object;
  /** Ends a stream that has begun. */
  fail(error: { message: string; type: string; param: string | null; code: string | null }): void;
}
