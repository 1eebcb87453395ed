import { inspect } from "node:util";

const MAX_LENGTH = 500;
const SECRET_NAME = /KEY|TOKEN|SECRET|PASSWORD/i;
const MIN_SECRET_LENGTH = 8;

/** Puts the variable's name in place of each key that the environment holds. */
export function withoutKeys(text: string): string {
  let safe = text;
  for (const [name, value = ""] of Object.entries(process.env)) {
    if (SECRET_NAME.test(name) && value.length >= MIN_SECRET_LENGTH) safe = safe.replaceAll(value, `<${name}>`);
  }
  return safe;
}

/** Makes text from users' code fit for a message: one short line, without the environment's keys. */
export function presentable(text: string): string {
  const safe = withoutKeys(text);
  const line = safe.slice(0, MAX_LENGTH).replace(/[\s\p{Cc}]+/gu, " ");
  return safe.length > MAX_LENGTH ? `${line}...` : line.trim();
}

/** Describes whatever was thrown, with its line if the stack passes through the file at `url`. */
export function describeError(error: unknown, url?: string): string {
  if (!(error instanceof Error)) return presentable(inspect(error, { maxStringLength: null }));
  const cause = error.cause instanceof Error ? `: ${error.cause.message}` : "";
  const line = url && /^\d+/.exec(String(error.stack).split(`${url}:`)[1] ?? "")?.[0];
  return presentable(`${error.name}: ${error.message}${cause}`) + (line ? ` (line ${line})` : "");
}
