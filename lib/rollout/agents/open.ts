// Opens a user's agent: a file in a pool of workers, or a function in this process.
import { existsSync, realpathSync, statSync } from "node:fs";
import { extname, parse, resolve } from "node:path";
import type { Agent } from "../../common/agent-types.js";
import { badOption } from "../../common/errors.js";
import type { Row } from "../../common/values.js";
import { DeadlinePool } from "../../common/workers/pool.js";
import { USER_FILE_EXTENSIONS } from "../../common/workers/user-file.js";
import { compiledModule } from "../../common/workers/worker-process.js";
import { copyOf } from "../rewards/invoke.js";
import type { Score } from "../rewards/reward.js";
import { type Access, type AgentSettings, agentFailure, callAgent } from "./call.js";
import type { AgentCall } from "./service.js";

export interface OpenAgent {
  name: string;
  /** Never rejects. `begin` is called at the start of each attempt, and only the last attempt counts. */
  run(row: Row, begin: () => Access, signal: AbortSignal | undefined): Promise<Score>;
  close(): Promise<void>;
}

type Options = Omit<AgentSettings, "name"> & { workers: number | undefined };

/** An agent that waits meets its deadline inside its worker. The pool's own is for one that never yields. */
const KILL_AFTER_SECONDS = 2;
const LOAD_SECONDS = 60;

const agentName = (source: string | Agent) =>
  typeof source === "string" ? parse(source).name : source.name || "agent";

async function openFile(source: string, { workers, ...given }: Options): Promise<OpenAgent> {
  const refusal = (reason: string) => badOption(`The agent file ${source} ${reason}`);
  if (!existsSync(source)) throw refusal(`does not exist (looked for ${resolve(source)}).`);
  if (!statSync(source).isFile() || !USER_FILE_EXTENSIONS.includes(extname(source)))
    throw refusal("must be a .js, .mjs or .ts file.");
  const name = agentName(source);
  const beginners = new Map<unknown, () => Access>();
  const pool = new DeadlinePool<AgentCall, Score, null>({
    module: compiledModule("rollout/agents/service.js"),
    settings: { ...given, name, path: realpathSync(source) },
    timeoutSeconds: given.timeoutSeconds + KILL_AFTER_SECONDS,
    startSeconds: LOAD_SECONDS,
    workers,
    answer: async (id) => beginners.get(id)?.(),
  });
  const opened = await pool.open();
  if (!opened.ok) {
    await pool.close();
    throw refusal(`cannot be used: it ${opened.reason}`);
  }
  let calls = 0;
  return {
    name,
    async run(row, begin) {
      const id = calls++;
      beginners.set(id, begin);
      const outcome = await pool.run({ id, row });
      beginners.delete(id);
      return outcome.ok ? outcome.value : agentFailure(name, outcome.reason);
    },
    close: () => pool.close(),
  };
}

export async function openAgent(source: string | Agent, options: Options): Promise<OpenAgent> {
  if (typeof source === "string") return openFile(source, options);
  const name = agentName(source);
  return {
    name,
    run: (row, begin, signal) => callAgent(source, { ...options, name }, { row: copyOf(row), ...begin() }, signal),
    close: async () => {},
  };
}
