// TRL's arithmetic of epochs, optimizer steps, micro-steps, sampled batches and the learning rate. It all follows from
// the step number.

import type { MicroStep } from "../algorithms/algorithm.js";
import { algorithmOf } from "../algorithms/index.js";
import { CohortError } from "../common/errors.js";
import { counted } from "../common/format.js";
import { permutation } from "../common/random.js";
import { at } from "../common/values.js";
import type { RunConfig } from "../config/schema.js";

type Schedule = Pick<RunConfig, "learning_rate" | "lr_scheduler_type" | "lr_scheduler_kwargs" | "warmup_steps">;

/** An option that counts steps, or below 1 gives a share of the run. */
export function stepsOf(value: number, totalSteps: number): number {
  return value >= 1 ? Math.floor(value) : Math.ceil(value * totalSteps);
}

/** The learning rate of the update that follows `stepsDone` others, as transformers has it. */
export function learningRate(schedule: Schedule, stepsDone: number, totalSteps: number): number {
  const { learning_rate: peak, lr_scheduler_type: type, lr_scheduler_kwargs: settings } = schedule;
  if (type === "constant") return peak;
  const warmup = stepsOf(schedule.warmup_steps, totalSteps);
  if (stepsDone < warmup) return (peak * stepsDone) / warmup;
  if (type === "constant_with_warmup") return peak;
  const progress = (stepsDone - warmup) / Math.max(1, totalSteps - warmup);
  if (type === "linear") return peak * Math.max(0, 1 - progress);
  const floor = type === "cosine" ? 0 : (settings?.min_lr ?? peak * (settings?.min_lr_rate ?? 0));
  return floor + ((peak - floor) * (1 + Math.cos(Math.PI * progress))) / 2;
}

export class Timeline {
  readonly totalSteps: number;
  readonly promptsPerGeneration: number;
  private readonly promptsPerEpoch: number;
  private readonly microStepsPerGeneration: number;
  private readonly microStepsPerEpoch: number;
  private readonly stepsPerEpoch: number;
  private readonly microStepsPerStep: number;
  private order: { epoch: number; rows: Uint32Array } | undefined;

  constructor(
    private readonly config: RunConfig,
    private readonly rows: number,
    dataName: string,
  ) {
    const { learnsFrom, batch, updatesInEpochs } = algorithmOf(config);
    this.promptsPerGeneration = config.generation_batch_size / config.num_generations;
    // As in TRL, rows that do not fill a last batch sit the epoch out, unless the training is supervised.
    const generations = (learnsFrom === "examples" ? Math.ceil : Math.floor)(rows / this.promptsPerGeneration);
    if (generations === 0) {
      throw new CohortError(
        "BAD_DATA",
        `${dataName} has ${counted(rows, "usable row")}, but one batch takes ${this.promptsPerGeneration} prompts. ` +
          `Add rows, or lower ${batch?.flag ?? "--per-device-train-batch-size"}.`,
      );
    }
    this.promptsPerEpoch = Math.min(rows, generations * this.promptsPerGeneration);
    this.microStepsPerGeneration = config.steps_per_generation * config.num_iterations;
    this.microStepsPerStep = updatesInEpochs ? this.microStepsPerGeneration : config.gradient_accumulation_steps;
    this.microStepsPerEpoch = generations * this.microStepsPerGeneration;
    this.stepsPerEpoch = Math.ceil(this.microStepsPerEpoch / this.microStepsPerStep);
    this.totalSteps = config.max_steps > 0 ? config.max_steps : Math.ceil(config.num_train_epochs * this.stepsPerEpoch);
  }

  /** The micro-steps of the step that follows `stepsDone` others. An epoch's last step may have fewer. */
  microSteps(stepsDone: number): MicroStep[] {
    const first = this.microStepsIntoEpoch(stepsDone);
    const length = Math.min(this.microStepsPerStep, this.microStepsPerEpoch - first);
    return Array.from({ length }, (_, offset) => ({
      samples: (first + offset) % this.microStepsPerGeneration === 0,
      microBatch: (first + offset) % this.config.steps_per_generation,
    }));
  }

  epochsAfter(stepsDone: number): number {
    return Math.floor(stepsDone / this.stepsPerEpoch) + this.microStepsIntoEpoch(stepsDone) / this.microStepsPerEpoch;
  }

  /** The size of the batch that follows `promptsTaken` rows. An epoch's last may be short. */
  rowsInBatch(promptsTaken: number): number {
    return Math.min(this.promptsPerGeneration, this.promptsPerEpoch - (promptsTaken % this.promptsPerEpoch));
  }

  /** The row for the prompt that follows `promptsTaken` others. */
  rowAfter(promptsTaken: number): number {
    const epoch = Math.floor(promptsTaken / this.promptsPerEpoch);
    const place = promptsTaken % this.promptsPerEpoch;
    if (!this.config.shuffle_dataset) return place;
    if (this.order?.epoch !== epoch)
      this.order = { epoch, rows: permutation(this.rows, "rows", this.config.seed, epoch) };
    return at(this.order.rows, place);
  }

  /** Steps between the logs, evaluations or checkpoints of a strategy; infinite for none. */
  interval(strategy: RunConfig["save_strategy"], steps: number): number {
    if (strategy === "no" || strategy === "best") return Number.POSITIVE_INFINITY;
    return strategy === "epoch" ? this.stepsPerEpoch : stepsOf(steps, this.totalSteps);
  }

  /** A strategy that is on also acts at the last step. */
  isDue(step: number, strategy: RunConfig["save_strategy"], steps: number): boolean {
    return strategy !== "no" && (step === this.totalSteps || step % this.interval(strategy, steps) === 0);
  }

  private microStepsIntoEpoch(stepsDone: number): number {
    return (stepsDone % this.stepsPerEpoch) * this.microStepsPerStep;
  }
}
