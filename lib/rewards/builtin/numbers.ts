// Reads numbers as exact fractions in lowest terms, so that equal numbers are equal strings.

/** Arithmetic on big integers is not linear in their length. */
const MAX_NUMBER_LENGTH = 400;

const DECIMAL = String.raw`(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![.\w])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?`;
const NUMBER = new RegExp(
  // A hyphen after a word or an operand is not a sign.
  String.raw`(?<minus>(?<![\w)\]}-])-)?(?:` +
    String.raw`(?:(?<whole>\d{1,9}) ?)?\\frac\{(?<top>-?[\d.,]{1,200})\}\{(?<bottom>-?[\d.,]{1,200})\}|` +
    String.raw`(?:(?<mixed>\d{1,9}) (?=\d{1,9}/\d))?(?<over>${DECIMAL})(?: ?/ ?(?<under>${DECIMAL}))?)`,
  "g",
);

export interface FoundNumber {
  /** Undefined for a division by zero or a number that is too long. */
  value: string | undefined;
  start: number;
  end: number;
}

/** Drops what only decorates a number: currency and percent signs, LaTeX spacing, bold, GSM8K's <<sums>>. */
export function undecorated(text: string): string {
  return text
    .replace(/<<[^<>]{0,100}>>/g, "")
    .replace(/\\?[\p{Sc}%]|\\[,!()[\]]|\\(?:left|right|displaystyle)\b|\*\*|\^\{?\\circ\}?|°/gu, "")
    .replace(/\\[ ;:]/g, " ")
    .replaceAll("{,}", ",")
    .replaceAll("−", "-")
    .replace(/\\[dt]frac/g, "\\frac")
    .replace(/\\frac ?(\d)(\d)/g, "\\frac{$1}{$2}");
}

function toFraction(decimal: string): [bigint, bigint] {
  const parts = /^(-?)(?=\.?\d)(\d*)\.?(\d*)(?:e(.+))?$/i.exec(decimal.replaceAll(",", ""));
  if (!parts) return [0n, 0n];
  const [, sign, integer, fraction = "", exponent = "0"] = parts;
  const digits = BigInt(`${sign}${integer}${fraction}`);
  const shift = BigInt(Number(exponent) - fraction.length);
  return shift < 0n ? [digits, 10n ** -shift] : [digits * 10n ** shift, 1n];
}

function lowestTerms(numerator: bigint, denominator: bigint): string {
  let [divisor, rest] = [numerator, denominator];
  while (rest !== 0n) [divisor, rest] = [rest, divisor % rest];
  if (denominator / divisor < 0n) divisor = -divisor;
  return `${numerator / divisor}/${denominator / divisor}`;
}

function exactValue(match: RegExpExecArray): string | undefined {
  if (match[0].length > MAX_NUMBER_LENGTH) return undefined;
  const { minus, whole, mixed, top, bottom, over, under } = match.groups ?? {};
  const [a, b] = toFraction(top ?? over ?? "");
  const [c, d] = toFraction(bottom ?? under ?? "1");
  const denominator = b * c;
  if (denominator === 0n) return undefined;
  const numerator = a * d + BigInt(whole ?? mixed ?? 0) * denominator;
  return lowestTerms(minus ? -numerator : numerator, denominator);
}

/** The first or last number in undecorated text. */
export function findNumber(text: string, which: "first" | "last"): FoundNumber | undefined {
  let found: RegExpExecArray | undefined;
  for (const match of text.matchAll(NUMBER)) {
    found = match;
    if (which === "first") break;
  }
  return found && { value: exactValue(found), start: found.index, end: found.index + found[0].length };
}
