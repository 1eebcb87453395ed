// The rows of a data file as prompts. Every row is checked once, before the model loads.
import type { ModelSpec } from "../../bindings/types.js";
import type { RunConfig } from "../config/index.js";
import type { Dataset } from "../data/dataset.js";
import { promptOf } from "../data/prompts.js";
import type { Tokenizer } from "../prompt/tokenizer.js";
import type { Scorer } from "../rewards/scorer.js";
import { CohortError } from "../shared/errors.js";
import type { Prompt } from "../shared/messages.js";
import { at, type Row } from "../shared/values.js";

export interface PromptRow {
  /** The row's place in its file, from 0. */
  index: number;
  row: Row;
  prompt: Prompt;
  ids: Int32Array;
}

export interface PromptSet {
  /** The rows that are used, and those passed over for their length. */
  length: number;
  skipped: number;
  /** Tokens in the prompt that has the most text. */
  longest: number;
  get(position: number): Promise<PromptRow>;
}

interface Context {
  config: RunConfig;
  tokenizer: Tokenizer;
  scorer: Pick<Scorer, "checkRow">;
  spec: ModelSpec;
}

/** More than the special tokens that any tokenizer adds to a text. */
const SPECIAL_TOKEN_MARGIN = 8;

/** Throws unless the row has a prompt and all that the rewards need. Returns the prompt. */
export function checkRow(config: RunConfig, scorer: Context["scorer"], row: Row, where: string): Prompt {
  const options = { column: config.prompt_column, chat: config.chat, systemPrompt: config.system_prompt ?? undefined };
  const prompt = promptOf(row, options, where);
  scorer.checkRow(row, where);
  return prompt;
}

function readPrompt(
  { config, tokenizer, scorer }: Context,
  row: Row,
  where: string,
): { prompt: Prompt; bytes: number } {
  const prompt = checkRow(config, scorer, row, where);
  try {
    return { prompt, bytes: Buffer.byteLength(tokenizer.renderPrompt(prompt, config.chat_template_kwargs ?? {})) };
  } catch (error) {
    if (error instanceof CohortError) throw new CohortError(error.code, `${where}: ${error.message}`, { cause: error });
    throw error;
  }
}

/** Says why a prompt of `tokens` cannot be used, if it cannot. */
function tooLong({ config, spec }: Context, tokens: number): string | undefined {
  if (tokens >= spec.context) return `leaves no room for a completion in the model's context of ${spec.context}`;
  const limit = config.max_prompt_length ?? Number.POSITIVE_INFINITY;
  return tokens > limit ? `is over --max-prompt-length ${limit}` : undefined;
}

export async function openPromptSet(
  context: Context,
  dataset: Dataset,
  limit: number | null,
  signal?: AbortSignal,
): Promise<PromptSet> {
  const { config, tokenizer, spec } = context;
  const encode = (prompt: Prompt) => tokenizer.encodePrompt(prompt, config.chat_template_kwargs ?? {});
  const usable: number[] = [];
  let skipped = 0;
  let longest: { prompt: Prompt; bytes: number } | undefined;

  for (let index = 0; index < dataset.length && usable.length !== limit; index++) {
    signal?.throwIfAborted();
    const row = await dataset.row(index);
    const where = dataset.locate(index);
    const read = readPrompt(context, row, where);
    // A token covers at least one byte, so most prompts are known to fit without being tokenized.
    const tokens = tooLong(context, read.bytes + SPECIAL_TOKEN_MARGIN) ? (await encode(read.prompt)).length : 0;
    const problem = tooLong(context, tokens);
    if (problem === undefined) {
      usable.push(index);
      if (read.bytes > (longest?.bytes ?? -1)) longest = read;
    } else if (config.overlong_prompts === "skip") {
      skipped++;
    } else {
      const advice = "A prompt is never cut; --overlong-prompts skip leaves such rows out.";
      throw new CohortError("BAD_DATA", `${where}: a prompt of ${tokens} tokens ${problem}. ${advice}`);
    }
  }
  if (!longest) throw new CohortError("BAD_DATA", `${dataset.name}: every prompt is too long (--max-prompt-length).`);

  return {
    length: usable.length,
    skipped,
    longest: (await encode(longest.prompt)).length,
    async get(position) {
      const index = at(usable, position);
      const row = await dataset.row(index);
      const { prompt } = readPrompt(context, row, dataset.locate(index));
      const ids = await encode(prompt);
      if (ids.length > 0 && ids.every((id) => id < spec.vocabulary)) return { index, row, prompt, ids };
      const problem = ids.length > 0 ? `a token beyond the model's vocabulary of ${spec.vocabulary}` : "no tokens";
      throw new CohortError("BAD_DATA", `${dataset.locate(index)}: the prompt has ${problem}.`);
    },
  };
}
