// Supervised fine-tuning. The loss is the mean negative log-likelihood of all the tokens of a step that carry loss.

import { z } from "zod";
import { counted } from "../common/format.js";
import { seedFrom } from "../common/random.js";
import { sum } from "../common/values.js";
import { agentOptions } from "../config/options/agent.js";
import { environmentOptions } from "../config/options/environment.js";
import { objectiveOptions } from "../config/options/objective.js";
import { rewardOptions } from "../config/options/rewards.js";
import { samplingOptions } from "../config/options/sampling.js";
import { samplerOptions } from "../config/options/scaling.js";
import { supervisedOptions } from "../config/options/supervised.js";
import { optionNamesIn, rowsPerStep } from "../config/schema.js";
import { scoredLength } from "../policy/batch.js";
import { withSharedPrefix } from "../rollout/example-set.js";
import { type Algorithm, withBalancingLoss } from "./algorithm.js";

export const sft: Algorithm<null> = {
  learnsFrom: "examples",
  options: optionNamesIn(supervisedOptions),
  ignores: [
    ...[agentOptions, objectiveOptions, samplerOptions].flatMap(optionNamesIn).filter((name) => name !== "algorithm"),
    "num_generations",
    "steps_per_generation",
    "generation_batch_size",
    "num_iterations",
    "dynamic_sampling",
    "dynamic_sampling_max_rounds",
    "resample_below",
    "max_resamples",
    "num_completions_to_print",
    "reuse_activations",
    "router_replay",
  ],
  evaluatesWith: [
    ...[rewardOptions, environmentOptions, samplingOptions]
      .flatMap(optionNamesIn)
      .filter((name) => name !== "seed" && name !== "num_generations"),
    "answer_column",
    "max_prompt_length",
    "eval_temperature",
    "num_generations_eval",
    "log_completions",
    "max_decode_rows",
    "ds3_gather_for_generation",
  ],
  defaults: { num_generations: 1, learning_rate: 2e-5 },
  loraLearningRate: 1e-3,
  // SFTConfig has a loss_type of its own, whose default is the one loss here.
  accepts: { loss_type: "nll" },
  state: z.null(),
  describeStep: (config) => counted(rowsPerStep(config), config.packing ? "pack" : "row"),

  async update(context, { examples: packs, stepsDone }) {
    const { config, policy, step } = context;
    const examples = packs.flat();
    const weight = 1 / sum(examples.map(scoredLength));
    const microBatches = packs.flatMap((pack, place) =>
      pack.map(() => Math.floor(place / config.per_device_train_batch_size)),
    );
    const rows = withSharedPrefix(examples).map((row, index) => ({
      ...row,
      advantage: 1,
      weight,
      microBatch: microBatches[index],
    }));
    const dropoutSeed = seedFrom("dropout", config.seed, stepsDone);
    const results = await policy.forwardBackward(
      rows,
      { loss_type: "nll", router_aux_loss_coef: config.router_aux_loss_coef },
      { dropoutSeed },
    );
    const { gradNorm } = await step();
    const total = (name: "loss" | "entropy") => sum(results.map((result) => result?.statistics[name] ?? 0));
    return {
      state: null,
      observations: [{ ...withBalancingLoss(context, total("loss"), results), entropy: weight * total("entropy") }],
      latest: { grad_norm: gradNorm },
    };
  },
};
