// Reads groups from a log of completions for the page: all of a small log, and an even sample of a large one.

import { stat } from "node:fs/promises";
import { basename } from "node:path";
import { CohortError, messageOf } from "../../common/errors.js";
import { counted, formatBytes } from "../../common/format.js";
import { type LogLine, logLines } from "../../common/json-lines.js";
import { isRecord, type Row, sum } from "../../common/values.js";
import type { ShownCompletion, ShownGroup, Turn } from "./types.js";

const MAX_CHARACTERS = 8000;
const MAX_TURNS = 60;
const MAX_LINE_BYTES = 1 << 25;

export const numberOrNull = (value: unknown) => (typeof value === "number" && Number.isFinite(value) ? value : null);

/** Reads a log that may be growing. A last line that does not parse is still being written, and is left out. */
export async function* readLog(path: string, from = 0): AsyncGenerator<LogLine> {
  try {
    for await (const line of logLines(path, from, MAX_LINE_BYTES)) if (line.isComplete || line.record) yield line;
  } catch (cause) {
    throw new CohortError("BAD_DATA", `Cannot read ${path}: ${messageOf(cause)}`, { cause });
  }
}

/** Cuts out the middle, since the answer is at the end. */
function clipped(text: string): string {
  if (text.length <= MAX_CHARACTERS) return text;
  const half = MAX_CHARACTERS / 2;
  const gap = (text.length - MAX_CHARACTERS).toLocaleString("en");
  return `${text.slice(0, half)}\n[… ${gap} characters left out …]\n${text.slice(-half)}`;
}

const asText = (value: unknown) => (typeof value === "string" ? value : JSON.stringify(value ?? null));

/** A picture is only named: it may be megabytes of data. */
function partText(part: unknown): string {
  if (!isRecord(part) || typeof part.type !== "string") return asText(part);
  return typeof part.text === "string" ? part.text : `[${part.type}]`;
}

function callText(call: unknown): string {
  const called = isRecord(call) && isRecord(call.function) ? call.function : call;
  return isRecord(called) ? `→ ${asText(called.name)}(${asText(called.arguments ?? {})})` : asText(call);
}

function turnOf(message: unknown): Turn {
  if (!isRecord(message)) return { role: "", text: clipped(asText(message)) };
  const pieces = [
    ...[message.reasoning_content ?? [], message.content ?? []].flat().map(partText),
    ...[message.tool_calls ?? []].flat().map(callText),
  ];
  return { role: clipped(asText(message.role ?? "")), text: clipped(pieces.filter(Boolean).join("\n")) };
}

export function turnsOf(textOrMessages: unknown): Turn[] {
  const messages = [textOrMessages ?? ""].flat();
  if (messages.length <= MAX_TURNS) return messages.map(turnOf);
  const gap = `[… ${messages.length - MAX_TURNS} turns left out …]`;
  return [...messages.slice(0, MAX_TURNS / 2), gap, ...messages.slice(-MAX_TURNS / 2)].map(turnOf);
}

function shownCompletion(line: Row): ShownCompletion {
  const { loss_mask: mask, completion_ids: ids } = line;
  const parts = [line.rewards, line.metrics].filter(isRecord).flatMap((values) => Object.entries(values));
  return {
    turns: turnsOf(line.messages ?? line.completion),
    reward: numberOrNull(line.reward),
    advantage: numberOrNull(line.advantage),
    parts: parts.map(([name, value]) => [name, numberOrNull(value)]),
    tokens: Array.isArray(mask) ? sum(mask.map(Number)) : Array.isArray(ids) ? ids.length : null,
    isCutOff: line.finish_reason === "length",
    isDropped: line.dropped === true,
  };
}

const MIN_BLOCK_BYTES = 1 << 15;
/** Most of a line is token ids and log-probs, so this many bytes may be read for a character of the page. */
const BYTES_PER_CHARACTER = 64;
const MAX_GROUP_CHARACTERS = 400_000;

