import { mathsOption } from "../option.js";
import {
  count,
  fraction,
  integer,
  list,
  nonEmptyText,
  nonNegative,
  nullable,
  number,
  positive,
  withSynonyms,
} from "../value-types.js";

export const samplingOptions = {
  num_generations: mathsOption(
    count,
    8,
    "Completions for each prompt: the size of a group. GRPO and RLOO need 2 or more.",
  ),
  max_completion_length: mathsOption(count, 512, "Most tokens in a completion."),
  temperature: mathsOption(nonNegative, 1, "Divides the logits. 0 is greedy, and only for the eval command."),
  top_p: mathsOption(
    number({ above: 0, max: 1 }),
    1,
    "Sample from the likeliest tokens that hold this much probability.",
  ),
  top_k: mathsOption(
    withSynonyms(integer({ min: 0 }), [null, 0], [-1, 0]),
    0,
    "Sample from this many of the likeliest tokens. 0 keeps all.",
  ),
  min_p: mathsOption(nullable(fraction), null, "Drop tokens less likely than this share of the likeliest one."),
  repetition_penalty: mathsOption(positive, 1, "Above 1, discourages tokens already in the prompt or the completion."),
  stop_strings: mathsOption(
    list(nonEmptyText, "a list of non-empty texts"),
    [],
    "Text that ends a completion; repeat it for several.",
  ),
  seed: mathsOption(integer({ min: 0 }), 42, "Seeds sampling and the order of the rows."),
};
