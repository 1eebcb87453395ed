// Finds a row's images and videos, and gives each its place in the prompt.
import { resolve } from "node:path";
import { badData } from "../data/errors.js";
import { cellOf, hasColumn } from "../data/prompts.js";
import type { ChatMessage } from "../shared/messages.js";
import type { PictureSource } from "../shared/picture-types.js";
import { counted } from "../shared/units.js";
import { isRecord, type Row } from "../shared/values.js";

type Kind = PictureSource["kind"];

const COLUMNS: Record<Kind, string[]> = { image: ["image", "images"], video: ["video", "videos"] };
const KINDS = ["image", "video"] as const;

export function pictureColumnOf(row: Row): string | undefined {
  return Object.values(COLUMNS)
    .flat()
    .find((column) => hasColumn(row, column));
}

function sourceOf(kind: Kind, value: unknown, folder: string, where: string): PictureSource {
  const { path, bytes, page } = isRecord(value) ? value : { path: value, bytes: value, page: undefined };
  if (bytes instanceof Uint8Array && kind === "image") return { kind, file: bytes };
  if (typeof path !== "string" || path.trim() === "") throw badData(where, `each ${kind} must be the path of a file`);
  if (/^(https?|data):/i.test(path)) throw badData(where, `the ${kind} is a URL; download it, and give its path`);
  const file = resolve(folder, path.trim());
  if (kind === "video" || ((page ?? null) === null && !/\.pdf$/i.test(file))) return { kind, file };
  const number = Number(page ?? 1);
  if (!Number.isInteger(number) || number < 1)
    throw badData(where, `the page of ${path} must be a whole number from 1`);
  return { kind, file, page: number };
}

/** A table's cell can hold a list only as text. */
function listed(cell: unknown, where: string): unknown[] {
  if (typeof cell !== "string" || !/^\s*(\[.*\]|\{.*\})\s*$/s.test(cell)) return Array.isArray(cell) ? cell : [cell];
  try {
    return [JSON.parse(cell)].flat();
  } catch {
    throw badData(where, "the pictures look like a list but are not JSON. In Python, write them with json.dumps");
  }
}

/** Images first. `folder` is what paths are relative to. */
export function sourcesInColumns(row: Row, folder: string, where: string): PictureSource[] {
  return KINDS.flatMap((kind) =>
    COLUMNS[kind]
      .filter((column) => hasColumn(row, column))
      .flatMap((column) => listed(cellOf(row, column, where), where))
      .map((value) => sourceOf(kind, value, folder, where)),
  );
}

const partsOf = ({ content }: ChatMessage): unknown[] =>
  Array.isArray(content) ? content : [{ type: "text", text: content ?? "" }];

const kindOf = (part: unknown) => (isRecord(part) ? KINDS.find((kind) => part.type === kind || part[kind]) : undefined);

/** The columns' pictures go where the messages have parts for them, or else before the user's first words. */
export function placePictures(
  given: readonly ChatMessage[],
  inColumns: readonly PictureSource[],
  folder: string,
  where: string,
): { messages: ChatMessage[]; sources: PictureSource[] } {
  const hasParts = given.some((message) => partsOf(message).some(kindOf));
  const first = hasParts || inColumns.length === 0 ? undefined : given.find(({ role }) => role === "user");
  const [left, sources] = [[...inColumns], [] as PictureSource[]];
  function placed(part: unknown): unknown {
    if (!isRecord(part)) throw badData(where, 'each part of a message must be an object such as {"type": "text"}');
    const kind = kindOf(part);
    if (!kind && typeof part.text !== "string")
      throw badData(where, `a part of a message has the type ${JSON.stringify(part.type)}; use text, image or video`);
    // Parquet gives every part the keys of all the others, and templates test for a key's presence.
    if (!kind) return { type: "text", text: part.text };
    const own = part[kind] ?? part.path ?? part.url ?? undefined;
    const next = own === undefined ? left.findIndex((source) => source.kind === kind) : -1;
    if (own === undefined && next < 0)
      throw badData(where, `the prompt has a place for more ${kind}s than the row has`);
    sources.push(...(next < 0 ? [sourceOf(kind, own, folder, where)] : left.splice(next, 1)));
    return { type: kind };
  }
  const messages = given.map((message) => {
    const added = message === first ? inColumns.map(({ kind }) => ({ type: kind })) : [];
    if (added.length === 0 && !Array.isArray(message.content)) return message;
    return { ...message, content: [...added, ...partsOf(message)].map(placed) };
  });
  if (left.length > 0)
    throw badData(where, `the prompt has no place for ${counted(left.length, "picture")} of the row`);
  return { messages, sources };
}
