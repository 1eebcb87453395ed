import { mathsOption } from "../option.js";
import { boolean, integer, nonEmptyText, nullable } from "../value-types.js";

export const supervisedOptions = {
  dataset_text_field: mathsOption(nonEmptyText, "text", "The column of rows that are plain text."),
  completion_column: mathsOption(
    nonEmptyText,
    "completion",
    "The column of what should follow the prompt: text, or chat messages.",
  ),
  max_length: mathsOption(
    nullable(integer({ min: 2 })),
    1024,
    "A longer row loses its end. The model's context is a limit too.",
  ),
  packing: mathsOption(
    boolean,
    false,
    "Count a batch in packs of max_length tokens, and not in rows. There is no padding either way.",
  ),
  completion_only_loss: mathsOption(
    nullable(boolean),
    null,
    "With false, the prompt of a prompt-and-completion row carries loss too.",
  ),
  assistant_only_loss: mathsOption(boolean, true, "With false, the turns of other roles carry loss too."),
};
