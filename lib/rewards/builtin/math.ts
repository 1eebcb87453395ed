// Reduces an answer to a string that is the same for all its spellings.
import { afterThinking, findMarks, type Mark } from "./marks.js";
import { findNumber, undecorated } from "./numbers.js";

/** In "x = 48 + 24 = 72" the answer is 72. */
function rightHandSide(text: string): string {
  return text.slice(text.lastIndexOf("=") + 1);
}

/** Text that is all answer: one number, perhaps with units, or else a formula, which is compared as written. */
function wholeAnswer(content: string): string | undefined {
  const text = rightHandSide(undecorated(content))
    .replace(/\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}/g, " $1 ")
    .replace(/([a-z]{2}|\bm) ?\^\{?[23]\}?/g, "$1");
  const number = findNumber(text, "first");
  if (number) {
    const after = text.slice(number.end);
    const isAlone = !/[\d\\^+π√]/.test(text.slice(0, number.start) + after) && !/^[xyz]\b/.test(after);
    if (isAlone) return number.value;
  }
  return `formula ${text.replace(/\s/g, "")}`;
}

export function markedAnswer({ kind, content }: Mark): string | undefined {
  if (kind !== "sentence") return wholeAnswer(content);
  // A sentence may go on after its answer: "72 clips in 2 months".
  const text = rightHandSide(undecorated(content));
  return wholeAnswer(text.slice(0, text.search(/(?<=\d),? [a-z]{2}|$/i)));
}

/** Words after "the answer is" are often not an answer at all. */
function lastMark(text: string): Mark | undefined {
  return findMarks(text).findLast(({ kind, content }) => kind !== "sentence" || /[\d\\]/.test(content));
}

/** The last marked answer, or with no mark the last number. Only one counts, so listing guesses gains nothing. */
export function finalAnswer(completion: string): string | undefined {
  const reply = afterThinking(completion);
  const mark = lastMark(reply);
  return mark ? markedAnswer(mark) : findNumber(undecorated(reply), "last")?.value;
}

/** A reference is a worked solution, read as a completion is, or the bare answer. */
export function referenceAnswer(reference: string): string | undefined {
  if (lastMark(reference) || /\b[a-z]{2,20} [a-z]{2}/i.test(reference)) return finalAnswer(reference);
  return /[\d\\]/.test(reference) ? wholeAnswer(reference) : undefined;
}
