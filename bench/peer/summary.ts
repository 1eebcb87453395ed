import { at } from "../../lib/shared/values.js";
import type { Run } from "./sides.js";

export type Summary = ReturnType<typeof summarize>;

function median(sorted: number[]): number {
  const middle = (sorted.length - 1) / 2;
  return (at(sorted, Math.floor(middle)) + at(sorted, Math.ceil(middle))) / 2;
}

export function summarize(runs: Run[]) {
  const steps = runs.flatMap((run) => run.steps);
  const seconds = steps.map((step) => step.seconds).sort((a, b) => a - b);
  const sampledTokens = steps.reduce((sum, step) => sum + step.sampledTokens, 0);
  return {
    secondsPerStep: { median: median(seconds), min: at(seconds, 0), max: at(seconds, seconds.length - 1) },
    secondsPerSampledToken: seconds.reduce((sum, value) => sum + value, 0) / sampledTokens,
    sampledTokensPerStep: sampledTokens / steps.length,
    peakBytes: Math.max(...runs.map((run) => run.peakBytes)),
    runs,
  };
}
