// Reads tools as other libraries write them: OpenAI's wrapper, the AI SDK's `tool()`, and zod schemas.
import { randomUUID } from "node:crypto";
import { z } from "zod";
import { messageOf } from "../../common/errors.js";
import { isRecord, type Row } from "../../common/values.js";

export type Checked = { value: unknown; problem?: undefined } | { problem: string };

interface StandardSchema {
  "~standard": {
    validate(value: unknown): Promise<StandardResult> | StandardResult;
    jsonSchema?: { input(options: { target: string }): Row };
  };
}
interface StandardResult {
  value?: unknown;
  issues?: readonly { message: string; path?: readonly unknown[] }[];
}

/** What the AI SDK's `jsonSchema()` and `zodSchema()` return. */
interface SdkSchema {
  jsonSchema: Row;
  validate?(value: unknown): Promise<SdkResult> | SdkResult;
}
type SdkResult = { success: true; value: unknown } | { success: false; error: unknown };

const isStandard = (value: unknown): value is StandardSchema =>
  (typeof value === "function" || isRecord(value)) && "~standard" in value;
const isSdkSchema = (value: unknown): value is SdkSchema => isRecord(value) && Symbol.for("vercel.ai.schema") in value;

export function firstIssue({ issues: [issue] }: Required<Pick<StandardResult, "issues">>): string {
  const path = issue?.path?.map((step) => String(isRecord(step) ? step.key : step));
  return [path?.join("."), issue?.message].filter(Boolean).join(": ");
}

function fromStandard(schema: StandardSchema) {
  const standard = schema["~standard"];
  const json =
    standard.jsonSchema?.input({ target: "draft-07" }) ??
    ("_zod" in schema ? z.toJSONSchema(schema as unknown as z.ZodType, { io: "input" }) : undefined);
  if (!json) throw new Error("it gives no JSON schema. Use zod 4, or wrap it in zodSchema() from the AI SDK");
  async function check(given: unknown): Promise<Checked> {
    const { value, issues } = await standard.validate(given);
    return issues ? { problem: firstIssue({ issues }) } : { value };
  }
  return { json, check };
}

function fromSdk({ jsonSchema: json, validate }: SdkSchema) {
  if ("then" in json) throw new Error("its JSON schema is a promise. Await it first");
  async function check(given: unknown): Promise<Checked> {
    const result = await validate?.(given);
    if (result?.success) return { value: result.value };
    const error = result?.error;
    return {
      problem: isRecord(error) && Array.isArray(error.issues) ? firstIssue({ issues: error.issues }) : messageOf(error),
    };
  }
  return { json, check: validate && check };
}

/** A schema object checks the arguments itself, and may fill in defaults or transform them. */
function readSchema(given: unknown) {
  // The AI SDK's lazySchema() is a function.
  const schema: unknown = typeof given === "function" && !isStandard(given) ? given() : given;
  const read = isStandard(schema) ? fromStandard(schema) : isSdkSchema(schema) ? fromSdk(schema) : undefined;
  if (!read) return { parameters: schema, check: undefined };
  const { $schema: _, ...parameters } = read.json;
  // The round trip drops members that are undefined.
  return { parameters: JSON.parse(JSON.stringify(parameters)) as unknown, check: read.check };
}

/** An AI SDK tool may yield its progress, and the last value is its result. */
async function lastOf(result: unknown): Promise<unknown> {
  if (!isRecord(result) || !(Symbol.asyncIterator in result)) return result;
  let last: unknown;
  for await (last of result as AsyncIterable<unknown>);
  return last;
}

/** These would change what an AI SDK tool does, and need that SDK's own loop. */
const NEEDS_SDK_LOOP = ["needsApproval", "toModelOutput"];

function readTool(given: unknown): unknown {
  if (!isRecord(given)) return given;
  const tool = isRecord(given.function) ? { ...given, ...given.function } : given;
  const { name, execute } = tool;
  const unsupported = "inputSchema" in tool && NEEDS_SDK_LOOP.find((key) => tool[key]);
  if (unsupported) throw new Error(`has ${unsupported} in the tool ${name}, which only --agent can honour`);
  const run =
    typeof execute === "function"
      ? (input: unknown, context: unknown) =>
          lastOf(execute.call(given, input, { toolCallId: randomUUID(), messages: [], experimental_context: context }))
      : undefined;
  try {
    return { ...tool, run: tool.run ?? run, ...readSchema(tool.inputSchema ?? tool.parameters) };
  } catch (error) {
    throw new Error(`has a schema in the tool ${name} that cannot be used: ${messageOf(error)}`);
  }
}

/** The AI SDK keeps its tools in an object, by name. */
export function isToolSet(value: unknown): value is Record<string, Row> {
  const members = isRecord(value) ? Object.values(value) : [];
  return members.length > 0 && members.every((tool) => isRecord(tool) && ("inputSchema" in tool || "run" in tool));
}

export function readTools(given: unknown): unknown {
  const listed = isToolSet(given) ? Object.entries(given).map(([name, tool]) => ({ ...tool, name })) : given;
  return Array.isArray(listed) ? listed.map(readTool) : listed;
}
