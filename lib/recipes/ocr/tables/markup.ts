// HTML as Python's html.parser and BeautifulSoup read it. An HTML5 parser would repair tables that the benchmark fails.
import { loadScoringPackage } from "../scoring-package.js";

/** Told of each element as it opens. What it gives back is called when that element closes. */
export interface MarkupReader {
  open(name: string, attributes: ReadonlyMap<string, string>): (() => void) | undefined;
  text(text: string): void;
}

const WITHOUT_CONTENT = new Set(
  "area base br col embed hr img input link meta param source track wbr basefont bgsound frame keygen".split(" "),
);

/** Nothing closes by itself. An end tag closes the latest element of its name and all within it, or else nothing. */
export async function readMarkup(html: string, reader: MarkupReader): Promise<void> {
  const { Tokenizer } = await loadScoringPackage("htmlparser2", () => import("htmlparser2"));
  const stack: { name: string; onClose?: () => void }[] = [];
  const openCounts = new Map<string, number>();
  let tag = { name: "", attributes: new Map<string, string>() };
  let attribute = { name: "", value: "" };

  function closeLatest(): string | undefined {
    const latest = stack.pop();
    if (latest) openCounts.set(latest.name, (openCounts.get(latest.name) ?? 0) - 1);
    latest?.onClose?.();
    return latest?.name;
  }
  function open(closesAtOnce: boolean): void {
    stack.push({ name: tag.name, onClose: reader.open(tag.name, tag.attributes) });
    openCounts.set(tag.name, (openCounts.get(tag.name) ?? 0) + 1);
    if (closesAtOnce) closeLatest();
  }
  const nameAt = (start: number, end: number) => html.slice(start, end).toLowerCase();
  const ignore = () => {};

  const tokenizer = new Tokenizer(
    { recognizeSelfClosing: true },
    {
      onopentagname(start, end) {
        tag = { name: nameAt(start, end), attributes: new Map() };
      },
      onattribname(start, end) {
        attribute = { name: nameAt(start, end), value: "" };
      },
      onattribdata(start, end) {
        attribute.value += html.slice(start, end);
      },
      onattribentity(point) {
        attribute.value += String.fromCodePoint(point);
      },
      onattribend: () => tag.attributes.set(attribute.name, attribute.value),
      onopentagend: () => open(WITHOUT_CONTENT.has(tag.name)),
      onselfclosingtag: () => open(true),
      onclosetag(start, end) {
        const name = nameAt(start, end);
        if (openCounts.get(name)) while (closeLatest() !== name);
      },
      ontext: (start, end) => reader.text(html.slice(start, end)),
      ontextentity: (point) => reader.text(String.fromCodePoint(point)),
      oncdata: ignore,
      oncomment: ignore,
      ondeclaration: ignore,
      onprocessinginstruction: ignore,
      onend: ignore,
    },
  );
  tokenizer.write(html);
  tokenizer.end();
  while (stack.length > 0) closeLatest();
}
