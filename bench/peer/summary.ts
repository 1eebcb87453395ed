import { sum } from "../../lib/common/values.js";
import { spreadOf } from "../shared/spread.js";
import type { Run } from "./sides.js";

export type Summary = ReturnType<typeof summarize>;

export function summarize(runs: Run[]) {
  const steps = runs.flatMap((run) => run.steps);
  const seconds = steps.map((step) => step.seconds);
  const sampledTokens = sum(steps.map((step) => step.sampledTokens));
  const updates = steps.flatMap((step) => step.updateSeconds ?? []);
  return {
    secondsPerStep: spreadOf(seconds),
    secondsPerUpdate: updates.length > 0 ? spreadOf(updates) : undefined,
    secondsPerSampledToken: sum(seconds) / sampledTokens,
    sampledTokensPerStep: sampledTokens / steps.length,
    peakBytes: Math.max(...runs.map((run) => run.peakBytes)),
    runs,
  };
}
