// The module that environment workers run. It loads the user's file, and checks what that exports and returns.

import { pathToFileURL } from "node:url";
import { z } from "zod";
import { messageOf } from "../../common/errors.js";
import { validatorOf } from "../../common/json-schema.js";
import type { ToolCall, ToolSchema } from "../../common/messages.js";
import { credentialHider, describeError, hideInStrings, presentable, rememberKeysIn } from "../../common/secrets.js";
import { isRecord, type Row } from "../../common/values.js";
import type { Outcome, Service } from "../../common/workers/protocol.js";
import { importUserFile } from "../../common/workers/user-file.js";
import { type Checked, firstIssue, isToolSet, readTools } from "./tool-forms.js";
import type { EndInput, EndReason, EpisodeContext, StepResult, Turn } from "./types.js";

export interface Settings {
  path: string;
  options: Record<string, unknown>;
}

export interface About {
  tools: ToolSchema[];
  has: Record<"start" | "step" | "recover" | "end", boolean>;
  pinned: boolean;
}

export type EpisodeRequest =
  | { kind: "tool"; call: ToolCall }
  | { kind: "step"; turn: Turn }
  | { kind: "recover"; turn: Turn; error: string }
  | { kind: "end"; state: unknown; reason: EndReason };

export type Request = { row: Row } & ({ kind: "start" } | (EpisodeRequest & { id: string; isPinned: boolean }));

/** Calls that wait, as for a server, cost little, and one must not hold up another's row. */
const DEFAULT_CONCURRENCY = 1024;
const MAX_OBSERVATION = 2 ** 20;

