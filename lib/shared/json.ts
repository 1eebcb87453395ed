// JSON as data files hold it.
const mayNeedRewriting = /[:,[]\s*-?(\d{16}|NaN|Infinity)/;
const stringOrNumber = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*|NaN|Infinity/g;

function rewrite(token: string): string {
  if (token === "NaN") return "null";
  if (token === "Infinity") return "1e999";
  return /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token)) ? `"${token}"` : token;
}

/** Integers that a double would round become text, and the two words that Python's json module writes are read. */
export function parseDataJson(text: string): unknown {
  return JSON.parse(mayNeedRewriting.test(text) ? text.replace(stringOrNumber, rewrite) : text);
}

const MAX_CONTAINERS = 4_000_000;

/** For a file that is parsed whole. An empty list takes twenty times as much memory as it does text. */
export function checkJsonSize(text: string): void {
  const opening = /[[{]/g;
  for (let count = 0; opening.test(text); ) {
    if (++count > MAX_CONTAINERS) throw new Error(`it has more than ${MAX_CONTAINERS / 1e6} million lists and objects`);
  }
}
