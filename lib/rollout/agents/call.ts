// Calls an agent under its deadline and checks what it returns, alike in a worker and in the caller's process.
import type { Agent, AgentInput } from "../../common/agent-types.js";
import { onAbortDuring, untilAborted } from "../../common/deferred.js";
import { describeError, HIDDEN } from "../../common/secrets.js";
import { deadlineReason, MAX_TIMER_MS } from "../../common/workers/worker-process.js";
import { toScore } from "../rewards/invoke.js";
import type { Score } from "../rewards/reward.js";

export type Access = Pick<AgentInput, "baseURL" | "apiKey" | "model">;

export interface AgentSettings {
  name: string;
  timeoutSeconds: number;
  /** Nothing else scores the episode. */
  mustScore: boolean;
}

export function agentFailure(name: string, reason: string): Score {
  return { value: null, metrics: {}, failure: `agent "${name}" ${reason}` };
}

/** Never rejects. `url` is that of the agent's file, for finding the line of an error. */
export async function callAgent(
  agent: Agent,
  { name, timeoutSeconds, mustScore, url }: AgentSettings & { url?: string },
  input: Omit<AgentInput, "signal">,
  runSignal?: AbortSignal,
): Promise<Score> {
  const stop = new AbortController();
  const late = new DOMException(`The agent ${deadlineReason(timeoutSeconds)}.`, "TimeoutError");
  const timer = setTimeout(() => stop.abort(late), Math.min(1000 * timeoutSeconds, MAX_TIMER_MS));
  const running = untilAborted((async () => agent({ ...input, signal: stop.signal }))(), stop.signal);
  onAbortDuring(running, runSignal, () => stop.abort(runSignal?.reason));
  try {
    const result = await running;
    if (result === undefined && mustScore)
      return agentFailure(name, "returned nothing; return a number, or score the episode with --reward");
    return toScore(name, result ?? null);
  } catch (error) {
    if (stop.signal.reason === late) return agentFailure(name, deadlineReason(timeoutSeconds));
    return agentFailure(name, `threw ${describeError(error, url).replaceAll(input.apiKey, HIDDEN)}`);
  } finally {
    clearTimeout(timer);
  }
}
