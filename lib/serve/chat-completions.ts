// POST /v1/chat/completions.
import { z } from "zod";
import type { ChatMessage } from "../common/messages.js";
import { at, sum } from "../common/values.js";
import { readBody } from "./errors.js";
import {
  commonFields,
  effort,
  functionFields,
  imageDetail,
  imageUrl,
  newId,
  object,
  only,
  requestOf,
  secondsNow,
  tokenLimit,
  toolMode,
  toolOf,
} from "./fields.js";
import type { Answer, AnswerCall, Exchange, StreamEvent } from "./types.js";

const MAX_CHOICES = 16;
const MAX_STOPS = 16;

const part = z.discriminatedUnion("type", [
  z.object({ type: z.literal("text"), text: z.string() }),
  z
    .object({ type: z.literal("image_url"), image_url: z.object({ url: imageUrl, detail: imageDetail }) })
    .transform(({ image_url }) => ({ type: "image", image: image_url.url })),
]);

const message = z.object({
  role: z.enum(["system", "developer", "user", "assistant", "tool"]),
  content: z.union([z.string(), z.array(part)]).nullish(),
  name: z.string().nullish(),
  reasoning_content: z.string().nullish(),
  reasoning: z.string().nullish(),
  tool_call_id: z.string().nullish(),
  tool_calls: z
    .array(z.object({ id: z.string(), function: z.object({ name: z.string(), arguments: z.string() }) }))
    .nullish(),
});

const hasContent = ({ role, content }: z.infer<typeof message>) => role === "assistant" || (content ?? null) !== null;

const stopText = z.string().min(1).max(1000);

const schema = z.strictObject({
  ...commonFields,
  messages: z
    .array(message.refine(hasContent, { path: ["content"], error: "only an assistant may leave it out" }))
    .min(1),
  tools: z.array(z.object({ type: z.literal("function"), function: z.object(functionFields) })).nullish(),
  tool_choice: z.union([toolMode, z.object({ function: z.object({ name: z.string() }) })]).nullish(),
  response_format: z
    .discriminatedUnion("type", [
      z.object({ type: z.enum(["text", "json_object"]) }),
      z.object({ type: z.literal("json_schema"), json_schema: z.object({ schema: object.optional() }) }),
    ])
    .nullish(),
  max_tokens: tokenLimit,
  max_completion_tokens: tokenLimit,
  stop: z.union([stopText, z.array(stopText).max(MAX_STOPS)]).nullish(),
  n: z.int().min(1).max(MAX_CHOICES).nullish(),
  reasoning_effort: effort,
  frequency_penalty: only(0),
  presence_penalty: only(0),
  logprobs: only(false),
  logit_bias: z.strictObject({}).nullish(),
  modalities: z.array(z.literal("text")).nullish(),
});

function messageOf({ content, reasoning, reasoning_content, tool_calls, ...rest }: z.infer<typeof message>) {
  const thinking = reasoning_content ?? reasoning;
  return {
    ...rest,
    content: content ?? "",
    ...(thinking && { reasoning_content: thinking }),
    ...(tool_calls?.length && { tool_calls }),
  } as ChatMessage;
}

const callOf = ({ id, ...call }: AnswerCall) => ({ id, type: "function", function: call });

/** The assistant's message, as a client gets it and sends it back. */
export function chatMessageOf({ content, reasoning, calls }: Answer): ChatMessage {
  return {
    role: "assistant",
    content: content === "" && calls.length > 0 ? null : content,
    ...(reasoning !== "" && { reasoning_content: reasoning }),
    ...(calls.length > 0 && { tool_calls: calls.map(callOf) }),
  };
}

function usageOf(answers: readonly Answer[]) {
  const { prompt } = at(answers, 0).tokens;
  const completion = sum(answers.map(({ tokens }) => tokens.completion));
  return {
    prompt_tokens: prompt,
    completion_tokens: completion,
    total_tokens: prompt + completion,
    completion_tokens_details: { reasoning_tokens: sum(answers.map(({ tokens }) => tokens.reasoning)) },
  };
}

export function chatCompletion(given: unknown, send: (event: StreamEvent) => void): Exchange {
  const body = readBody(schema, given);
  const { tool_choice: choice, response_format: format } = body;
  const own = {
    messages: body.messages.map(messageOf),
    tools: (body.tools ?? []).map((tool) => toolOf(tool.function)),
    toolChoice: typeof choice === "string" ? choice : (choice?.function ?? ("auto" as const)),
    json: format?.type === "json_schema" ? format.json_schema : format?.type === "json_object" ? {} : undefined,
    maxTokens: body.max_completion_tokens ?? body.max_tokens ?? undefined,
    stop: [body.stop ?? []].flat(),
  };
  const head = { id: newId("chatcmpl-"), created: secondsNow(), model: body.model };
  const sendChunk = (rest: object) => send({ data: { ...head, object: "chat.completion.chunk", ...rest } });
  const begun = new Set<number>();
  function sendDelta(index: number, delta: object, finishReason: string | null = null): void {
    const role = !begun.has(index) && { role: "assistant" };
    begun.add(index);
    sendChunk({ choices: [{ index, delta: { ...role, ...delta }, logprobs: null, finish_reason: finishReason }] });
  }

  return {
    model: body.model,
    request: requestOf(body, own, body.reasoning_effort),
    choices: body.n ?? 1,
    streams: body.stream ?? false,
    add: (index, { kind, text }) => sendDelta(index, { [kind === "content" ? kind : "reasoning_content"]: text }),
    finish(answers) {
      const usage = usageOf(answers);
      for (const [index, { calls, finishReason }] of answers.entries()) {
        for (const [place, call] of calls.entries())
          sendDelta(index, { tool_calls: [{ index: place, ...callOf(call) }] });
        sendDelta(index, {}, finishReason);
      }
      if (body.stream_options?.include_usage) sendChunk({ choices: [], usage });
      send({ data: "[DONE]" });
      const choices = answers.map((answer, index) => ({
        index,
        message: { ...chatMessageOf(answer), refusal: null },
        logprobs: null,
        finish_reason: answer.finishReason,
      }));
      return { ...head, object: "chat.completion", choices, usage };
    },
    fail: (error) => send({ data: { error } }),
  };
}
