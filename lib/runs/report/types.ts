// The report page's data. It is plain JSON, and every string in it is shown as text.

export interface Series {
  steps: number[];
  values: number[];
}

export interface Turn {
  /** Empty for plain text. */
  role: string;
  text: string;
}

export interface ShownCompletion {
  turns: Turn[];
  reward: number | null;
  advantage: number | null;
  /** Each reward's value, and what the rewards measured. */
  parts: [name: string, value: number | null][];
  tokens: number | null;
  isCutOff: boolean;
  isDropped: boolean;
}

export interface ShownGroup {
  step: number;
  group: number;
  row: number | null;
  prompt: Turn[];
  completions: ShownCompletion[];
  /** Completions that the page had no room for. */
  more: number;
}

interface GroupLog {
  kind: "training" | "evaluation";
  groups: ShownGroup[];
}

/** Null where there is no value. */
export interface Estimate {
  value: number | null;
  low: number | null;
  high: number | null;
}

export interface Difference extends Estimate {
  /** The rows that both evaluations scored, and those of them whose score rose and fell. */
  rows: number;
  rose: number;
  fell: number;
}

/** What a folder of the eval command holds. */
export interface EvaluationData {
  scores: [metric: string, score: Estimate][];
  /** Row by row, from the first evaluation of the report. */
  differences: [metric: string, difference: Difference][];
}

export type RunState = "running" | "finished" | "stopped" | "failed" | "unfinished";

export interface RunData {
  name: string;
  state: RunState;
  step: number;
  totalSteps: number | null;
  options: [name: string, value: string][];
  series: [name: string, series: Series][];
  warnings: string[];
  /** What was left out, or could not be read. */
  notes: string[];
  logs: GroupLog[];
  evaluation?: EvaluationData;
}

export interface PageData {
  writtenAt: string;
  runs: RunData[];
}
