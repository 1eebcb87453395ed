// JSON as data files hold it. Number literals that JavaScript would change, such as 1.0 and integers beyond 2^53, are kept.
import { randomUUID } from "node:crypto";
import { isRecord, type Row } from "./values.js";

const MARK = randomUUID();
const MAY_CHANGE_LITERAL = /[:,[]\s*-?(?:\d{16}|\d+\.(?:\d*0(?!\d)|0{6}|\d{15})|[\d.]+[eE])/;
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?/g;

const literals = new WeakMap<object, Map<string, string>>();

const isTooLong = (token: string) => /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token));

/** As `JSON.parse`, but an integer that a double would round becomes text with every digit. */
export function parseKeepingNumbers(text: string): unknown {
  if (!MAY_CHANGE_LITERAL.test(text)) return JSON.parse(text);
  // First, so that a syntax error refers to the original, and no unclosed string makes the search quadratic.
  JSON.parse(text);
  const marked = text.replace(STRING_OR_NUMBER, (token) =>
    token.startsWith('"') || (String(Number(token)) === token && !isTooLong(token)) ? token : `"${MARK}${token}"`,
  );
  const root: unknown[] = [JSON.parse(marked)];
  // A loop, since a reviver would overflow the stack on deep nesting.
  for (const holders: object[] = [root]; holders.length > 0; ) {
    const holder = holders.pop() ?? {};
    for (const [key, value] of Object.entries(holder)) {
      if (typeof value === "object" && value !== null) holders.push(value);
      if (typeof value !== "string" || !value.startsWith(MARK)) continue;
      const token = value.slice(MARK.length);
      literals.set(holder, (literals.get(holder) ?? new Map()).set(key, token));
      Reflect.set(holder, key, isTooLong(token) ? token : Number(token));
    }
  }
  return root[0];
}

/** The literal of the number at `holder[key]`, if JavaScript would print that number differently. */
export const spellingOf = (holder: object, key: string) => literals.get(holder)?.get(key);

/** A copy of parsed data, in which `change` has replaced each value that is no list or object. */
export function mapLeaves(value: unknown, change: (leaf: unknown, literal?: string) => unknown): unknown {
  const member = (holder: object, key: string, item: unknown) =>
    typeof item === "object" && item !== null ? mapLeaves(item, change) : change(item, spellingOf(holder, key));
  if (Array.isArray(value)) return value.map((item, index) => member(value, String(index), item));
  if (!isRecord(value)) return change(value);
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, member(value, key, item)]));
}

/** The members of `record` that `keeps` accepts, with their number literals. */
export function pickMembers(record: object, keeps: (key: string, value: unknown) => boolean): Record<string, unknown> {
  const picked = Object.fromEntries(Object.entries(record).filter(([key, value]) => keeps(key, value)));
  const known = literals.get(record);
  if (known) literals.set(picked, known);
  return picked;
}

const MAY_NEED_REWRITING = /[:,[]\s*-?(\d{16}|NaN|Infinity)/;
const STRING_OR_PYTHON_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*|NaN|Infinity/g;
/** Numbers under these keys end up in a prompt, so they keep their literals. */
const MAY_REACH_PROMPT = /"(arguments|parameters)"|"(content|value|completion)"\s*:\s*[^\s"]/;

const replaceNonFinite = (token: string) => (token === "NaN" ? "null" : token === "Infinity" ? "1e999" : token);
const rewrite = (token: string) => (isTooLong(token) ? `"${token}"` : replaceNonFinite(token));

/** Integers that a double would round become strings, and Python's NaN and Infinity are accepted. */
export function parseDataJson(text: string): unknown {
  const keepsLiterals = MAY_REACH_PROMPT.test(text);
  const json = MAY_NEED_REWRITING.test(text)
    ? text.replace(STRING_OR_PYTHON_NUMBER, keepsLiterals ? replaceNonFinite : rewrite)
    : text;
  return keepsLiterals ? parseKeepingNumbers(json) : JSON.parse(json);
}

/** Undefined if `parse` throws. */
export function tryParse(text: string, parse: (text: string) => unknown = JSON.parse): unknown {
  try {
    return parse(text);
  } catch {
    return undefined;
  }
}

/** Undefined unless `text` is a JSON object. */
export function parseObject(text: string): Row | undefined {
  const value = tryParse(text);
  return isRecord(value) ? value : undefined;
}

const MAX_CONTAINERS = 4_000_000;

/** For a file that is parsed whole. An empty list takes twenty times as much memory as it does text. */
export function checkJsonSize(text: string): void {
  const opening = /[[{]/g;
  for (let count = 0; opening.test(text); ) {
    if (++count > MAX_CONTAINERS) throw new Error(`it has more than ${MAX_CONTAINERS / 1e6} million lists and objects`);
  }
}
