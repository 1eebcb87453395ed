import { type DerivedName, type OptionValues, type RunConfig, trainerCount } from "./schema.js";
import { readNumber } from "./value-types.js";

/** cispo's bound is on the ratio itself, not on its distance from 1, so `epsilon` would clip every token. */
const CISPO_RATIO_CAP = 5;

export type DerivedValues = Pick<RunConfig, DerivedName>;

export function asksForServer(values: Pick<OptionValues, "use_vllm" | "vllm_mode">): boolean {
  return values.use_vllm && values.vllm_mode === "server";
}

export function epsilonHighOf(values: Pick<OptionValues, "epsilon" | "epsilon_high"> & { loss_type?: string }): number {
  return values.epsilon_high ?? (values.loss_type === "cispo" ? CISPO_RATIO_CAP : values.epsilon);
}

export const hasHeldOutRows = (values: Pick<OptionValues, "eval_data" | "test_split_size">) =>
  values.eval_data !== null || values.test_split_size !== null;

export const evalTemperatureOf = (values: Pick<OptionValues, "eval_temperature" | "temperature">) =>
  values.eval_temperature ?? values.temperature;

/** Whether a run compares its evaluations, to keep the best checkpoint or to stop early. */
export function ranksEvaluations(values: Partial<OptionValues>): boolean {
  const { load_best_model_at_end, metric_for_best_model, early_stopping_patience, save_strategy } = values;
  return Boolean(
    load_best_model_at_end || metric_for_best_model || early_stopping_patience || save_strategy === "best",
  );
}

/** The options that, when unset, follow from others. */
export function deriveValues(values: OptionValues): DerivedValues {
  const sampler_processes = values.sampler_processes ?? (asksForServer(values) && values.processes > 1 ? 1 : 0);
  const microStep = values.per_device_train_batch_size * trainerCount({ ...values, sampler_processes });
  const steps =
    values.generation_batch_size === null
      ? (values.steps_per_generation ?? values.gradient_accumulation_steps)
      : Math.ceil(values.generation_batch_size / microStep);
  return {
    sampler_processes,
    vllm_importance_sampling_correction:
      values.vllm_importance_sampling_correction ?? (values.use_vllm || sampler_processes > 0),
    steps_per_generation: steps,
    generation_batch_size: values.generation_batch_size ?? microStep * steps,
    num_generations_eval: values.num_generations_eval ?? (values.eval_temperature === 0 ? 1 : values.num_generations),
    eval_on_start: values.eval_on_start ?? hasHeldOutRows(values),
    epsilon_high: epsilonHighOf(values),
    eval_steps: values.eval_steps ?? values.logging_steps,
  };
}

/**
 * A run_config.json records derived values too. Unset, those that only follow from its other values go on following
 * them when a flag overrides one.
 */
export function unsetDerived(saved: Record<string, unknown>): Record<string, unknown> {
  // The values are not checked yet. A wrong one matches nothing here, and is reported later.
  const scalars = Object.entries(saved).filter(([, value]) => ["number", "string", "boolean"].includes(typeof value));
  const read = Object.fromEntries(scalars.map(([name, value]) => [name, readNumber(value)]));
  const values = { processes: 1, ...read } as OptionValues;
  const unset: Partial<Record<DerivedName, null>> = {};
  const sizes = { ...values, generation_batch_size: null };
  if (deriveValues(sizes).generation_batch_size === values.generation_batch_size) unset.generation_batch_size = null;
  const names: DerivedName[] = [
    "num_generations_eval",
    "epsilon_high",
    "eval_steps",
    "sampler_processes",
    "vllm_importance_sampling_correction",
  ];
  if (unset.generation_batch_size === null) names.push("steps_per_generation");
  for (const name of names) {
    if (deriveValues({ ...sizes, [name]: null })[name] === values[name]) unset[name] = null;
  }
  return { ...saved, ...unset };
}
