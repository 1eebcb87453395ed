// The benchmark counts code points and uses Python's character classes, which differ from JavaScript's.

/** A pattern for one character of white space. Unlike \s, it has U+001C to U+001F and U+0085, and not U+FEFF. */
export const SPACE = String.raw`[\t-\r\x1c-\x20\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]`;

const SPACE_RUN = new RegExp(`${SPACE}+`, "g");
// Without the lookbehind, a long run in the middle would take quadratic time.
const SPACE_AT_ENDS = new RegExp(`^${SPACE}+|(?<!${SPACE})${SPACE}+$`, "g");

export const collapseSpaces = (text: string) => text.replace(SPACE_RUN, " ");

export const strip = (text: string) => text.replace(SPACE_AT_ENDS, "");

export const alphanumericsOf = (text: string) => text.replace(/[^\p{L}\p{N}]+/gu, "");

export const hasAlphanumeric = (text: string) => /[\p{L}\p{N}]/u.test(text);

export function codePoints(text: string): Int32Array {
  const points = new Int32Array(text.length);
  let count = 0;
  for (let unit = 0; unit < text.length; unit++) {
    const point = text.codePointAt(unit) ?? 0;
    points[count++] = point;
    if (point > 0xffff) unit++;
  }
  return points.subarray(0, count);
}

export const lengthOf = (text: string) => codePoints(text).length;

// A code point has at most two units, so only that much of a long text is split.
export const firstCharacters = (text: string, count: number) => [...text.slice(0, 2 * count)].slice(0, count).join("");

export const lastCharacters = (text: string, count: number) =>
  count > 0 ? [...text.slice(-2 * count)].slice(-count).join("") : "";

/** Python's order of strings. JavaScript's own compares UTF-16 units. */
export const byCodePoint = (a: string, b: string) => Buffer.compare(Buffer.from(a), Buffer.from(b));
