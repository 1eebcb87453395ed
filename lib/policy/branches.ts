// A rollout whose history forked is still one row, with one advantage and one weight. Its per-token arrays are those of
// its branches, end to end. Only here, on the way to the engine and back, is each branch a row of its own.

import type { LossSettings, TokenScores, Visuals } from "../../bindings/types.js";
import { at, sum } from "../common/values.js";
import { concatenate, type RowLoss, rowStatistics, scoredLength, type TokenRow, type TrainingRow } from "./batch.js";

/** It is plain data, since it crosses between ranks and waits in checkpoints. */
export type Branch = NonNullable<TokenRow["branches"]>[number];

/** Equal prompts become one array, which the engine keeps together. */
function promptSharer(): (branch: Branch) => Pick<TokenRow, "prompt" | "pictures"> {
  const known = new Map<string, Pick<TokenRow, "prompt" | "pictures">>();
  const picturesOf = (visuals: Visuals | undefined) => visuals && { load: async () => visuals };
  return ({ key, prompt, visuals }) => {
    const shared = known.get(key) ?? { prompt, pictures: picturesOf(visuals) };
    known.set(key, shared);
    return shared;
  };
}

/** Runs `work` on rows without branches, and joins the results of each row that had some. */
export async function overBranches<Row extends TokenRow, Result>(
  rows: readonly Row[],
  work: (rows: readonly Row[]) => Promise<Result[]>,
  join: (results: Result[]) => Result,
  adjust: (branch: Row, whole: Row) => Row = (branch) => branch,
): Promise<Result[]> {
  if (!rows.some(({ branches }) => branches)) return work(rows);
  const share = promptSharer();
  const parts = rows.map((row) => {
    let end = 0;
    const split = row.branches?.map((branch): Row => {
      end += branch.length;
      const cut = (value: unknown) =>
        ArrayBuffer.isView(value) ? (value as Float32Array).subarray(end - branch.length, end) : value;
      const perToken = Object.fromEntries(Object.entries(row).map(([name, value]) => [name, cut(value)]));
      const { routes, promptRoutes } = branch;
      return adjust({ ...row, ...perToken, ...share(branch), routes, promptRoutes, branches: undefined }, row);
    });
    return split ?? [row];
  });
  const results = await work(parts.flat());
  return parts.map(({ length }) => join(results.splice(0, length)));
}

export const joinFloats = (parts: readonly Float32Array[]) => concatenate(parts, Float32Array);

export function joinScores(parts: readonly TokenScores[]): TokenScores {
  const values = parts.map((part) => part.values ?? new Float32Array(part.logprobs.length));
  return {
    logprobs: joinFloats(parts.map(({ logprobs }) => logprobs)),
    entropies: joinFloats(parts.map(({ entropies }) => entropies)),
    ...(parts.some((part) => part.values) && { values: joinFloats(values) }),
  };
}

export function joinLosses(parts: readonly RowLoss[]): RowLoss {
  return {
    statistics: rowStatistics((column) => sum(parts.map(({ statistics }) => at(Object.values(statistics), column)))),
    logprobs: joinFloats(parts.map(({ logprobs }) => logprobs)),
    values: joinFloats(parts.map(({ values }) => values)),
  };
}

/** Where a row's ratio is a sum, the engine counts the row's loss once for each token, and a branch has fewer. */
export function branchWeigher({ ratioLevel }: LossSettings) {
  return (branch: TrainingRow, whole: TrainingRow): TrainingRow =>
    ratioLevel === "rowSum"
      ? { ...branch, weight: (whole.weight * scoredLength(whole)) / scoredLength(branch) }
      : branch;
}
