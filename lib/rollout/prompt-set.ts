// The rows of a data file as prompts. Every row is checked once, before the model loads.
import type { ModelSpec } from "../../bindings/types.js";
import type { RunConfig } from "../config/index.js";
import type { Dataset } from "../data/dataset.js";
import { promptOf } from "../data/prompts.js";
import type { Tokenizer } from "../prompt/tokenizer.js";
import type { Scorer } from "../rewards/scorer.js";
import { CohortError, located } from "../shared/errors.js";
import type { Prompt } from "../shared/messages.js";
import { at, type Row } from "../shared/values.js";
import type { Stage } from "./episode.js";
import { openEpisode } from "./opening.js";

export interface PromptRow {
  /** The row's place in its file, from 0. */
  index: number;
  row: Row;
  prompt: Prompt;
  ids: Int32Array;
  /** What the environment starts the row's episodes with. */
  state?: unknown;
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
  stage?: Stage;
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

interface ReadPrompt extends Pick<PromptRow, "prompt" | "state"> {
  bytes: number;
  encode(): Promise<Int32Array>;
}

async function readPrompt({ config, tokenizer, scorer, stage }: Context, row: Row, where: string): Promise<ReadPrompt> {
  if (stage) {
    scorer.checkRow(row, where);
    const { prompt, text, state } = await openEpisode(stage, config, row, where);
    return { prompt, state, bytes: Buffer.byteLength(text), encode: () => tokenizer.encode(text) };
  }
  const [prompt, variables] = [checkRow(config, scorer, row, where), config.chat_template_kwargs ?? {}];
  const text = await located(where, () => tokenizer.renderPrompt(prompt, variables));
  return { prompt, bytes: Buffer.byteLength(text), encode: () => tokenizer.encodePrompt(prompt, variables) };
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
  const { config, spec } = context;
  const usable: number[] = [];
  let skipped = 0;
  let longest: ReadPrompt | undefined;

  for (let index = 0; index < dataset.length && usable.length !== limit; index++) {
    signal?.throwIfAborted();
    const row = await dataset.row(index);
    const where = dataset.locate(index);
    const read = await readPrompt(context, row, where);
    // A token covers at least one byte, so most prompts are known to fit without being tokenized.
    const tokens = tooLong(context, read.bytes + SPECIAL_TOKEN_MARGIN) ? (await read.encode()).length : 0;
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
    longest: (await longest.encode()).length,
    async get(position) {
      const index = at(usable, position);
      const row = await dataset.row(index);
      const { prompt, state, encode } = await readPrompt(context, row, dataset.locate(index));
      const ids = await encode();
      if (ids.length > 0 && ids.every((id) => id < spec.vocabulary)) return { index, row, prompt, ids, state };
      const problem = ids.length > 0 ? `a token beyond the model's vocabulary of ${spec.vocabulary}` : "no tokens";
      throw new CohortError("BAD_DATA", `${dataset.locate(index)}: the prompt has ${problem}.`);
    },
  };
}
