import { SPACE } from "../text/characters.js";
import { Delimiters, element } from "../text/delimiters.js";
import { normalise } from "../text/normalise.js";
import { type Failure, type Output, quoted } from "./output.js";
import type { TestOf } from "./schema.js";

const HEADING_LINE = new RegExp(`(?<![^\\n])#{1,6}${SPACE}+([^\\n]+)`, "g");

const between = (mark: string) => new Delimiters(mark, mark);
const alone = (mark: string) => `(?<!${mark})${mark}(?!${mark})`;

const FINDERS: Record<TestOf<"format">["format"], Pick<Delimiters, "contentsIn">[]> = {
  heading: [{ contentsIn: (text) => [...text.matchAll(HEADING_LINE)].map(([, rest = ""]) => rest) }, element("h[1-6]")],
  bold: [between("[*]{2}"), between("__"), element("b"), element("strong")],
  italic: [between(alone("[*]")), between(alone("_")), element("i"), element("em")],
};

export function checkFormat(test: TestOf<"format">, output: Output): Failure {
  const cased = (text: string) => (test.case_sensitive ? text : text.toLowerCase());
  const wanted = cased(test.text);
  const threshold = output.threshold(wanted, test.max_diffs);
  const pieces = new Set(FINDERS[test.format].flatMap((finder) => finder.contentsIn(output.text)));
  const isFound = [...pieces].some((piece) => output.holds(cased(normalise(piece)), wanted, threshold));
  return isFound ? undefined : `no ${test.format} text has ${quoted(test.text)}`;
}
