// What an environment file exports, and what a program that opens one gets.
import type { ChatMessage, ToolCall, ToolSchema } from "../shared/messages.js";
import type { Row } from "../shared/values.js";

export interface EnvironmentContext<Options = Record<string, unknown>> {
  /** Every column of the data row. */
  row: Row;
  /** `environment_options`. */
  options: Options;
}

export interface Tool {
  name: string;
  description?: string;
  /** A JSON schema of the arguments. */
  parameters?: Record<string, unknown>;
  /** Needed unless the file has a `step`. A result that is not text is shown as JSON. */
  run?(args: Record<string, unknown>, context: EnvironmentContext): unknown;
}

export type Observation = string | ChatMessage[];

export interface StartResult<State = unknown> {
  observation?: Observation;
  /** Plain data. Each episode of the row begins with a copy. */
  state?: State;
}

export interface Turn<State = unknown> {
  state: State;
  /** All that the model wrote in this turn. */
  text: string;
  calls: ToolCall[];
  /** Counts from 1. */
  turn: number;
  /** The turn ran into a limit on tokens. It is the last, whatever the step gives, and has only its whole calls. */
  isCut?: boolean;
}

export type StepInput<State = unknown, Options = Record<string, unknown>> = Turn<State> & EnvironmentContext<Options>;

export interface StepResult<State = unknown> extends StartResult<State> {
  /** An episode's reward is the sum over its steps, and so is each of its metrics. */
  reward?: number;
  metrics?: Record<string, number>;
  done?: boolean;
  /** Counts the turn's call in `tools/failure_frequency`. */
  failed?: boolean;
}

/** A step as it turned out. */
export interface Stepped {
  /** What the model is told. */
  messages: ChatMessage[];
  state: unknown;
  reward: number;
  metrics: Record<string, number>;
  done: boolean;
  /** Tool calls that gave an error in place of a result. */
  failedCalls: number;
  /** What went wrong in the environment's own code, where it had no `recover`. */
  faults: string[];
}

/** An environment in its workers. It holds no episode: a step takes the state, and gives the next. */
export interface Environment extends AsyncDisposable {
  readonly name: string;
  readonly tools: readonly ToolSchema[];
  /** False for a plain list of tools, which gives no reward. */
  readonly hasStep: boolean;
  start(row: Row): Promise<StartResult>;
  /** Never rejects: a failure becomes an error that the model can read. */
  step(row: Row, turn: Turn): Promise<Stepped>;
  close(): Promise<void>;
}

export interface EnvironmentOptions {
  options?: Record<string, unknown>;
  /** Seconds for one call; 30 by default. */
  timeout?: number;
  /** The most processes; 8 by default. */
  workers?: number;
}
