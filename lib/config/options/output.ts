import { z } from "zod";
import { option } from "../option.js";
import {
  boolean,
  choice,
  count,
  integer,
  nonEmptyText,
  nonNegative,
  nullable,
  path,
  stepsOrShare,
  type ValueType,
  withSynonyms,
} from "../value-types.js";

// YAML 1.1 tools write an unquoted `no` back as false.
const strategy = withSynonyms(choice("no", "steps", "epoch"), [false, "no"]);
const saveStrategy = withSynonyms(choice("no", "steps", "epoch", "best"), [false, "no"]);
const interval = stepsOrShare({ above: 0 });
const folder = path("the path of a folder");

/** Only these words are read as yes or no: "1" could be a folder. */
function readResume(value: unknown): unknown {
  if (typeof value !== "string") return value ?? false;
  return /^(true|false|none|null)$/i.test(value) ? value.toLowerCase() === "true" : value;
}

const checkpoint: ValueType<string | boolean> = {
  schema: z.preprocess(readResume, z.union([z.boolean(), folder.schema])),
  expected: "a checkpoint's folder, true or false",
  flag: "switch",
  fileSchema: z.union([z.boolean(), folder.schema, z.null()]),
};

export const evaluationOptions = {
  eval_strategy: option(
    strategy,
    "no",
    "When to evaluate on eval_data during training. With no, only at its start and its end.",
    {
      aliases: ["evaluation_strategy"],
    },
  ),
  eval_steps: option(
    nullable(interval),
    null,
    "Steps between evaluations. Below 1, a share of the run. Unset, it is logging_steps.",
  ),
  eval_on_start: option(
    nullable(boolean),
    null,
    "Also evaluate before the first step. Unset, it is on if there are rows to evaluate on.",
  ),
  eval_temperature: option(
    nullable(nonNegative),
    null,
    "The temperature in evaluation; 0 is greedy. Unset, it is temperature.",
  ),
  num_generations_eval: option(
    nullable(count),
    null,
    "Completions for each evaluated prompt. Unset, it is num_generations, or 1 if evaluation is greedy.",
  ),
  max_eval_rows: option(nullable(count), null, "Evaluate on at most this many rows."),
  load_best_model_at_end: option(boolean, false, "Make the best checkpoint the run's model, in place of the last."),
  metric_for_best_model: option(
    nullable(nonEmptyText),
    null,
    "The evaluation metric that picks the best checkpoint, which is never deleted. Unset, it is reward (sft: loss; distill: teacher_kl).",
  ),
  greater_is_better: option(
    nullable(boolean),
    null,
    "Whether that metric should rise. Unset, it should, unless it is a loss or teacher_kl.",
  ),
  early_stopping_patience: option(
    nullable(count),
    null,
    "Stop after this many evaluations in a row that do not improve that metric.",
  ),
  early_stopping_threshold: option(
    nonNegative,
    0,
    "An evaluation must beat the best by more than this to count as improving.",
  ),
};

export const outputOptions = {
  output_dir: option(
    withSynonyms(folder, [null, "trainer_output"]),
    "trainer_output",
    "The folder for all that the run writes.",
  ),
  dry_run: option(
    boolean,
    false,
    "Check the options, rows and rewards, and show the first prompt. Load no weights, and write nothing.",
  ),
  logging_strategy: option(strategy, "steps", "When to write metrics."),
  logging_steps: option(interval, 10, "Steps between lines of metrics. Below 1, a share of the run."),
  logging_first_step: option(boolean, false, "Also write metrics after step 1."),
  log_completions: option(boolean, false, "Write completions to completions.jsonl."),
  num_completions_to_print: option(
    nullable(integer({ min: 0 })),
    null,
    "Most completions to print with log_completions.",
  ),
  profile: option(boolean, false, "Print the time by phase, and write profile.json and a trace.json for Perfetto."),
  save_strategy: option(
    saveStrategy,
    "steps",
    "When to save a checkpoint. With best, at each new best and at the end.",
  ),
  save_steps: option(interval, 500, "Steps between checkpoints. Below 1, a share of the run."),
  save_total_limit: option(
    nullable(count),
    null,
    "Keep only this many checkpoints. The newest and the best always stay.",
  ),
  save_only_model: option(boolean, false, "Leave the optimizer's state out of checkpoints."),
  save_dtype: option(choice("float32", "bfloat16", "float16"), "float32", "Precision of the saved model."),
  resume_from_checkpoint: option(
    checkpoint,
    false,
    "Resume from this checkpoint or, with no folder given, from the newest whole one in output_dir.",
  ),
};
