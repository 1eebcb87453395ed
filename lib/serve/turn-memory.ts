// Recognises the turns that a client sends back, so that a prompt can hold the very ids that were sampled.
// Encoding a turn's text again can give other ids, which the model never drew.
import { createHash } from "node:crypto";
import { callsOf, isPicture, textOf, thinkingFieldOf } from "../chat/messages.js";
import type { ChatMessage } from "../common/messages.js";

const hashOf = (value: unknown) => createHash("sha256").update(JSON.stringify(value)).digest("base64");

/** Leaves out what SDKs change in passing: call ids, the spacing of arguments, and how text is split into parts. */
function essenceOf(message: ChatMessage, withThinking: boolean): unknown {
  const { role, content, name } = message;
  if (Array.isArray(content) && content.some(isPicture)) return [role, name, content];
  if (role !== "assistant") return [role, name, textOf(message)];
  const calls = callsOf(message).map((call) => [call.name, call.arguments]);
  return [role, textOf(message).trim(), calls, withThinking ? (thinkingFieldOf(message)?.trim() ?? "") : ""];
}

/** For each message, a key of the chat up to and including it. `start` stands for all that comes before the first. */
export function chatKeys(start: unknown, messages: readonly ChatMessage[], withThinking = true): string[] {
  const keys: string[] = [];
  for (const message of messages) keys.push(hashOf([keys.at(-1) ?? start, essenceOf(message, withThinking)]));
  return keys;
}

export class TurnMemory {
  /** By a chat's key, its ids, in which each picture is still one placeholder. */
  private readonly known = new Map<string, Int32Array>();

  /** `before` is the key of the chat that `message` answers. */
  remember(before: string, message: ChatMessage, ids: Int32Array): void {
    for (const key of chatKeys(before, [message])) this.known.set(key, ids);
  }

  /** The longest known start of a chat that has more messages after it. */
  recall(keys: readonly string[]): { messages: number; ids: Int32Array } | undefined {
    const last = keys.slice(0, -1).findLastIndex((key) => this.known.has(key));
    const ids = this.known.get(keys[last] ?? "");
    return ids && { messages: last + 1, ids };
  }
}
