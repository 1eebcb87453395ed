import { z } from "zod";
import { mathsOption } from "../option.js";
import {
  choice,
  fraction,
  jsonObject,
  nonNegative,
  nullable,
  number,
  positive,
  stepsOrShare,
  withSynonyms,
} from "../value-types.js";

const decay = number({ min: 0, below: 1 });
const schedulerSettings = jsonObject(
  z.strictObject({ min_lr: nonNegative.schema.optional(), min_lr_rate: fraction.schema.optional() }),
  "a JSON object with min_lr (at least 0) or min_lr_rate (0 to 1)",
);

export const optimizerOptions = {
  learning_rate: mathsOption(
    nonNegative,
    1e-6,
    "AdamW's peak learning rate. For an adapter it is 5e-5 in GRPO and RLOO, and 1e-3 in supervised training.",
  ),
  lr_scheduler_type: mathsOption(
    choice("linear", "cosine", "constant", "constant_with_warmup", "cosine_with_min_lr"),
    "linear",
    "How the learning rate changes over the run.",
  ),
  lr_scheduler_kwargs: mathsOption(
    nullable(schedulerSettings),
    null,
    'Where cosine_with_min_lr ends: {"min_lr": 1e-7}, or as a share of the peak, {"min_lr_rate": 0.1}.',
  ),
  warmup_steps: mathsOption(
    stepsOrShare({ min: 0 }),
    0,
    "Steps in which the learning rate rises from 0. Below 1, a share of the run.",
  ),
  weight_decay: mathsOption(nonNegative, 0, "AdamW's weight decay. Biases and norms have none."),
  adam_beta1: mathsOption(decay, 0.9, "Decay of AdamW's mean of gradients."),
  adam_beta2: mathsOption(decay, 0.999, "Decay of AdamW's mean of squared gradients."),
  adam_epsilon: mathsOption(positive, 1e-8, "Added to the denominator of AdamW's update."),
  max_grad_norm: mathsOption(
    withSynonyms(nonNegative, [null, 0]),
    1,
    "Clip the gradient to this norm. 0 is no clipping.",
  ),
};
