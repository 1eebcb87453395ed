// Reads an argument that is written without quotes, so that only the tool's schema tells 3 from "3".
import { tryParse } from "../common/json.js";
import { isRecord, type Row } from "../common/values.js";

/** The closing quotes are optional, so that an unclosed string is scanned only once. */
const PYTHON_TOKEN = /'([^'\\]*(?:\\.[^'\\]*)*)('?)|"([^"\\]*(?:\\.[^"\\]*)*)("?)|True|False|None/gs;
const PYTHON_WORDS: Record<string, string> = { True: "true", False: "false", None: "null" };

const jsonEscapes = (text: string) =>
  text.replace(/\\x[\da-f]{2}|\\U00(?:0[\da-f]|10)[\da-f]{4}|\\.|"/g, (written) => {
    if (written.length <= 2) return written === '"' ? '\\"' : written === "\\'" ? "'" : written;
    return JSON.stringify(String.fromCodePoint(Number.parseInt(written.slice(2), 16))).slice(1, -1);
  });

/** Qwen3.5 writes `True` and `None`, and the first template of Qwen3-Coder writes lists and objects as Python does too. */
const fromPython = (text: string) =>
  text.replace(
    PYTHON_TOKEN,
    (token, single?: string, singleEnd?: string, double?: string, doubleEnd?: string) =>
      PYTHON_WORDS[token] ?? `"${jsonEscapes(single ?? double ?? "")}${singleEnd || doubleEnd ? '"' : ""}`,
  );

function typeOf(value: unknown): string {
  if (value === null) return "null";
  return Array.isArray(value) ? "array" : Number.isInteger(value) ? "integer" : typeof value;
}

const memberOf = (holder: unknown, key: string) =>
  isRecord(holder) && Object.hasOwn(holder, key) ? holder[key] : undefined;

/** `schema`, and every schema that it combines or refers to within `root`. */
function partsOf(schema: unknown, root: unknown): Row[] {
  const parts = new Set([schema].filter(isRecord));
  // A set's iterator reaches what is added meanwhile, and a cycle adds nothing.
  for (const { anyOf, oneOf, allOf, $ref: reference } of parts) {
    const [base, ...path] = typeof reference === "string" ? reference.split("/") : [];
    const target = base === "#" ? path.reduce(memberOf, root) : undefined;
    for (const part of [anyOf, oneOf, allOf, target].flat().filter(isRecord)) parts.add(part);
  }
  return [...parts];
}

/**
 * The JSON for `text`, as the argument `name` of a tool with these `parameters`. Text that is no literal stays a string
 * whatever the schema wants, so that the tool's check of its arguments reports it.
 */
export function bareValueAsJson(text: string, name: string, parameters: unknown): string {
  const parts = partsOf(parameters, parameters).flatMap(({ properties }) =>
    partsOf(memberOf(properties, name), parameters),
  );
  const choices = parts.flatMap((part) => (Array.isArray(part.enum) ? part.enum : "const" in part ? [part.const] : []));
  const types = new Set([...parts.flatMap(({ type }) => type ?? []), ...choices.map(typeOf)]);
  if (types.has("number")) types.add("integer");
  if (parts.some(({ nullable }) => nullable === true)) types.add("null");
  const asString = JSON.stringify(text);
  if (choices.includes(text) || (types.size === 1 && types.has("string"))) return asString;

  const json = tryParse(text) === undefined ? fromPython(text) : text;
  const value = tryParse(json);
  // A string is never quoted, so quotes are part of its text.
  if (value === undefined || typeof value === "string") return asString;
  return types.has("string") && !types.has(typeOf(value)) ? asString : json;
}
