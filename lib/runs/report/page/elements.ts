/// <reference lib="dom" />
/// <reference lib="dom.iterable" />
// The page's only way to make elements. A string always becomes a text node, and never markup.

type Child = Node | string | false | undefined;

const COLOURS = ["#2f6fed", "#e8710a", "#1a9e6a", "#d6408f", "#8a5cf0", "#0e9fb8", "#b3920b", "#d6453d"];

export function element<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  className: string,
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter((child) => child !== false && child !== undefined));
  return made;
}

export const tableRow = (tag: "th" | "td", cells: readonly Child[], className = "") =>
  element("tr", className, ...cells.map((cell) => element(tag, "", cell)));
export const table = (header: readonly string[], rows: readonly HTMLElement[]) =>
  element("div", "card scrolls", element("table", "", tableRow("th", header), ...rows));

export function control(type: string, label: string, more: Record<string, string | boolean> = {}): HTMLInputElement {
  const input = element("input", "");
  Object.assign(input, { type, ariaLabel: label, ...more });
  return input;
}

export function menu(label: string, choices: readonly { name: string }[]): HTMLSelectElement {
  return Object.assign(element("select", "", ...choices.map(({ name }) => new Option(name))), { ariaLabel: label });
}

export function coloured(colour: string, text: string): HTMLElement {
  const made = element("span", "", text);
  made.style.color = colour;
  return made;
}

export const colourOf = (run: number) => COLOURS[run % COLOURS.length] ?? "";

export function figure(value: number | null | undefined): string {
  if (value === null || value === undefined || Number.isNaN(value)) return "–";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e12)) return value.toExponential(1);
  return value.toLocaleString("en", { maximumSignificantDigits: 3, notation: size >= 1e4 ? "compact" : "standard" });
}

/** The reader's choices are kept in the URL's fragment, so that they survive a reload. */
export const remembered = {
  get: (name: string) => new URLSearchParams(location.hash.slice(1)).get(name),
  set(name: string, value: string | number | boolean): void {
    const all = new URLSearchParams(location.hash.slice(1));
    all.set(name, String(value));
    location.replace(`#${all}`);
  },
};