const code = z.custom<(...args: unknown[]) => unknown>((value) => typeof value === "function", "expected a function");
const tool = z.object({
  name: z.string().min(1),
  description: z.string().default(""),
  parameters: z.record(z.string(), z.json()).default({ type: "object", properties: {} }),
  run: code.optional(),
  check: z.custom<(given: unknown) => Promise<Checked>>().optional(),
});
const exported = z.object({
  tools: z.array(tool).default([]),
  start: code.optional(),
  step: code.optional(),
  recover: code.optional(),
  end: code.optional(),
  pinned: z.boolean().default(false),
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

function checkExports({ default: main, ...named }: Record<string, unknown>) {
  const all: Row = { ...named, ...(Array.isArray(main) || isToolSet(main) ? { tools: main } : isRecord(main) && main) };
  const { data, error } = exported.safeParse({ ...all, tools: readTools(all.tools) });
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

/** An integer beyond 2^53 arrives as text, which keeps its digits. */
function isLongInteger(issue: z.core.$ZodIssue): boolean {
  const isNumberWanted = issue.code === "invalid_type" && ["number", "int"].includes(issue.expected);
  return (
    isNumberWanted &&
    typeof issue.input === "string" &&
    /^-?\d+$/.test(issue.input) &&
    !Number.isSafeInteger(Number(issue.input))
  );
}

/** A schema that zod cannot read is still shown to the model, and the tool checks for itself. */
function checkerOf(parameters: Record<string, unknown>): (given: unknown) => Promise<Checked> {
  const validator = validatorOf(parameters);
  return async (value) => {
    const issues = validator
      .safeParse(value, { reportInput: true })
      .error?.issues.filter((issue) => !isLongInteger(issue));
    return issues?.length ? { problem: firstIssue({ issues }) } : { value };
  };
}

/** JSON alone would show Infinity as null, and refuse a BigInt. */
function shownAs(result: unknown): string {
  const isUnwritable = (value: unknown) =>
    typeof value === "bigint" || (typeof value === "number" && !Number.isFinite(value));
  if (typeof result === "string" || isUnwritable(result)) return String(result);
  return JSON.stringify(result, (_, value) => (isUnwritable(value) ? String(value) : value)) ?? "";
}

type EnvironmentService = Service<Request, Outcome<StepResult>, About>;

export async function start({ path, options }: Settings): Promise<EnvironmentService> {
  rememberKeysIn(options);
  return serve(await importUserFile(path), options, pathToFileURL(path).href);
}

/** `url` is that of the module, for finding the line of an error. */
export function serve(module: Record<string, unknown>, options: Settings["options"], url?: string): EnvironmentService {
  const file = checkExports(module);
  // After the import, since the file may have loaded a .env.
  const hide = credentialHider();
  const tools = new Map(
    file.tools.map((tool) => [tool.name, { ...tool, check: tool.check ?? checkerOf(tool.parameters) }]),
  );

  async function runTool({ name, arguments: given }: ToolCall, context: EpisodeContext): Promise<Outcome<StepResult>> {
    const tool = tools.get(name);
    if (!tool)
      return {
        ok: false,
        reason: `there is no tool ${JSON.stringify(name)}. The tools are ${[...tools.keys()].join(", ")}`,
      };
    try {
      const checked = await tool.check(given);
      if (checked.problem !== undefined)
        return { ok: false, reason: `wrong arguments for ${name}: ${checked.problem}` };
      const result = await tool.run?.(checked.value, context);
      const shown = shownAs(result);
      return shown.length > MAX_OBSERVATION
        ? { ok: false, reason: "the result is too long" }
        : { ok: true, value: { observation: hide(shown) } };
    } catch (thrown) {
      return { ok: false, reason: presentable(messageOf(thrown)) };
    }
  }

  /** The episodes that are pinned to this worker, each as its `end` would get it. */
  const pinned = new Map<string, Omit<EndInput, "reason">>();

  function checked(schema: typeof started | typeof stepped, result: unknown, state: unknown): Outcome<StepResult> {
    const { data, error } = schema.safeParse(result ?? {});
    if (error) return { ok: false, reason: `returned something wrong (${presentable(firstIssue(error))})` };
    const observation = hideInStrings(data.observation, hide);
    // A step may change its state in place. A copy fails here, with a reason, for what is not plain data.
    return {
      ok: true,
      value: structuredClone({ ...data, observation, state: data.state === undefined ? state : data.state }),
    };
  }

  async function run(request: Request): Promise<Outcome<StepResult>> {
    const { row } = request;
    if (request.kind === "start") return checked(started, await file.start?.({ row, options }), undefined);
    const { id, isPinned } = request;
    const held = pinned.get(id) ?? { row, options, episode: { id }, state: undefined };
    const context = { row, options, episode: held.episode };
    if (request.kind === "end") {
      pinned.delete(id);
      await file.end?.({ ...context, state: request.state, reason: request.reason });
      return { ok: true, value: {} };
    }
    if (isPinned) pinned.set(id, held);
    if (request.kind === "tool") return runTool(request.call, context);
    const { turn } = request;
    held.state = turn.state;
    const failure = request.kind === "recover" && { error: request.error };
    const outcome = checked(stepped, await file[request.kind]?.({ ...turn, ...failure, ...context }), turn.state);
    if (outcome.ok) held.state = outcome.value.state;
    return outcome;
  }

  async function handle(request: Request): Promise<Outcome<StepResult>> {
    try {
      return await run(request);
    } catch (thrown) {
      return { ok: false, reason: `threw ${describeError(thrown, url)}` };
    }
  }

  return {
    about: {
      tools: file.tools.map(({ name, description, parameters }) => ({
        type: "function",
        function: hideInStrings({ name, description, parameters }, hide),
      })),
      has: {
        start: Boolean(file.start),
        step: Boolean(file.step),
        recover: Boolean(file.recover),
        end: Boolean(file.end),
      },
      pinned: file.pinned,
    },
    concurrency: file.concurrency,
    handle,
    onOrphaned:
      file.pinned && file.end
        ? () => Promise.allSettled([...pinned.values()].map(async (held) => file.end?.({ ...held, reason: "aborted" })))
        : undefined,
  };
}
