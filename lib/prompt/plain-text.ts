// Keeps text from outside, such as a tool's result, from turning into special tokens.
import { randomBytes } from "node:crypto";

/** Nothing is encoded across it. It is plain letters, so that it passes through any template, and cannot be guessed. */
const SEAM = `seam${randomBytes(12).toString("hex")}`;

/** Gives a function that puts a seam inside each occurrence of one of `addedTokens`. */
export function seamMaker(addedTokens: Iterable<string>): (text: string) => string {
  const escaped = (text: string) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const starts = [...addedTokens]
    .map((token) => [...token.trim()])
    .filter((characters) => characters.length > 1)
    .map(([first = "", ...rest]) => `${escaped(first)}(?=${escaped(rest.join(""))})`);
  const pattern = new RegExp(starts.join("|") || "(?!)", "g");
  return (text) => text.replace(pattern, (first) => first + SEAM);
}

export const splitAtSeams = (text: string) => text.split(SEAM);
