// Dividing work among ranks. Every rank computes the same division, so none has to be told its share.
import { sum } from "../shared/values.js";

interface Row {
  prompt: ArrayLike<number>;
  tokens: ArrayLike<number>;
}

/** Fills one share after another up to `capacity` tokens. A share pays for each prompt that it holds once. */
function fill<T extends Row>(rows: readonly T[], capacity: number): T[][] {
  const shares: T[][] = [];
  let load = Number.POSITIVE_INFINITY;
  let previous: T | undefined;
  for (const row of rows) {
    load += row.tokens.length + (row.prompt === previous?.prompt ? 0 : row.prompt.length);
    if (load > capacity) {
      shares.push([]);
      load = row.prompt.length + row.tokens.length;
    }
    shares.at(-1)?.push(row);
    previous = row;
  }
  return shares;
}

/** Cuts the rows, group by group, into `ranks` shares whose largest has as few tokens as can be. Some may be empty. */
export function balanceByTokens<T extends Row>(rows: readonly T[], ranks: number): T[][] {
  const groups = new Map<unknown, T[]>(rows.map(({ prompt }) => [prompt, []]));
  for (const row of rows) groups.get(row.prompt)?.push(row);
  const ordered = [...groups.values()].flat();
  let tooSmall = 0;
  let enough = sum(rows.map(({ prompt, tokens }) => prompt.length + tokens.length));
  while (enough - tooSmall > 1) {
    const middle = Math.floor((tooSmall + enough) / 2);
    if (fill(ordered, middle).length <= ranks) enough = middle;
    else tooSmall = middle;
  }
  const shares = fill(ordered, enough);
  return Array.from({ length: ranks }, (_, rank) => shares[rank] ?? []);
}

/** Some members of one group. */
export interface GroupPart {
  group: number;
  firstMember: number;
  size: number;
}

/** What sampler number `index` of `samplers` samples. Groups stay whole unless there are fewer of them than samplers. */
export function partsToSample(groups: number, groupSize: number, samplers: number, index: number): GroupPart[] {
  const parts = Array.from({ length: groups }, (_, group) => ({ group, firstMember: 0, size: groupSize }));
  if (groups >= samplers) return parts.filter(({ group }) => group % samplers === index);
  const boundary = (sampler: number) => Math.ceil((groups * groupSize * sampler) / samplers);
  return parts.flatMap(({ group }) => {
    const firstMember = Math.max(0, boundary(index) - group * groupSize);
    const size = Math.min(groupSize, boundary(index + 1) - group * groupSize) - firstMember;
    return size > 0 ? [{ group, firstMember, size }] : [];
  });
}
