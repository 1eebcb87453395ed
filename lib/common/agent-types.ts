import type { RewardResult } from "./reward-types.js";
import type { Row } from "./values.js";

/** `R` is the type of a data row. */
export interface AgentInput<R = Row> {
  /** Every column of the data row, in a copy for this rollout alone. */
  row: R;
  /** These three go to an OpenAI-compatible client. They work until the agent returns. */
  baseURL: string;
  apiKey: string;
  model: string;
  /** Aborts at the rollout's deadline. */
  signal: AbortSignal;
}

/** Returns what a reward returns, or nothing if the run's rewards score the episode. */
// biome-ignore lint/suspicious/noConfusingVoidType: an async function without a return gives Promise<void>.
export type Agent<R = Row> = (input: AgentInput<R>) => RewardResult | void | Promise<RewardResult | void>;
