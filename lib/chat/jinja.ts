// The Jinja interpreter, corrected where the package differs from Python's in ways that real chat templates meet.
import { Environment, Interpreter } from "@huggingface/jinja";

// The package's type declarations for these do not resolve under NodeNext.
export interface Value {
  type: string;
  value: unknown;
}
export interface Scope {
  set(name: string, value: unknown): Value;
}
export interface Node {
  type: string;
}
interface Filter extends Node {
  value?: string;
  callee?: { value: string };
  args?: Node[];
}
interface Operation extends Node {
  operator: { value: string };
  left: Node;
  right: Node;
}
declare class PackageInterpreter {
  constructor(scope: Scope);
  run(program: object): Value;
  evaluate(statement: Node | undefined, scope: Scope): Value;
  renderBlock(statements: readonly Node[], scope: Scope): string;
  applyFilter(operand: Value, filter: Filter, scope: Scope): Value;
  evaluateBinaryExpression(operation: Operation, scope: Scope): Value;
}

/** The package does not export the classes of its values. */
const classOf = <T>(sample: T) =>
  (new Environment() as Scope).set("sample", sample).constructor as new (
    value: T,
  ) => Value;
const StringValue = classOf<string>("");
const ArrayValue = classOf<Value[]>([]);

const IS_PRINTED = /^(Identifier|Ternary|(Array|Tuple|Object)Literal|\w+Expression)$/;
const IS_SPACE = /\p{White_Space}/u;
const ESCAPES: Record<string, string> = { "\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t" };

function quoted(text: string): string {
  const quote = text.includes("'") && !text.includes('"') ? '"' : "'";
  const inside = text.replace(/[\\'\p{C}]|(?! )\p{Z}/gu, (character) => {
    if (character === "'") return quote === "'" ? "\\'" : character;
    const code = character.codePointAt(0) ?? 0;
    const [letter, digits] = code < 0x100 ? ["x", 2] : code < 0x10000 ? ["u", 4] : ["U", 8];
    return ESCAPES[character] ?? `\\${letter}${code.toString(16).padStart(digits, "0")}`;
  });
  return quote + inside + quote;
}

/** Python's `repr`. */
function literalOf(item: Value): string {
  const { type, value } = item;
  if (typeof value === "string") return quoted(value);
  if (typeof value === "boolean") return value ? "True" : "False";
  if (type === "NullValue") return "None";
  if (Array.isArray(value)) {
    const items = value.map(literalOf).join(", ");
    return type === "TupleValue" ? `(${items}${value.length === 1 ? "," : ""})` : `[${items}]`;
  }
  if (!(value instanceof Map)) return String(item);
  return `{${[...value].map(([key, member]) => `${quoted(key)}: ${literalOf(member)}`).join(", ")}}`;
}

/** Python's `str`. The package would print `true`, and lists and objects as JSON. */
const textOf = (item: Value) =>
  typeof item.value === "string" ? item.value : item.type === "UndefinedValue" ? "" : literalOf(item);

/** Unlike JavaScript, Python counts the separators U+001C to U+001F and U+0085 as white space, and not the BOM. */
function stripped(text: string): string {
  const isSpace = (character = "") => IS_SPACE.test(character) || (character >= "\x1c" && character <= "\x1f");
  let [start, end] = [0, text.length];
  while (start < end && isSpace(text[start])) start++;
  while (end > start && isSpace(text[end - 1])) end--;
  return text.slice(start, end);
}

export class PythonInterpreter extends (Interpreter as unknown as typeof PackageInterpreter) {
  override renderBlock(statements: readonly Node[], scope: Scope): string {
    let text = "";
    for (const node of statements)
      text += IS_PRINTED.test(node.type) ? textOf(this.evaluate(node, scope)) : super.renderBlock([node], scope);
    return text;
  }

  override evaluateBinaryExpression(operation: Operation, scope: Scope): Value {
    const { operator, left, right } = operation;
    if (operator.value !== "~") return super.evaluateBinaryExpression(operation, scope);
    return new StringValue(textOf(this.evaluate(left, scope)) + textOf(this.evaluate(right, scope)));
  }

  override applyFilter(operand: Value, filter: Filter, scope: Scope): Value {
    if (filter.value === "string") return new StringValue(textOf(operand));
    if (filter.value === "trim") return new StringValue(stripped(textOf(operand)));
    if (filter.value === "items" && operand.type === "UndefinedValue") return new ArrayValue([]);
    if (filter.callee?.value === "reject" && Array.isArray(operand.value)) {
      const [test, list] = (filter.args ?? []).map((node) => this.evaluate(node, scope).value);
      if (test === "in" && Array.isArray(list)) {
        const rejected = new Set(list.map(({ value }: Value) => value));
        return new ArrayValue(operand.value.filter(({ value }: Value) => !rejected.has(value)));
      }
    }
    return super.applyFilter(operand, filter, scope);
  }
}
