// RapidFuzz's `ratio` and `partial_ratio`, from 0 to 1.
import { codePoints } from "./characters.js";
import { SubsequenceMatcher } from "./subsequence.js";

/** The detour through a percentage changes the last bit, and the benchmark's verdicts depend on that bit. */
function similarity(common: number, totalLength: number): number {
  return totalLength === 0 ? 1 : ((1 - (totalLength - 2 * common) / totalLength) * 100) / 100;
}

function shorterFirst(a: string, b: string): [Int32Array, Int32Array] {
  const [first, second] = [codePoints(a), codePoints(b)];
  return first.length <= second.length ? [first, second] : [second, first];
}

/** Twice the longest common subsequence, over both lengths. A score below `floor` may be given as 0, which is faster. */
export function ratio(a: string, b: string, floor = 0): number {
  const [shorter, longer] = shorterFirst(a, b);
  const total = shorter.length + longer.length;
  if (similarity(shorter.length, total) < floor) return 0;
  return similarity(new SubsequenceMatcher(shorter).commonLength(longer), total);
}

function bestWindow(needle: Int32Array, text: Int32Array, floor: number): number {
  const size = needle.length;
  if (size === 0) return text.length === 0 ? 1 : 0;
  const matcher = new SubsequenceMatcher(needle);
  let best = 0;

  let wanted = Math.floor(floor * size);
  for (let start = 0; start + size <= text.length && wanted <= size; ) {
    const common = matcher.commonLength(text, start, start + size);
    if (common >= wanted) {
      best = similarity(common, 2 * size);
      wanted = common + 1;
    }
    // Moving the window by one gains at most one character, so the windows in between cannot have enough.
    start += wanted - common;
  }

  for (let length = Math.min(size - 1, text.length); length > 0; length--) {
    if (similarity(length, size + length) < Math.max(best, floor)) break;
    const common = Math.max(matcher.commonLength(text, 0, length), matcher.commonLength(text, text.length - length));
    best = Math.max(best, similarity(common, size + length));
  }
  return best;
}

/** The best `ratio` of `needle` to a window of its length in `text`, or to a shorter start or end of `text`. */
export function needleRatio(needle: string, text: string, floor = 0): number {
  return bestWindow(codePoints(needle), codePoints(text), floor);
}

/** `needleRatio` with the shorter string as the needle, and both ways if they are equally long. */
export function partialRatio(a: string, b: string, floor = 0): number {
  const [shorter, longer] = shorterFirst(a, b);
  const best = bestWindow(shorter, longer, floor);
  return shorter.length === longer.length ? Math.max(best, bestWindow(longer, shorter, floor)) : best;
}
