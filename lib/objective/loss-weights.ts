// Every loss normaliser as one number for each row, worked out from the nominal batch. With these the engine may
// pack, split and skip rows as it likes, and the gradient stays the same.
import type { RunConfig } from "../config/index.js";
import { sum } from "../shared/values.js";

export type LossType = RunConfig["loss_type"];

export interface MicroBatchShape {
  /** For each row, the tokens that carry loss. */
  lengths: readonly number[];
  /** The same, summed over the whole sampled batch that the rows come from. */
  generationTokens: number;
  /** Micro-batches in that sampled batch, and in this optimizer step. */
  stepsPerGeneration: number;
  accumulationSteps: number;
  maxCompletionLength: number;
}

/** These losses are a mean over the tokens of a whole step; the others are means over each micro-batch. */
export function averagesOverStep(type: LossType): boolean {
  return type === "dapo" || type === "cispo" || type === "vespo";
}

/** For each row, what its token losses are multiplied by in the loss of the optimizer step. */
export function lossWeights(type: LossType, shape: MicroBatchShape): number[] {
  const { lengths } = shape;
  const divisorFor = (length: number): number => {
    if (averagesOverStep(type)) return Math.max(shape.generationTokens, 1) / shape.stepsPerGeneration;
    if (type === "bnpo") return Math.max(sum(lengths), 1);
    if (type === "dr_grpo") return lengths.length * shape.maxCompletionLength;
    if (type === "luspo") return lengths.length;
    return lengths.length * Math.max(length, 1);
  };
  return lengths.map((length) => 1 / (divisorFor(length) * shape.accumulationSteps));
}
