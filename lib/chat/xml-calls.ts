// The calls of Qwen3.5 and Qwen3-Coder: <function=NAME>, then a <parameter=KEY>VALUE</parameter> for each argument.
// Nothing in a value is escaped, so a tag counts only beside the tag that should come before or after it.
import type { ToolSchema } from "../common/messages.js";
import { bareValueAsJson } from "./bare-values.js";

const FUNCTION = /\s*<function=([^<>\n]+)>/y;
const END_FUNCTION = "</function>";
const NEXT_PARAMETER = /(?:^|<\/parameter>\s*)<parameter=([^<>\n]+)>/;
const END_PARAMETER = "</parameter>";
/** A call without its </function> is malformed, but must not swallow the next call. */
const LAST_TAG = /<\/(?:function|parameter)>\s*(?=<\/tool_call>)/g;
/** In a value, this means that the value's closing tag is missing. */
const STRAY_PARAMETER = "\n<parameter=";

export const XML_SHAPE =
  "a tool call is <function=NAME>, then <parameter=KEY>VALUE</parameter> for each argument, then </function>";

function matchAt(pattern: RegExp, text: string, start: number): RegExpExecArray | null {
  pattern.lastIndex = start;
  return pattern.exec(text);
}

/** Where the call that begins at `start` ends, or undefined if it is not in this format. */
export function endOfXmlCall(text: string, start: number): number | undefined {
  if (!matchAt(FUNCTION, text, start)) return undefined;
  const last = matchAt(LAST_TAG, text, start);
  return last ? last.index + last[0].length : text.length;
}

const without = (ending: string, text: string) => (text.endsWith(ending) ? text.slice(0, -ending.length) : undefined);

/** The call as JSON text, which keeps the spelling of its numbers. Undefined if it is malformed. */
export function xmlCallAsJson(call: string, tools: readonly ToolSchema[]): string | undefined {
  const [head, name] = matchAt(FUNCTION, call, 0) ?? [];
  const body = head && without(END_FUNCTION, call.slice(head.length).trimEnd())?.trim();
  if (body === undefined) return undefined;
  const [before, ...pairs] = body === "" ? [""] : (without(END_PARAMETER, body)?.split(NEXT_PARAMETER) ?? []);
  if (before !== "" || (body !== "" && pairs.length === 0)) return undefined;

  const parameters = tools.find((tool) => tool.function.name === name)?.function.parameters;
  const members: string[] = [];
  for (let index = 0; index < pairs.length; index += 2) {
    const [key = "", written = ""] = pairs.slice(index, index + 2);
    if (written.includes(STRAY_PARAMETER)) return undefined;
    // One line end on each side belongs to the tags. Other white space, such as indentation, is the value's.
    const value = written.replace(/^\n|\n$/g, "");
    members.push(`${JSON.stringify(key)}:${bareValueAsJson(value, key, parameters)}`);
  }
  return `{"name":${JSON.stringify(name)},"arguments":{${members.join(",")}}}`;
}

/** Whether an argument holds tags that would be read as the call's own. */
export function breaksXmlCall(value: unknown): boolean {
  const written = `\n${typeof value === "string" ? value : JSON.stringify(value)}`;
  return written.includes(STRAY_PARAMETER) || NEXT_PARAMETER.test(written) || matchAt(LAST_TAG, written, 0) !== null;
}
