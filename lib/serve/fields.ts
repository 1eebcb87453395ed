// The request fields that Chat Completions and Responses have in common.
import { randomUUID } from "node:crypto";
import { z } from "zod";
import type { ToolSchema } from "../common/messages.js";
import type { Row } from "../common/values.js";
import { asDivisor } from "../policy/arguments.js";
import { badRequest } from "./errors.js";
import type { ChatRequest } from "./types.js";

export const newId = (prefix: string) => prefix + randomUUID().replaceAll("-", "");
export const secondsNow = () => Math.floor(Date.now() / 1000);

/** For a parameter that is accepted only with a value that asks for nothing. */
export const only = (...values: (string | number | boolean)[]) =>
  z.literal(values, `only ${values.map((value) => JSON.stringify(value)).join(" or ")} is supported`).nullish();

export const object = z.record(z.string(), z.unknown());
export const tokenLimit = z.int().positive().nullish();
export const effort = z.enum(["none", "minimal", "low", "medium", "high", "xhigh"]).nullish();
export const toolMode = z.enum(["auto", "none", "required"]);
export const imageDetail = only("auto", "high");

/** A client must not be able to make the server read its files or its network. */
export const imageUrl = z
  .string()
  .regex(/^data:image\/[\w.+-]+;base64,/i, "an image must be a base64 data URL, since no address is fetched");

export const functionFields = {
  name: z.string().min(1),
  description: z.string().nullish(),
  parameters: object.nullish(),
};

export function toolOf({ name, description, parameters }: z.infer<z.ZodObject<typeof functionFields>>): ToolSchema {
  const schema = parameters ?? { type: "object", properties: {} };
  return { type: "function", function: { name, description: description ?? "", parameters: schema } };
}

/** These only label a request, or concern a provider's billing and storage. */
const labels = {
  user: z.unknown().optional(),
  metadata: z.unknown().optional(),
  safety_identifier: z.unknown().optional(),
  service_tier: z.unknown().optional(),
  prompt_cache_key: z.unknown().optional(),
  prompt_cache_retention: z.unknown().optional(),
};

export const commonFields = {
  ...labels,
  model: z.string(),
  store: z.boolean().nullish(),
  stream: z.boolean().nullish(),
  stream_options: z.object({ include_usage: z.boolean().nullish() }).nullish(),
  parallel_tool_calls: z.boolean().nullish(),
  temperature: z.number().min(0).max(2).nullish(),
  top_p: z.number().gt(0).max(1).nullish(),
  top_logprobs: only(0),
  seed: z.int().nullish(),
  // vLLM's additions.
  top_k: z.int32().min(-1).nullish(),
  min_p: z.number().min(0).max(1).nullish(),
  repetition_penalty: z.number().positive().nullish(),
  chat_template_kwargs: object.nullish(),
};

type Common = z.infer<z.ZodObject<typeof commonFields>>;
type Own = Omit<ChatRequest, "parallelCalls" | "variables" | "filters" | "seed">;

function thinkingVariables(asked: z.infer<typeof effort>): Row {
  if (!asked) return {};
  return asked === "none" || asked === "minimal"
    ? { enable_thinking: false }
    : { enable_thinking: true, reasoning_effort: asked };
}

export function requestOf(body: Common, own: Own, reasoningEffort: z.infer<typeof effort>): ChatRequest {
  const { tools, toolChoice } = own;
  if (toolChoice === "required" && tools.length === 0) throw badRequest("tool_choice", "tool_choice needs tools.");
  if (typeof toolChoice === "object" && !tools.some((tool) => tool.function.name === toolChoice.name))
    throw badRequest("tool_choice", `tool_choice names ${JSON.stringify(toolChoice.name)}, which is not in tools.`);
  const filters = {
    temperature: body.temperature && asDivisor(body.temperature),
    topP: body.top_p,
    topK: body.top_k && Math.max(0, body.top_k),
    minP: body.min_p,
    repetitionPenalty: body.repetition_penalty && asDivisor(body.repetition_penalty),
  };
  return {
    ...own,
    parallelCalls: body.parallel_tool_calls ?? true,
    variables: { ...thinkingVariables(reasoningEffort), ...body.chat_template_kwargs },
    filters: Object.fromEntries(Object.entries(filters).filter(([, value]) => typeof value === "number")),
    seed: body.seed ?? undefined,
  };
}
