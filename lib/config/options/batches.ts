import { mathsOption, option } from "../option.js";
import { boolean, count, integer, nullable, number, positive } from "../value-types.js";

// The four sizes are not marked as maths: a resume compares the batches that they add up to.
export const batchOptions = {
  per_device_train_batch_size: option(
    count,
    8,
    "Completions, not prompts (sft: rows), in one micro-batch of one training process.",
  ),
  gradient_accumulation_steps: option(count, 1, "Micro-batches in one optimizer step."),
  steps_per_generation: option(
    nullable(count),
    null,
    "Micro-batches sampled at a time. Unset, it is gradient_accumulation_steps.",
  ),
  generation_batch_size: option(
    nullable(count),
    null,
    "Completions sampled at a time, by all processes. Give this or steps_per_generation, not both.",
  ),
  num_iterations: mathsOption(count, 1, "Times that each sampled batch is trained on."),
  num_train_epochs: option(positive, 3, "Passes over the rows."),
  max_steps: option(
    integer({ min: -1 }),
    -1,
    "Optimizer steps in the run. If positive, it overrides num_train_epochs.",
  ),
  shuffle_dataset: mathsOption(boolean, true, "Take the rows in a new random order in each epoch."),
  dynamic_sampling: mathsOption(boolean, false, "Replace groups whose rewards are all equal with new ones (DAPO)."),
  dynamic_sampling_max_rounds: mathsOption(count, 3, "Most extra rounds of sampling to refill one batch."),
  resample_below: mathsOption(nullable(number()), null, "A completion whose reward is under this is drawn again."),
  max_resamples: mathsOption(
    integer({ min: 0 }),
    0,
    "Most times that one completion is drawn again; the last draw stays.",
  ),
};
