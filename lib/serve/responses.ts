// POST /v1/responses.
import { z } from "zod";
import { at } from "../common/values.js";
import { readBody } from "./errors.js";
import {
  commonFields,
  effort,
  functionFields,
  newId,
  object,
  only,
  requestOf,
  secondsNow,
  tokenLimit,
  toolMode,
  toolOf,
} from "./fields.js";
import { type Item, type ItemStore, inputItem, messagesOf } from "./response-items.js";
import { ResponseOutput } from "./response-output.js";
import type { Answer, Exchange, StreamEvent } from "./types.js";

const functionType = z.literal("function", "only function tools are supported");

const schema = z.strictObject({
  ...commonFields,
  input: z.union([z.string(), z.array(inputItem).min(1)]),
  instructions: z.string().nullish(),
  previous_response_id: z.string().nullish(),
  tools: z.array(z.object({ type: functionType, ...functionFields })).nullish(),
  tool_choice: z.union([toolMode, z.object({ type: functionType, name: z.string() })]).nullish(),
  text: z
    .strictObject({
      format: z.object({ type: z.enum(["text", "json_object", "json_schema"]), schema: object.optional() }).nullish(),
      verbosity: only("medium"),
    })
    .nullish(),
  reasoning: z.object({ effort }).nullish(),
  max_output_tokens: tokenLimit,
  // Reasoning is always returned, in the clear.
  include: z.array(z.literal("reasoning.encrypted_content")).nullish(),
  truncation: only("disabled"),
  background: only(false),
});

function itemsOf({ input, previous_response_id: previous }: z.infer<typeof schema>, store: ItemStore): Item[] {
  const earlier = previous ? store.find(previous, "previous_response_id") : [];
  if (typeof input === "string") return [...earlier, { type: "message", role: "user", content: input }];
  return [
    ...earlier,
    ...input.flatMap((item) => (item.type === "item_reference" ? store.find(item.id, "input") : item)),
  ];
}

const usageOf = ({ tokens }: Answer) => ({
  input_tokens: tokens.prompt,
  input_tokens_details: { cached_tokens: 0 },
  output_tokens: tokens.completion,
  output_tokens_details: { reasoning_tokens: tokens.reasoning },
  total_tokens: tokens.prompt + tokens.completion,
});

export function response(given: unknown, send: (event: StreamEvent) => void, store: ItemStore): Exchange {
  const body = readBody(schema, given);
  const { model, instructions = null } = body;
  const input = itemsOf(body, store);
  const format = body.text?.format ?? { type: "text" };
  const own = {
    messages: [...(instructions ? [{ role: "system", content: instructions }] : []), ...messagesOf(input)],
    tools: (body.tools ?? []).map(toolOf),
    toolChoice: body.tool_choice ?? ("auto" as const),
    json: format.type === "text" ? undefined : { schema: format.schema },
    maxTokens: body.max_output_tokens ?? undefined,
    stop: [],
  };
  const request = requestOf(body, own, body.reasoning?.effort);
  const begun = {
    id: newId("resp_"),
    object: "response",
    created_at: secondsNow(),
    model,
    status: "in_progress",
    error: null,
    incomplete_details: null,
    instructions,
    previous_response_id: body.previous_response_id ?? null,
    tools: body.tools ?? [],
    tool_choice: own.toolChoice,
    parallel_tool_calls: request.parallelCalls,
    text: { format },
    metadata: body.metadata ?? {},
    output: [],
  };

  let sent = 0;
  const sendOne = (type: string, fields: object) =>
    send({ event: type, data: { type, sequence_number: sent++, ...fields } });
  // The stream opens with its first output, so that a request which is refused still gets its status.
  function sendEvent(type: string, fields: object): void {
    if (sent === 0) for (const first of ["created", "in_progress"]) sendOne(`response.${first}`, { response: begun });
    sendOne(type, fields);
  }
  const output = new ResponseOutput(sendEvent);

  return {
    model,
    request,
    choices: 1,
    streams: body.stream ?? false,
    add: (_, delta) => output.addText(delta),
    finish(answers) {
      const answer = at(answers, 0);
      const isCut = answer.finishReason === "length";
      const status = isCut ? "incomplete" : "completed";
      // An agent's loop takes a response without a message as one to continue.
      if (answer.content === "" && answer.calls.length === 0) output.addText({ kind: "content", text: "" });
      output.closeText(status);
      for (const call of answer.calls) output.addCall(call);
      if (body.store ?? true) {
        for (const item of output.items) store.keep(item.id, [item]);
        store.keep(begun.id, [...input, ...output.items]);
      }
      const details = isCut ? { reason: "max_output_tokens" } : null;
      const done = { ...begun, status, incomplete_details: details, output: output.items, usage: usageOf(answer) };
      sendEvent(`response.${status}`, { response: done });
      return done;
    },
    fail: (error) => sendEvent("error", { code: error.code, message: error.message, param: error.param, error }),
  };
}
