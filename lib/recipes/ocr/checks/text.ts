// The tests of type present, absent and order.
import { firstCharacters, hasAlphanumeric, lastCharacters } from "../text/characters.js";
import { nearMatches } from "../text/near-matches.js";
import { type Failure, type Output, quoted } from "./output.js";
import type { TestOf } from "./schema.js";

function isFound(test: TestOf<"present" | "absent">, output: Output): boolean {
  const cased = (text: string) => (test.case_sensitive ? text : text.toLowerCase());
  const [wanted, whole] = [cased(test.text), cased(output.normalised())];
  const { first_n, last_n } = test;
  const searched = first_n || last_n ? firstCharacters(whole, first_n) + lastCharacters(whole, last_n) : whole;
  return output.holds(searched, wanted, output.threshold(wanted, test.max_diffs));
}

export function checkPresence(test: TestOf<"present" | "absent">, output: Output, isBlankPage: boolean): Failure {
  if (test.type === "present") return isFound(test, output) ? undefined : `${quoted(test.text)} was not found`;
  if (output.isStrict && !isBlankPage && !hasAlphanumeric(output.text)) return "the output has no text";
  return isFound(test, output) ? `${quoted(test.text)} was found` : undefined;
}

export function checkOrder({ before, after, max_diffs }: TestOf<"order">, output: Output): Failure {
  const first = nearMatches(before, output.normalised(), max_diffs).at(0);
  if (!first) return `${quoted(before)} was not found`;
  const last = nearMatches(after, output.normalised(), max_diffs).at(-1);
  if (!last) return `${quoted(after)} was not found`;
  return first.start < last.start ? undefined : `${quoted(before)} does not come before ${quoted(after)}`;
}
