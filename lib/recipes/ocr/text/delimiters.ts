/**
 * Finds the shortest pieces between two marks, given as patterns, from left to right. A mark that is never closed
 * matches to the end and is then dropped: searching again after each such mark would take quadratic time.
 */
export class Delimiters {
  private readonly pattern: RegExp;

  constructor(open: string, close: string, { mayBeEmpty = true } = {}) {
    this.pattern = new RegExp(`${open}(.${mayBeEmpty ? "*" : "+"}?)(?:(${close})|$)`, "gis");
  }

  contentsIn(text: string): string[] {
    return [...text.matchAll(this.pattern)].flatMap(([, content = "", close]) => (close ? [content] : []));
  }

  removedFrom(text: string): string {
    return text.replace(this.pattern, (piece, _content, close) => (close ? "" : piece));
  }
}

/** A pattern for an opening tag whose name starts with `name`, or for the rest of a text that ends within one. */
export const openingTag = (name: string) => `<${name}[^>]*(?:>|$)`;

export const element = (name: string) => new Delimiters(openingTag(name), `</${name}>`);

const equation = (open: string, close: string) => new Delimiters(open, close, { mayBeEmpty: false });

export const EQUATION_MARKS = {
  parentheses: equation(String.raw`\\\(`, String.raw`\\\)`),
  brackets: equation(String.raw`\\\[`, String.raw`\\\]`),
  twoDollars: equation(String.raw`\$\$`, String.raw`\$\$`),
  oneDollar: equation(String.raw`\$`, String.raw`\$`),
};
