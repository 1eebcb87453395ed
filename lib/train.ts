import { type TrainOptions as RunOptions, resolveConfig } from "./config/index.js";
import { CohortError } from "./shared/errors.js";
import { isRecord } from "./shared/values.js";
import { runTraining, type TrainResult } from "./training/run.js";

export type TrainOptions = RunOptions & {
  /** Aborting saves the last whole step, and then `train` rejects with the signal's reason. */
  signal?: AbortSignal;
  /** Hears what the command would print as a note: an ignored option, a reward that failed, a skipped update. */
  onNotice?: (message: string) => void;
};

/** Runs what `cohort train` runs, and prints nothing. */
export async function train(options: TrainOptions): Promise<TrainResult> {
  if (!isRecord(options)) throw new CohortError("BAD_OPTION", "train() takes an object of options.");
  const { signal, onNotice, ...values } = options;
  const { config, notices } = resolveConfig("train", [{ source: "train()", values }]);
  for (const message of notices) onNotice?.(message);
  return runTraining(config, { signal, emit: (event) => event.type === "notice" && onNotice?.(event.message) });
}
