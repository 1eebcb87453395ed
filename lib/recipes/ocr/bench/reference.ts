import { join, posix } from "node:path";
import { CohortError } from "../../../index.js";
import { parseFrontMatter } from "../front-matter.js";
import { readText, statOf } from "./files.js";

/** A PDF that is named for the page it was cut from, such as report_page7.pdf, keeps that number. */
function referencePath(bench: string, pdf: string, page: number): string {
  const [stem, suffix = ""] = posix.basename(pdf).replaceAll(".pdf", "").split("_page");
  const number = /^\d+$/.test(suffix) ? BigInt(suffix) : page;
  return join(bench, "claude_original", posix.dirname(pdf), `${stem}_page${number}_pg1_repeat1.md`);
}

/** A page's reference transcription, or null if it has none. */
export async function readReference(bench: string, pdf: string, page: number): Promise<string | null> {
  const path = referencePath(bench, pdf, page);
  if (!(await statOf(path))) return null;
  const text = await readText(path);
  const parsed = parseFrontMatter(text);
  if (parsed.fields) return text;
  throw new CohortError("BAD_DATA", `${path}, line ${parsed.line}: the front matter is not valid: ${parsed.fault}.`);
}
