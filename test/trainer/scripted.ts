import { readdirSync } from "node:fs";
import type { TrainEvent } from "../../lib/index.js";
import { residue } from "../support/runs.js";

/** Options for a run whose evaluation at step N scores `values[N]`. */
export function scripted(values: readonly number[], onStep?: (step: number) => void) {
  let step = 0;
  return {
    eval_data: [{ prompt: "Held out", isHeldOut: true }],
    eval_strategy: "steps",
    eval_steps: 1,
    num_generations_eval: 1,
    max_steps: values.length - 1,
    lr_scheduler_type: "constant",
    threads: 1,
    reward: function score(input) {
      return input.row.isHeldOut ? values[step] : residue(input);
    },
    onProgress(event: TrainEvent) {
      if (event.type !== "start" && event.type !== "step") return;
      step = event.step;
      onStep?.(step);
    },
  };
}

export const checkpointsIn = (folder: string) =>
  readdirSync(folder)
    .filter((name) => name.startsWith("checkpoint-"))
    .sort();
