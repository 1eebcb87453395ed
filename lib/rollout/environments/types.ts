// What an environment file exports, and what a program that opens one gets.
import type { ChatMessage, ToolCall, ToolSchema } from "../../common/messages.js";
import type { Row } from "../../common/values.js";

export interface EnvironmentContext<Options = Record<string, unknown>, R = Row> {
  /** Every column of the data row. */
  row: R;
  /** `environment_options`. */
  options: Options;
}

/** In a `pinned` environment, it is one object for all the calls of an episode, and may be given anything to hold. */
export type EpisodeHandle<Held = Record<string, unknown>> = { readonly id: string } & Partial<Held>;

export interface EpisodeContext<Options = Record<string, unknown>, Held = Record<string, unknown>, R = Row>
  extends EnvironmentContext<Options, R> {
  episode: EpisodeHandle<Held>;
}

/** "cut": it reached a limit on tokens or turns. "lost": its pinned worker died. "aborted": the run stopped. */
export type EndReason = "done" | "cut" | "lost" | "aborted";

export type EndInput<State = unknown, Options = Record<string, unknown>, Held = Record<string, unknown>, R = Row> = {
  state: State;
  reason: EndReason;
} & EpisodeContext<Options, Held, R>;

export interface Tool<R = Row> {
  name: string;
  description?: string;
  /** A JSON schema or a zod schema of the arguments. */
  parameters?: Record<string, unknown> | { readonly "~standard": unknown };
  /** Needed unless the file has a `step`. A result that is not text is shown as JSON. */
  run?(
    args: Record<string, unknown>,
    context: EnvironmentContext<Row, R> & Partial<EpisodeContext<Row, Row, R>>,
  ): unknown;
}

/** The AI SDK's tools, by name. */
export type ToolSet = Record<string, { inputSchema: unknown }>;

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
  /** Its parts, which a run always gives. Thinking that is never closed leaves an empty reply. */
  thinking?: string;
  reply?: string;
  calls: ToolCall[];
  /** Counts from 1. */
  turn: number;
  /** The turn ran into a limit on tokens. It is the last, whatever the step gives, and has only its whole calls. */
  isCut?: boolean;
}

export type StepInput<
  State = unknown,
  Options = Record<string, unknown>,
  Held = Record<string, unknown>,
  R = Row,
> = Turn<State> & EnvironmentContext<Options, R> & Partial<EpisodeContext<Options, Held, R>>;

export interface StepResult<State = unknown> extends StartResult<State> {
  /** An episode's reward is the sum over its steps, and so is each of its metrics. */
  reward?: number;
  metrics?: Record<string, number>;
  done?: boolean;
  /** Counts the turn's call in `tools/failure_frequency`. */
  failed?: boolean;
}

/** The result of a step, with defaults filled in and failures recorded. */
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
  /** The episode's pinned worker is gone, and no `recover` scored that. */
  isLost?: boolean;
}

export interface OpenEpisode extends AsyncDisposable {
  /** Never rejects: a failure becomes an error that the model can read. */
  step(turn: Turn): Promise<Stepped>;
  /** Calls the file's `end`, the first time only, and gives what went wrong in it. */
  end(reason?: EndReason): Promise<string[]>;
}

/** An environment in its workers. A step takes the state, and gives the next. */
export interface Environment<R = Row> extends AsyncDisposable {
  readonly name: string;
  readonly tools: readonly ToolSchema[];
  /** False for a plain list of tools, which gives no reward. */
  readonly hasStep: boolean;
  start(row: R): Promise<StartResult>;
  /** `state` is what `start` gave. Closing the environment ends the episodes that are still open. */
  begin(row: R, state?: unknown): OpenEpisode;
  /** A step in an episode of its own, which is enough unless the file is `pinned` or has an `end`. */
  step(row: R, turn: Turn): Promise<Stepped>;
  close(): Promise<void>;
}

export interface EnvironmentOptions {
  options?: Record<string, unknown>;
  /** Seconds for one call; 30 by default. */
  timeout?: number;
  /** The most processes; 8 by default. */
  workers?: number;
}
