// Finds where a text marks an answer. A mark is looked for only up to the next of its kind, which keeps this linear.

export interface Mark {
  kind: "boxed" | "tag" | "hashes" | "sentence";
  content: string;
  start: number;
  end: number;
}

interface MarkSyntax {
  kind: Mark["kind"];
  opening: RegExp;
  /** Where the content ends in the text after the opening, or -1 if this is no mark. */
  contentEnd(rest: string): number;
  closingLength: number;
}

function closingBrace(rest: string): number {
  let depth = 1;
  for (let index = 0; index < rest.length; index++) {
    if (rest[index] === "\\") index++;
    else if (rest[index] === "{") depth++;
    else if (rest[index] === "}" && --depth === 0) return index;
  }
  return -1;
}

function endOfNumberLine(rest: string): number {
  const end = rest.search(/\n|$/);
  const line = rest.slice(0, end).trim();
  // "#### Step 1" and "#### 1. Add them" are Markdown headings.
  return /^[-−+\\\p{Sc}*.]{0,4}(?:\d|[dt]?frac)/u.test(line) && !/^\**\d+[.):]\s+\S/.test(line) ? end : -1;
}

const SYNTAXES: MarkSyntax[] = [
  { kind: "boxed", opening: /\\boxed ?\{/g, contentEnd: closingBrace, closingLength: 1 },
  { kind: "tag", opening: /<answer>/g, contentEnd: (rest) => rest.indexOf("</answer>"), closingLength: 9 },
  { kind: "hashes", opening: /####(?!#)/g, contentEnd: endOfNumberLine, closingLength: 0 },
  {
    kind: "sentence",
    opening: /\b(?:the (?:final |correct )?answer is\b|final answer\*{0,2}:)[:*\s]{0,20}/gi,
    contentEnd: (rest) => rest.search(/[.!?](?:\s|$)|<\/answer>|\n|$/),
    closingLength: 0,
  },
];

function marksOf(text: string, { kind, opening, contentEnd, closingLength }: MarkSyntax): Mark[] {
  const openings = [...text.matchAll(opening)];
  return openings.flatMap((match, index) => {
    const from = match.index + match[0].length;
    const rest = text.slice(from, openings[index + 1]?.index);
    const length = contentEnd(rest);
    const content = rest.slice(0, Math.max(length, 0)).trim();
    if (!/[\p{L}\p{N}]/u.test(content)) return [];
    return [{ kind, content, start: match.index, end: from + length + closingLength }];
  });
}

/** The marks in order. One inside another, as in "The answer is \boxed{7}.", counts once, as the inner one. */
export function findMarks(text: string): Mark[] {
  const marks: Mark[] = [];
  for (const mark of SYNTAXES.flatMap((syntax) => marksOf(text, syntax)).sort((a, b) => a.start - b.start)) {
    const outer = marks.at(-1);
    if (outer && mark.start < outer.end && mark.kind !== outer.kind) {
      marks[marks.length - 1] = { ...mark, end: outer.kind === "sentence" ? mark.end : Math.max(mark.end, outer.end) };
    } else {
      marks.push(mark);
    }
  }
  return marks;
}

/** The text after the last </think>. Thinking that is never closed has no reply. */
export function afterThinking(text: string): string {
  const reply = text.split("</think>").at(-1) ?? "";
  return reply.includes("<think>") ? "" : reply;
}
