// Rows as objects, to and from the engine's flat arrays.
import {
  type Batch,
  type BatchLoss,
  type LossTargets,
  ROW_STATISTICS,
  type Routes,
  type TokenScores,
  type Visuals,
} from "../../bindings/types.js";
import { at, sum } from "../common/values.js";
import type { PromptPictures } from "../data/media/picture-reader.js";

/**
 * Rows that hold the very same `prompt` array are a group, which the engine keeps in one micro-batch if it can. A
 * row with routes takes them again.
 */
export interface TokenRow extends Routes {
  prompt: Int32Array;
  tokens: Int32Array;
  /** 0 for a token that is attended to but not scored. Without it, all are scored. */
  mask?: Uint8Array;
  pictures?: Pick<PromptPictures, "load">;
  /** The rank that sampled the row, which may still hold its activations. */
  sampledBy?: number;
  /** In place of `prompt`, `pictures` and the routes: each has the next `length` tokens. Equal prompts have equal keys. */
  branches?: ({ key: string; prompt: Int32Array; visuals?: Visuals; length: number } & Routes)[];
}

/** The entries of a per-token array that belong to scored tokens. */
export function scoredOf(values: ArrayLike<number>, { mask }: Pick<TokenRow, "mask">): number[] {
  return Array.from(values).filter((_, token) => mask?.[token] !== 0);
}

/** The inverse of `scoredOf`, with 0 for the other tokens. */
export function overTokens(
  scored: readonly number[],
  { tokens, mask }: Pick<TokenRow, "tokens" | "mask">,
): Float32Array {
  let next = 0;
  return Float32Array.from(tokens, (_, token) => (mask?.[token] === 0 ? 0 : at(scored, next++)));
}

export function scoredLength({ tokens, mask }: Pick<TokenRow, "tokens" | "mask">): number {
  return mask ? sum(mask) : tokens.length;
}

/** A per-token field is given for every row of a batch or for none. */
export interface TrainingRow extends TokenRow {
  advantage: number;
  /** Multiplies the loss of each token. */
  weight: number;
  /** Log-probs under the weights of the step that first used the row, if those are not the current ones. */
  old?: Float32Array;
  reference?: Float32Array;
  /** As the sampler reported them, for the correction. */
  sampler?: Float32Array;
  /** Multiplies each token's surrogate, but not its KL term. */
  surrogateScales?: Float32Array;
  /** The loss falls by this times each token's entropy. */
  entropyWeights?: Float32Array;
  /** In place of `advantage`. */
  tokenAdvantages?: Float32Array;
  /** For the value loss. */
  oldValues?: Float32Array;
  valueTargets?: Float32Array;
  /** Rows with the same number here share a balancing loss, which gives them a weight for each expert. */
  microBatch?: number;
  balancing?: Float32Array;
}

/** Sums over a row's tokens. */
export type RowStatistics = Record<(typeof ROW_STATISTICS)[number], number>;

export interface RowLoss {
  statistics: RowStatistics;
  logprobs: Float32Array;
  /** Empty without a value loss. */
  values: Float32Array;
}

function offsetsOf(arrays: readonly ArrayLike<number>[]): Int32Array {
  const offsets = new Int32Array(arrays.length + 1);
  for (const [index, { length }] of arrays.entries()) offsets[index + 1] = at(offsets, index) + length;
  return offsets;
}

export function concatenate<T extends Int32Array | Float32Array | Uint8Array>(
  arrays: readonly T[],
  Type: new (length: number) => T,
): T {
  const offsets = offsetsOf(arrays);
  const joined = new Type(at(offsets, arrays.length));
  for (const [index, array] of arrays.entries()) joined.set(array, offsets[index]);
  return joined;
}

export async function packRows(rows: readonly TokenRow[], withRoutes = true): Promise<Batch> {
  const routesOf = new Map(
    rows.toReversed().flatMap(({ prompt, promptRoutes }) => (promptRoutes ? [[prompt, promptRoutes]] : [])),
  );
  const picturesOf = new Map(rows.map(({ prompt, pictures }) => [prompt, pictures]));
  const prompts = [...picturesOf.keys()];
  const indexOf = new Map(prompts.map((prompt, index) => [prompt, index]));
  const completions = rows.map(({ tokens }) => tokens);
  return {
    promptTokens: concatenate(prompts, Int32Array),
    promptOffsets: offsetsOf(prompts),
    tokens: concatenate(completions, Int32Array),
    offsets: offsetsOf(completions),
    promptOfRow: Int32Array.from(rows, ({ prompt }) => indexOf.get(prompt) ?? -1),
    visuals: await Promise.all([...picturesOf.values()].map((pictures) => pictures?.load())),
    ...(withRoutes &&
      rows.some(({ routes, promptRoutes }) => routes ?? promptRoutes) && {
        promptRoutes: prompts.map((prompt) => routesOf.get(prompt)),
        routes: rows.map(({ routes }) => routes),
      }),
    mask: rows.some(({ mask }) => mask)
      ? concatenate(
          rows.map(({ tokens, mask }) => mask ?? new Uint8Array(tokens.length).fill(1)),
          Uint8Array,
        )
      : undefined,
  };
}

export function packTargets(rows: readonly TrainingRow[], dropoutSeed: number): LossTargets {
  const perToken = (field: Exclude<keyof LossTargets, "advantages" | "weights" | "dropoutSeed">) =>
    concatenate(
      rows.flatMap((row) => row[field] ?? []),
      Float32Array,
    );
  return {
    advantages: Float32Array.from(rows, ({ advantage }) => advantage),
    weights: Float32Array.from(rows, ({ weight }) => weight),
    old: perToken("old"),
    reference: perToken("reference"),
    sampler: perToken("sampler"),
    surrogateScales: perToken("surrogateScales"),
    entropyWeights: perToken("entropyWeights"),
    tokenAdvantages: perToken("tokenAdvantages"),
    oldValues: perToken("oldValues"),
    valueTargets: perToken("valueTargets"),
    balancing: perToken("balancing"),
    dropoutSeed,
  };
}

export function byRow(perToken: Float32Array, offsets: Int32Array): Float32Array[] {
  return Array.from(offsets.subarray(1), (end, row) => perToken.slice(offsets[row], end));
}

export function unpackScores({ logprobs, entropies, values }: TokenScores, offsets: Int32Array): TokenScores[] {
  return Array.from(offsets.subarray(1), (end, row) => ({
    logprobs: logprobs.slice(offsets[row], end),
    entropies: entropies.slice(offsets[row], end),
    ...(values && { values: values.slice(offsets[row], end) }),
  }));
}

export function rowStatistics(read: (column: number) => number): RowStatistics {
  const statistics = {} as RowStatistics;
  for (const [column, name] of ROW_STATISTICS.entries()) statistics[name] = read(column);
  return statistics;
}

export function unpackLosses({ statistics, logprobs, values }: BatchLoss, offsets: Int32Array): RowLoss[] {
  return Array.from(offsets.subarray(1), (end, row) => ({
    statistics: rowStatistics((column) => at(statistics, row * ROW_STATISTICS.length + column)),
    logprobs: logprobs.slice(offsets[row], end),
    values: values.slice(offsets[row], end),
  }));
}