interface Block {
  groups: ShownGroup[];
  characters: number;
  bytesRead: number;
  badLines: number;
}

/**
 * Reads the groups whose preceding line starts in [from, to); for the log's first group that is -1. So each group
 * belongs to exactly one block, and is always read from its first line.
 */
async function readBlock(path: string, from: number, to: number): Promise<Block> {
  const block: Block = { groups: [], characters: 0, bytesRead: 0, badLines: 0 };
  let before = from < 0 ? { start: -1, key: "" } : undefined;
  let open: { group: ShownGroup; characters: number } | undefined;
  for await (const { record, start, end, isBlank } of readLog(path, Math.max(0, from))) {
    block.bytesRead = end - from;
    if (!record) {
      block.badLines += Number(!isBlank && start < to);
      if (!open && (before?.start ?? start) >= to) break;
      continue;
    }
    const key = `${record.step} ${numberOrNull(record.group)}`;
    if (before && key !== before.key) {
      if (before.start >= to) break;
      const place = { step: record.step, group: numberOrNull(record.group) ?? 0, row: numberOrNull(record.row) };
      open = { group: { ...place, prompt: turnsOf(record.prompt), completions: [], more: 0 }, characters: 0 };
      block.groups.push(open.group);
      block.characters += JSON.stringify(open.group).length;
    }
    before = { start, key };
    if (!open) {
      if (start >= to) break;
    } else if (open.characters >= MAX_GROUP_CHARACTERS) {
      open.group.more++;
    } else {
      const completion = shownCompletion(record);
      const { length } = JSON.stringify(completion);
      open.group.completions.push(completion);
      open.characters += length;
      block.characters += length;
    }
  }
  return block;
}

/** 0 to count - 1 in bisection order, starting with both ends, so that any prefix is evenly spread. */
function* spreadOrder(count: number): Generator<number> {
  yield* new Set([count - 1, 0]);
  const gaps: [number, number][] = [[0, count - 1]];
  for (const [low, high] of gaps) {
    if (high - low < 2) continue;
    const middle = Math.floor((low + high) / 2);
    yield middle;
    gaps.push([low, middle], [middle, high]);
  }
}

/** Divides the log into blocks, and reads as many as fit in `room` characters, exceeding that by one block at most. */
export async function readGroups(path: string, room: number): Promise<{ groups: ShownGroup[]; notes: string[] }> {
  const { size } = await stat(path);
  const firstGroup = await readBlock(path, -1, 0);
  const count = Math.max(1, Math.floor(size / Math.max(MIN_BLOCK_BYTES, 2 * firstGroup.bytesRead)));
  const edge = (index: number) => (index === 0 ? -1 : Math.ceil((index * size) / count));
  const read: [index: number, groups: ShownGroup[]][] = [];
  const total = { characters: 0, bytesRead: 0, badLines: 0 };
  for (const index of spreadOrder(count)) {
    const isFull = total.characters >= room || total.bytesRead >= BYTES_PER_CHARACTER * room;
    if (isFull && read.length >= 2) break;
    const block = await readBlock(path, edge(index), edge(index + 1));
    read.push([index, block.groups]);
    for (const name of ["characters", "bytesRead", "badLines"] as const) total[name] += block[name];
  }

  const groups = read.sort(([a], [b]) => a - b).flatMap(([, some]) => some);
  const notes: string[] = [];
  if (read.length < count) {
    const share = Number(((100 * read.length) / count).toPrecision(2));
    notes.push(
      `The page holds ${counted(groups.length, "group")}, about ${share}% of ${basename(path)} (${formatBytes(size)}), ` +
        "taken evenly from its start to its end. The rest is left out.",
    );
  }
  if (total.badLines > 0) notes.push(`Left out ${counted(total.badLines, "unreadable line")} of ${basename(path)}.`);
  return { groups, notes };
}
