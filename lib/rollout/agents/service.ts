// The module that agent workers run.
import { pathToFileURL } from "node:url";
import type { Agent } from "../../common/agent-types.js";
import type { Row } from "../../common/values.js";
import { askParent, type Service } from "../../common/workers/protocol.js";
import { importUserFile } from "../../common/workers/user-file.js";
import type { Score } from "../rewards/reward.js";
import { type Access, type AgentSettings, callAgent } from "./call.js";

export interface AgentCall {
  id: number;
  row: Row;
}

export async function start(settings: AgentSettings & { path: string }): Promise<Service<AgentCall, Score, null>> {
  const { default: agent } = await importUserFile(settings.path);
  if (typeof agent !== "function") {
    const example = "export default async ({ row, baseURL, apiKey, model, signal }) => ...";
    throw new Error(`has no function as its default export; write: ${example}`);
  }
  const own = { ...settings, url: pathToFileURL(settings.path).href };
  return {
    about: null,
    // The parent limits the rollouts.
    concurrency: Number.MAX_SAFE_INTEGER,
    // The pool repeats a call that was lost with its worker, so each attempt asks for an address of its own.
    handle: async ({ id, row }) => callAgent(agent as Agent, own, { row, ...((await askParent(id)) as Access) }),
  };
}
