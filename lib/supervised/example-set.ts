// The rows of a data file as examples. Every row is tokenized once before the model loads, and only its length is kept.
import type { RunConfig } from "../config/index.js";
import type { Dataset } from "../data/dataset.js";
import { badData } from "../data/errors.js";
import type { ModelShape } from "../model/folder.js";
import type { Tokenizer } from "../prompt/tokenizer.js";
import { at } from "../shared/values.js";
import { type Example, ExampleReader } from "./example.js";
import { packByBestFit } from "./packing.js";

export interface ExampleSet {
  /** What a batch counts: rows, or with `packing` packs of them. */
  length: number;
  rows: number;
  /** Rows that lost their end, and those that were left out because they lost all their loss with it. */
  truncated: number;
  skipped: number;
  /** Tokens in the longest row or pack. */
  longest: number;
  get(position: number): Promise<Example[]>;
}

interface Context {
  config: RunConfig;
  tokenizer: Tokenizer;
  model: Pick<ModelShape, "spec"> & { eosTokens?: readonly number[] };
}

/** The tokenizer has threads of its own. */
const ROWS_AT_ONCE = 64;

export async function openExampleSet(
  { config, tokenizer, model }: Context,
  dataset: Dataset,
  limit: number | null,
  signal?: AbortSignal,
): Promise<ExampleSet> {
  const { context, vocabulary } = model.spec;
  const reader = new ExampleReader(config, tokenizer, tokenizer.eosTokenId ?? model.eosTokens?.[0]);
  const maxLength = Math.min(config.max_length ?? context, context);

  async function read(index: number): Promise<Example & { isTruncated: boolean }> {
    const { tokens, mask } = await reader.read(await dataset.row(index), dataset.locate(index));
    if (tokens.some((id) => id >= vocabulary))
      throw badData(dataset.locate(index), `a token is beyond the model's vocabulary of ${vocabulary}`);
    return {
      tokens: tokens.subarray(0, maxLength),
      mask: mask.subarray(0, maxLength),
      isTruncated: tokens.length > maxLength,
    };
  }

  const [usable, lengths]: [number[], number[]] = [[], []];
  let [truncated, skipped] = [0, 0];
  const count = Math.min(dataset.length, limit ?? dataset.length);
  for (let first = 0; first < count; first += ROWS_AT_ONCE) {
    signal?.throwIfAborted();
    const reading = Array.from({ length: Math.min(ROWS_AT_ONCE, count - first) }, (_, offset) => read(first + offset));
    // In order, so that the row that is named is the first bad one.
    for (const [offset, result] of (await Promise.allSettled(reading)).entries()) {
      if (result.status === "rejected") throw result.reason;
      const { mask, isTruncated } = result.value;
      if (mask.includes(1)) {
        usable.push(first + offset);
        lengths.push(mask.length);
        truncated += Number(isTruncated);
      } else if (config.overlong_prompts === "skip") {
        skipped++;
      } else {
        const bound = maxLength < context ? "--max-length" : "the model's context";
        throw badData(
          dataset.locate(first + offset),
          `none of its first ${maxLength} tokens (${bound}) carries loss. --overlong-prompts skip leaves such rows out`,
        );
      }
    }
  }
  if (usable.length === 0) throw badData(dataset.name, "every prompt is too long (--max-length)");

  const packs = config.packing ? packByBestFit(lengths, maxLength) : undefined;
  return {
    length: packs?.length ?? usable.length,
    rows: usable.length,
    truncated,
    skipped,
    longest: packs ? maxLength : lengths.reduce((a, b) => Math.max(a, b)),
    get: (position) => Promise.all((packs ? at(packs, position) : [position]).map((place) => read(at(usable, place)))),
  };
}
