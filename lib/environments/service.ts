// The module that environment workers run. It loads the user's file, and checks what that exports and returns.

import { pathToFileURL } from "node:url";
import { z } from "zod";
import { messageOf } from "../shared/errors.js";
import type { ToolCall, ToolSchema } from "../shared/messages.js";
import { rememberKeysIn } from "../shared/secrets.js";
import { isRecord, type Row } from "../shared/values.js";
import { describeError, presentable } from "../workers/describe-error.js";
import type { Outcome, Service } from "../workers/protocol.js";
import { importUserFile } from "../workers/user-file.js";
import type { EnvironmentContext, StepResult, Turn } from "./types.js";

export interface Settings {
  path: string;
  options: Record<string, unknown>;
}

export interface About {
  tools: ToolSchema[];
  has: Record<"start" | "step" | "recover", boolean>;
}

export type Request = { row: Row } & (
  | { kind: "start" }
  | { kind: "tool"; call: ToolCall }
  | { kind: "step"; turn: Turn }
  | { kind: "recover"; turn: Turn; error: string }
);

/** Calls that wait, as for a server, cost little, and one must not hold up another's row. */
const DEFAULT_CONCURRENCY = 1024;
const MAX_OBSERVATION = 2 ** 20;

const code = z.custom<(...args: unknown[]) => unknown>((value) => typeof value === "function", "expected a function");
/** A tool may also be spelled as OpenAI's API has it. */
const unwrapped = (tool: unknown) => (isRecord(tool) && isRecord(tool.function) ? { ...tool, ...tool.function } : tool);
const tool = z.preprocess(
  unwrapped,
  z.object({
    name: z.string().min(1),
    description: z.string().default(""),
    parameters: z.record(z.string(), z.json()).default({ type: "object", properties: {} }),
    run: code.optional(),
  }),
);
const exported = z.object({
  tools: z.array(tool).default([]),
  start: code.optional(),
  step: code.optional(),
  recover: code.optional(),
  concurrency: z.int().positive().default(DEFAULT_CONCURRENCY),
});

const text = z.string().max(MAX_OBSERVATION);
const observation = z.union(
  [text, z.array(z.looseObject({ role: z.string(), content: text.nullish() }))],
  `expected messages, or text of up to ${MAX_OBSERVATION} characters`,
);
const started = z.strictObject({
  observation: observation.nullish().transform((value) => value ?? undefined),
  state: z.unknown().optional(),
});
const stepped = started.extend({
  reward: z.number().optional(),
  metrics: z
    .record(z.string().max(100), z.number())
    .refine((all) => Object.keys(all).length <= 100, "there are over 100")
    .optional(),
  done: z.boolean().optional(),
  failed: z.boolean().optional(),
});

function firstIssue({ issues: [issue] }: z.ZodError): string {
  return [issue?.path.join("."), issue?.message].filter(Boolean).join(": ");
}

async function load(path: string) {
  const { default: main, ...named } = await importUserFile(path);
  const { data, error } = exported.safeParse({
    ...named,
    ...(Array.isArray(main) ? { tools: main } : isRecord(main) && main),
  });
  if (error) throw new Error(`exports something wrong at ${firstIssue(error)}`);
  const names = data.tools.map(({ name }) => name);
  const repeated = names.find((name, index) => names.indexOf(name) < index);
  if (repeated) throw new Error(`has two tools named ${repeated}`);
  if (data.step) return data;
  if (names.length === 0) throw new Error("exports neither tools nor a step function");
  const idle = data.tools.find(({ run }) => !run);
  if (idle) throw new Error(`has no step function, and no run function in the tool ${idle.name}`);
  return data;
}

/** A schema that uses more than zod knows is still shown to the model, and the tool checks for itself. */
function validatorOf(parameters: Record<string, unknown>): z.ZodType {
  try {
    return z.fromJSONSchema(parameters);
  } catch {
    return z.unknown();
  }
}

export async function start({ path, options }: Settings): Promise<Service<Request, Outcome<StepResult>, About>> {
  rememberKeysIn(options);
  const file = await load(path);
  const tools = new Map(file.tools.map((tool) => [tool.name, { ...tool, validator: validatorOf(tool.parameters) }]));

  async function runTool(
    { name, arguments: given }: ToolCall,
    context: EnvironmentContext,
  ): Promise<Outcome<StepResult>> {
    const tool = tools.get(name);
    if (!tool)
      return {
        ok: false,
        reason: `there is no tool ${JSON.stringify(name)}. The tools are ${[...tools.keys()].join(", ")}`,
      };
    const { error } = tool.validator.safeParse(given);
    if (error) return { ok: false, reason: `wrong arguments for ${name}: ${firstIssue(error)}` };
    try {
      const result = await tool.run?.(given, context);
      const shown = typeof result === "string" ? result : (JSON.stringify(result) ?? "");
      return shown.length > MAX_OBSERVATION
        ? { ok: false, reason: "the result is too long" }
        : { ok: true, value: { observation: shown } };
    } catch (thrown) {
      return { ok: false, reason: presentable(messageOf(thrown)) };
    }
  }

  async function handle(request: Request): Promise<Outcome<StepResult>> {
    const context = { row: request.row, options };
    if (request.kind === "tool") return runTool(request.call, context);
    const { kind, row: _, ...rest } = request;
    const turn = "turn" in rest ? rest.turn : undefined;
    try {
      const result = (await file[kind]?.({ ...rest, ...turn, ...context })) ?? {};
      const { data, error } = (kind === "start" ? started : stepped).safeParse(result);
      if (error) return { ok: false, reason: `returned something wrong (${presentable(firstIssue(error))})` };
      // A step may change its state in place. A copy fails here, with a reason, for what is not plain data.
      return {
        ok: true,
        value: structuredClone({ ...data, state: data.state === undefined ? turn?.state : data.state }),
      };
    } catch (thrown) {
      return { ok: false, reason: `threw ${describeError(thrown, pathToFileURL(path).href)}` };
    }
  }

  return {
    about: {
      tools: file.tools.map(({ name, description, parameters }) => ({
        type: "function",
        function: { name, description, parameters },
      })),
      has: { start: Boolean(file.start), step: Boolean(file.step), recover: Boolean(file.recover) },
    },
    concurrency: file.concurrency,
    handle,
  };
}
