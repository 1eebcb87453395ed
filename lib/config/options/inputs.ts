import { z } from "zod";
import type { Row } from "../../shared/values.js";
import { mathsOption, option } from "../option.js";
import {
  boolean,
  choice,
  count,
  jsonObject,
  nonEmptyText,
  nullable,
  path,
  text,
  type ValueType,
} from "../value-types.js";

export type RowSource = string | readonly Row[] | AsyncIterable<Row>;

// The rows themselves are checked when they are read, so that a fault is reported with its row number.
const rowsInMemory = z.custom<Exclude<RowSource, string>>(
  (value) =>
    (Array.isArray(value) && typeof value[0] !== "string") ||
    (typeof value === "object" && value !== null && Symbol.asyncIterator in value),
);
const file = path("the path of one data file");
const rows: ValueType<RowSource> = { ...file, schema: z.union([file.schema, rowsInMemory]), fileSchema: file.schema };

export const inputOptions = {
  model: option(nullable(path("a folder or a hub id")), null, "The model: a Hugging Face folder or hub id. Required.", {
    aliases: ["model_name_or_path"],
  }),
  model_revision: mathsOption(nullable(nonEmptyText), null, "Branch, tag or commit of a hub model."),
  data: option(nullable(rows), null, "The rows: a JSONL, JSON, CSV or Parquet file. Required."),
  eval_data: option(nullable(rows), null, "Held-out rows to evaluate on."),
  prompt_column: mathsOption(nonEmptyText, "prompt", "The column that holds the prompt: text, or chat messages."),
  answer_column: mathsOption(nonEmptyText, "answer", "The column that built-in rewards take the right answer from."),
  chat: mathsOption(boolean, false, "Wrap a text prompt as a user message and apply the chat template."),
  system_prompt: mathsOption(nullable(text), null, "A system message to put before chat prompts."),
  chat_template_kwargs: mathsOption(
    nullable(jsonObject(z.record(z.string(), z.json()), "a JSON object")),
    null,
    'Variables for the chat template, such as {"enable_thinking": false}.',
  ),
  max_prompt_length: mathsOption(nullable(count), null, "Most tokens in a prompt. A prompt is never cut."),
  overlong_prompts: option(choice("error", "skip"), "error", "What to do with a row whose prompt is too long."),
};
