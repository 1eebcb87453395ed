// The defaults that depend on the algorithm.
import { existsSync } from "node:fs";
import { join } from "node:path";
import { accumulationFor, type Recipe } from "../kit.js";
import { defaultAdapter, trainsWholeModel } from "./adapter.js";

const GROUP = 64;

export const algorithmDefaults: NonNullable<Recipe["following"]> = (values, isSet) => {
  const isSavedAdapter = existsSync(join(values.model ?? "", "adapter_config.json"));
  const perStep = values.per_device_train_batch_size * values.gradient_accumulation_steps * values.trainers;
  const isSized = isSet("per_device_train_batch_size") || isSet("gradient_accumulation_steps");
  const num_generations = isSet("num_generations") ? values.num_generations : isSized ? perStep : GROUP;
  const { defaults, notice } = accumulationFor(num_generations, { ...values, num_generations }, isSet);
  return {
    notice,
    defaults: {
      ...defaults,
      ...(!isSavedAdapter && defaultAdapter(values)),
      num_generations,
      max_steps: 100,
      learning_rate: trainsWholeModel(values) ? 1e-5 : 2e-4,
      lr_scheduler_type: "constant",
    },
  };
};
