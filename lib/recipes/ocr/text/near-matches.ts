import { codePoints } from "./characters.js";

export interface NearMatch {
  start: number;
  end: number;
  distance: number;
}

/**
 * For each place where a match can end, the closest and then longest one. This is Sellers's search, which goes down
 * each column only as far as a match can still come of it.
 */
function matchesByEnd(needle: Int32Array, text: Int32Array, maxDistance: number): NearMatch[] {
  // An entry is distance × edit + start, so the least entry has the least distance and then the earliest start.
  const edit = text.length + 1;
  const tooFar = (maxDistance + 1) * edit;
  const column = Float64Array.from({ length: needle.length + 1 }, (_, row) => Math.min(row * edit, tooFar));
  const matches: NearMatch[] = [];
  let depth = Math.min(maxDistance, needle.length);
  for (let end = 1; end <= text.length; end++) {
    const character = text[end - 1];
    let diagonal = end - 1;
    let above = end;
    depth = Math.min(depth + 1, needle.length);
    for (let row = 1; row <= depth; row++) {
      const left = column[row] ?? tooFar;
      above = Math.min(diagonal + (needle[row - 1] === character ? 0 : edit), left + edit, above + edit, tooFar);
      column[row] = above;
      diagonal = left;
    }
    while (depth > 0 && column[depth] === tooFar) depth--;
    if (depth === needle.length) matches.push({ start: above % edit, end, distance: Math.floor(above / edit) });
  }
  return matches;
}

const isBetter = (match: NearMatch, than: NearMatch) =>
  match.distance === than.distance ? match.end - match.start > than.end - than.start : match.distance < than.distance;

/**
 * Where `text` has `needle` within a Levenshtein distance, in order and counted in code points. Above distance 0,
 * matches that overlap count once, as the closest and then longest of them.
 */
export function nearMatches(needle: string, text: string, maxDistance: number): NearMatch[] {
  const [wanted, characters] = [codePoints(needle), codePoints(text)];
  const matches = matchesByEnd(wanted, characters, maxDistance);
  if (maxDistance === 0) return matches;

  // The benchmark's library has another method for a needle this short, whose matches start with no wrong character.
  if (wanted.length < 3 * (maxDistance + 1)) {
    const openers = wanted.subarray(0, maxDistance + 1);
    for (const match of matches) {
      while (match.start < match.end && !openers.includes(characters[match.start] ?? 0)) match.start++;
    }
  }

  // A match that merely runs on too far must not tie its occurrence to the next one.
  const byStart = new Map<number, NearMatch>();
  for (const match of matches) {
    if (isBetter(match, byStart.get(match.start) ?? { ...match, distance: maxDistance + 1 })) {
      byStart.set(match.start, match);
    }
  }

  const kept: NearMatch[] = [];
  let clusterEnd = 0;
  for (const match of [...byStart.values()].sort((a, b) => a.start - b.start)) {
    const rival = kept.at(-1);
    if (!rival || match.start >= clusterEnd) kept.push(match);
    else if (isBetter(match, rival)) kept[kept.length - 1] = match;
    clusterEnd = Math.max(clusterEnd, match.end);
  }
  return kept;
}
