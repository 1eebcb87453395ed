import { collapseSpaces } from "./characters.js";

/** A text without emphasis marks, line breaks and typographic variants, by the rules of olmOCR-Bench. */
export function normalise(text: string): string {
  const unmarked = text
    .replace(/<br\/?>/g, " ")
    .replace(/\*\*([^\n]*?)\*\*/g, "$1")
    .replace(/__([^\n]*?)__/g, "$1")
    .replace(/<\/?b>/g, "")
    .replace(/<\/?i>/g, "")
    .replace(/(\*\*|__)([^\n]*?)\1/g, "$2")
    .replace(/([*_])([^\n]*?)\1/g, "$2");
  return collapseSpaces(unmarked)
    .normalize("NFC")
    .replace(/[\u2018-\u201a]/g, "'")
    .replace(/[\u201c-\u201e]/g, '"')
    .replace(/[\u2011-\u2014\u2212]/g, "-")
    .replaceAll("\uff3f", "_")
    .replaceAll("\u00b5", "\u03bc");
}
