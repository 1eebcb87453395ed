// The items of the Responses API: reading them as messages, and keeping them for requests that refer to them by id.
import { LRUCache } from "lru-cache";
import { z } from "zod";
import type { ChatMessage } from "../common/messages.js";
import { isRecord } from "../common/values.js";
import { ApiError } from "./errors.js";
import { imageDetail, imageUrl } from "./fields.js";

const STORE_BYTES = 32 * 2 ** 20;
const ENTRY_BYTES = 256;

const content = z.union([
  z.string(),
  z.array(
    z.discriminatedUnion("type", [
      z.object({ type: z.enum(["input_text", "output_text"]), text: z.string() }),
      z.object({ type: z.literal("input_image"), image_url: imageUrl, detail: imageDetail }),
    ]),
  ),
]);
const texts = z.array(z.object({ text: z.string() })).nullish();

const whole = z.discriminatedUnion("type", [
  z.object({ type: z.literal("message"), role: z.enum(["system", "developer", "user", "assistant"]), content }),
  z.object({ type: z.literal("reasoning"), summary: texts, content: texts }),
  z.object({ type: z.literal("function_call"), call_id: z.string(), name: z.string(), arguments: z.string() }),
  z.object({ type: z.literal("function_call_output"), call_id: z.string(), output: content }),
]);

/** A message and a reference may leave their type out. */
const typed = (given: unknown) =>
  isRecord(given) ? { ...given, type: given.type ?? ("role" in given ? "message" : "item_reference") } : given;

export const inputItem = z.preprocess(
  typed,
  z.discriminatedUnion("type", [...whole.options, z.object({ type: z.literal("item_reference"), id: z.string() })]),
);

export type Item = z.infer<typeof whole>;

/** The least recently used are dropped, so its memory is bounded. */
export class ItemStore {
  private readonly texts = new LRUCache<string, string>({
    maxSize: STORE_BYTES,
    sizeCalculation: (text) => ENTRY_BYTES + 2 * text.length,
  });

  keep(id: string, items: readonly Item[]): void {
    this.texts.set(id, JSON.stringify(items));
  }

  /** `param` is where the request has the id. */
  find(id: string, param: string): Item[] {
    const text = this.texts.get(id);
    if (text !== undefined) return JSON.parse(text);
    const advice = "Only recent ones are kept; send the whole input with store: false";
    throw new ApiError(404, `Nothing is stored under the id ${JSON.stringify(id)}. ${advice}.`, "not_found", param);
  }
}

function partsOf(given: z.infer<typeof content>): unknown {
  if (typeof given === "string") return given;
  return given.map((part) =>
    part.type === "input_image" ? { type: "image", image: part.image_url } : { type: "text", text: part.text },
  );
}

/** One turn of the assistant is several items: its reasoning, its message and each of its calls. */
export function messagesOf(items: readonly Item[]): ChatMessage[] {
  const messages: (ChatMessage & { tool_calls?: object[] })[] = [];
  function turn(isNew: (last: (typeof messages)[number]) => boolean) {
    const last = messages.at(-1);
    if (last?.role === "assistant" && !isNew(last)) return last;
    const next: (typeof messages)[number] = { role: "assistant", content: "" };
    messages.push(next);
    return next;
  }
  for (const item of items) {
    if (item.type === "function_call_output") {
      messages.push({ role: "tool", tool_call_id: item.call_id, content: partsOf(item.output) });
    } else if (item.type === "function_call") {
      const own = turn(() => false);
      own.tool_calls ??= [];
      own.tool_calls.push({ id: item.call_id, function: { name: item.name, arguments: item.arguments } });
    } else if (item.type === "reasoning") {
      const parts = (item.content?.length ? item.content : item.summary) ?? [];
      turn(() => true).reasoning_content = parts.map(({ text }) => text).join("\n");
    } else if (item.role === "assistant") turn((last) => last.content !== "").content = partsOf(item.content);
    else messages.push({ role: item.role, content: partsOf(item.content) });
  }
  return messages;
}
