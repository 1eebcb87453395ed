import type { ChatMessage, Prompt } from "../shared/messages.js";
import { isRecord, type Row } from "../shared/values.js";
import { badData } from "./errors.js";

interface PromptOptions {
  column: string;
  /** Wraps a string as a user's message. */
  chat: boolean;
  /** Implies `chat`. A row's own system turn wins. */
  systemPrompt: string | undefined;
}

const messageExample = '{"role": "user", "content": "..."}';
const listedColumns = 30;

function quoted(columns: string[]): string {
  const names = columns.slice(0, listedColumns).map((name) => JSON.stringify(name.slice(0, 60)));
  return names.join(", ") + (columns.length > listedColumns ? " and more" : "");
}

function columnsLike(row: Row, wanted: string): string[] {
  if (Object.hasOwn(row, wanted)) return [wanted];
  const fold = (name: string) => name.trim().normalize().toLowerCase();
  return Object.keys(row).filter((name) => fold(name) === fold(wanted));
}

export function listColumns(row: Row): string {
  const columns = Object.keys(row);
  return columns.length > 0 ? `The columns are ${quoted(columns)}` : "The row is empty";
}

/** A table gives every row every column, so one that is empty does not count. */
export function hasColumn(row: Row, wanted: string): boolean {
  return columnsLike(row, wanted).some((name) => !isBlank(row[name]));
}

export const cellOf = (row: Row, column: string, where: string) => row[findColumn(row, column, where)];

/** The messages in a column, if it holds a chat. */
export function chatIn(row: Row, column: string, where: string): ChatMessage[] | undefined {
  const cell = cellOf(row, column, where);
  const value = typeof cell === "string" ? unwrapChat(cell, where) : cell;
  return Array.isArray(value)
    ? value.map((message, index) => toMessage(message, index + 1, where, `column "${column}"`))
    : undefined;
}

function findColumn(row: Row, wanted: string, where: string): string {
  const matches = columnsLike(row, wanted);
  const [match] = matches;
  if (match !== undefined && matches.length === 1) return match;
  if (match !== undefined) throw badData(where, `"${wanted}" could be ${quoted(matches)}. Choose with --prompt-column`);
  throw badData(
    where,
    `there is no column "${wanted}". ${listColumns(row)}. Name the prompt's column with --prompt-column`,
  );
}

/** A table's cell can hold a chat only as text. Any other text is left as it is, even if it is JSON. */
function unwrapChat(text: string, where: string): unknown {
  if (!/^\s*\[\s*\{/.test(text) || !/["']role["']\s*:/.test(text) || !/\}\s*\]\s*$/.test(text)) return text;
  if (!/["']content["']\s*:/.test(text)) return text;
  try {
    return JSON.parse(text);
  } catch {
    throw badData(
      where,
      "the prompt looks like a list of messages but is not JSON. In Python, write it with json.dumps",
    );
  }
}

function toMessage(value: unknown, number: number, where: string, of = "the prompt"): ChatMessage {
  if (!isRecord(value) || typeof value.role !== "string" || value.role === "") {
    throw badData(where, `message ${number} of ${of} has no role. A message looks like ${messageExample}`);
  }
  const { role, content } = value;
  const callsTools = (content ?? null) === null && Boolean(value.tool_calls);
  if (typeof content !== "string" && !Array.isArray(content) && !callsTools) {
    throw badData(where, `message ${number} of ${of} has no text as content. A message looks like ${messageExample}`);
  }
  // Parquet gives every message the keys of all the others, as nulls, and templates test for a key's presence.
  return {
    ...Object.fromEntries(Object.entries(value).filter(([key, item]) => item !== null || key === "content")),
    role,
  };
}

function isBlank(value: unknown): boolean {
  if (Array.isArray(value)) return value.length === 0;
  return typeof value === "string" ? value.trim() === "" : value === null || value === undefined;
}

/** The prompt of a row. `where` names the row in messages. */
export function promptOf(row: Row, { column, chat, systemPrompt }: PromptOptions, where: string): Prompt {
  const name = findColumn(row, column, where);
  const cell = row[name];
  const value = typeof cell === "string" ? unwrapChat(cell, where) : cell;
  const empty = () => badData(where, `the prompt in column "${name}" is empty. Fill it in or remove the row`);
  if (isBlank(value)) throw empty();
  if (typeof value === "string" && !chat && systemPrompt === undefined) return value;
  if (typeof value !== "string" && !Array.isArray(value)) {
    const kind = isRecord(value) ? "an object" : `a ${typeof value}`;
    throw badData(
      where,
      `column "${name}" holds ${kind}, but a prompt is a string or a list such as [${messageExample}]`,
    );
  }

  const messages: ChatMessage[] =
    typeof value === "string"
      ? [{ role: "user", content: value }]
      : value.map((message, index) => toMessage(message, index + 1, where));
  if (messages.every((message) => isBlank(message.content))) throw empty();
  if (systemPrompt === undefined || messages.some((message) => message.role === "system")) return messages;
  return [{ role: "system", content: systemPrompt }, ...messages];
}
