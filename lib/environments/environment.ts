// Opens an environment file in a pool of workers. Whatever a call does to its worker, its episode goes on.

import { existsSync, realpathSync, statSync } from "node:fs";
import { parse, resolve } from "node:path";
import { z } from "zod";
import { argument } from "../shared/argument.js";
import { CohortError } from "../shared/errors.js";
import type { ChatMessage, ToolCall } from "../shared/messages.js";
import { rememberKeysIn } from "../shared/secrets.js";
import type { Row } from "../shared/values.js";
import { DeadlinePool } from "../workers/pool.js";
import type { Outcome } from "../workers/protocol.js";
import { USER_FILE_EXTENSIONS } from "../workers/user-file.js";
import { compiledModule } from "../workers/worker-process.js";
import type { About, Request, Settings } from "./service.js";
import type { Environment, EnvironmentOptions, Observation, Stepped, StepResult, Turn } from "./types.js";

const BUILT_IN = new Map([
  ["sql-agent", { module: "recipes/sql-agent/environment.js", timeout: 5, memoryLimitMiB: 512 }],
  ["self-play", { module: "recipes/self-play/environment.js", timeout: 30 }],
]);

const optionsSchema = z.strictObject({
  options: z.record(z.string(), z.unknown()).default({}),
  timeout: z.number().positive().optional(),
  // A call that computes takes a process for itself, so there are more of them than cores.
  workers: z.int().positive().default(8),
});

function find(source: string): { name: string; path: string; timeout: number; memoryLimitMiB?: number } {
  const builtIn = BUILT_IN.get(source);
  if (builtIn) return { ...builtIn, name: source, path: compiledModule(builtIn.module) };
  const { name, ext } = parse(source);
  if (existsSync(source) && statSync(source).isFile() && USER_FILE_EXTENSIONS.includes(ext))
    return { name, path: realpathSync(source), timeout: 30 };
  const problem = existsSync(source) ? "is not such a file" : `does not exist (looked for ${resolve(source)})`;
  throw new CohortError(
    "BAD_OPTION",
    `--environment takes ${[...BUILT_IN.keys()].join(", ")}, or a .js, .mjs or .ts file; ${source} ${problem}.`,
  );
}

/** Text answers a call as a tool, and anything else as the user. */
function messagesOf(observation: Observation, { calls: [call] }: Pick<Turn, "calls">): ChatMessage[] {
  if (typeof observation !== "string") return observation;
  return [
    call
      ? { role: "tool", ...(call.name && { name: call.name }), content: observation }
      : { role: "user", content: observation },
  ];
}

function steppedFrom({ observation, state, reward = 0, metrics = {}, done, failed }: StepResult, turn: Turn): Stepped {
  return {
    messages: messagesOf(observation ?? [], turn),
    state,
    reward,
    metrics,
    done: done ?? observation === undefined,
    failedCalls: Number(failed === true && turn.calls.length > 0),
    faults: [],
  };
}

/** A built-in environment's name, or the path of a file. */
export async function openEnvironment(source: string, given: EnvironmentOptions = {}): Promise<Environment> {
  const { name, path, timeout: usualTimeout, memoryLimitMiB } = find(argument("environment", z.string(), source));
  const { options, timeout = usualTimeout, workers } = argument("openEnvironment options", optionsSchema, given);
  rememberKeysIn(options);
  const pool = new DeadlinePool<Request, Outcome<StepResult>, About>({
    module: compiledModule("environments/service.js"),
    settings: { path, options } satisfies Settings,
    timeoutSeconds: timeout,
    workers,
    memoryLimitMiB,
  });
  const opened = await pool.open();
  if (!opened.ok) {
    await pool.close();
    throw new CohortError("BAD_OPTION", `The environment ${source} cannot be used: it ${opened.reason}`);
  }
  const { tools, has } = opened.value;
  const run = (request: Request) => pool.run(request).then((outcome) => (outcome.ok ? outcome.value : outcome));

  async function runTool(row: Row, call: ToolCall): Promise<{ text: Observation; failed: boolean; fault?: string }> {
    if (call.error !== undefined) return { text: `Error: ${call.error}`, failed: true };
    const outcome = await pool.run({ kind: "tool", row, call });
    if (!outcome.ok)
      return {
        text: `Error: the call ${outcome.reason}`,
        failed: true,
        fault: `the tool ${call.name} ${outcome.reason}`,
      };
    const result = outcome.value;
    return result.ok
      ? { text: result.value.observation ?? "", failed: false }
      : { text: `Error: ${result.reason}`, failed: true };
  }

  /** In order, since a later call may count on an earlier one. */
  async function runTools(row: Row, turn: Turn): Promise<Stepped> {
    const stepped = steppedFrom({ state: turn.state, done: turn.calls.length === 0 }, turn);
    for (const call of turn.calls) {
      const { text, failed, fault } = await runTool(row, call);
      stepped.messages.push(...messagesOf(text, { calls: [call] }));
      stepped.failedCalls += Number(failed);
      if (fault) stepped.faults.push(fault);
    }
    return stepped;
  }

  async function runStep(row: Row, turn: Turn): Promise<Stepped> {
    const outcome = await run({ kind: "step", row, turn });
    if (outcome.ok) return steppedFrom(outcome.value, turn);
    const failedCalls = Math.min(1, turn.calls.length);
    const recovery = has.recover ? await run({ kind: "recover", row, turn, error: outcome.reason }) : undefined;
    if (recovery?.ok) return { ...steppedFrom(recovery.value, turn), failedCalls };
    const fault = recovery ? `recover ${recovery.reason}, after step ${outcome.reason}` : `step ${outcome.reason}`;
    return {
      ...steppedFrom({ state: turn.state, observation: `Error: the step ${outcome.reason}` }, turn),
      failedCalls,
      faults: [fault],
    };
  }

  return {
    name,
    tools,
    hasStep: has.step,
    async start(row) {
      const outcome = has.start ? await run({ kind: "start", row }) : { ok: true as const, value: {} };
      if (outcome.ok) return outcome.value;
      throw new CohortError("BAD_DATA", `the start of the environment ${name} ${outcome.reason}`);
    },
    step: has.step ? runStep : runTools,
    close: () => pool.close(),
    [Symbol.asyncDispose]: () => pool.close(),
  };
}
