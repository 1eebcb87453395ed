// Keeps tokens, keys and passwords out of whatever a run writes, prints or sends.
import { existsSync } from "node:fs";
import { isRecord } from "./values.js";

export const HIDDEN = "<secret withheld>";

const SECRET_NAME =
  /(key|key_id|token|secret|passw(or)?d|_pwd|credentials?|auth|authorization|cookie|sig|signature)$|^(secret|password)/i;
const HARMLESS_NAME =
  /(answer|sort|primary|foreign|row|column|prompt|cache|public)[_-]?key$|(eos|bos|pad|unk|sep|stop|start|end|image|video)[_-]?token$|APPLICATION_CREDENTIALS$|_(file|path|dir)$/i;
const HUB_TOKEN = /\bhf_[A-Za-z0-9]{16,}/g;
// These read the marker as one word, so that hiding twice gives what hiding once does.
const URL_LOGIN = new RegExp(String.raw`(://)(?:${HIDDEN}|[^\s/]){1,2000}@`, "g");
// It repeats by runs of characters: a repeat for each character overflows the stack on a huge value.
const URL_PARAMETER = new RegExp(String.raw`([?&])([\w-]{1,60})=(?:[^\s&"']*?${HIDDEN}|[^\s&"']+)+`, "g");

const isSecretName = (name: string) => SECRET_NAME.test(name) && !HARMLESS_NAME.test(name);

/** A short word, a number or the path of a key would be found in innocent text. */
function isTelling(value: string): boolean {
  const isLongEnough = value.length >= (/\d/.test(value) ? 8 : 12);
  return isLongEnough && /[a-z]/i.test(value) && !(value.startsWith("/") && existsSync(value));
}

const fromOptions = new Set<string>();

/** From now on, the keys among these options are hidden in any text, as those of the environment are. */
export function rememberKeysIn(options: unknown, isSecret = false, depth = 0): void {
  if (typeof options === "string" && isSecret && isTelling(options)) fromOptions.add(options);
  if (typeof options !== "object" || options === null || ArrayBuffer.isView(options) || depth > 4) return;
  for (const [name, value] of Object.entries(options)) rememberKeysIn(value, isSecret || isSecretName(name), depth + 1);
}

/** Hides the keys that this process knows, and hub tokens. Make one for many texts: the environment is slow to read. */
export function keyHider(spell = (key: string) => key): (text: string) => string {
  const keys = Object.entries(process.env).flatMap(([name, value = ""]) =>
    isSecretName(name) && isTelling(value) ? [value] : [],
  );
  const longestFirst = [...keys, ...fromOptions].map(spell).sort((a, b) => b.length - a.length);
  return (text) => longestFirst.reduce((rest, key) => rest.replaceAll(key, HIDDEN), text).replace(HUB_TOKEN, HIDDEN);
}

/** Also hides what an address holds of a login or a signature. */
export function withoutSecrets(text: string, hideKeys = keyHider()): string {
  return hideKeys(text)
    .replace(URL_LOGIN, `$1${HIDDEN}@`)
    .replace(URL_PARAMETER, (whole, mark, name) => (isSecretName(name) ? `${mark}${name}=${HIDDEN}` : whole));
}

/** A copy of JSON data that also lacks any value whose name says that it is a secret. */
export function hideSecrets(settings: Record<string, unknown>, hideKeys = keyHider()): Record<string, unknown> {
  function hide(value: unknown): unknown {
    if (typeof value === "string") return withoutSecrets(value, hideKeys);
    if (Array.isArray(value)) return value.map(hide);
    return isRecord(value) ? hideSecrets(value, hideKeys) : value;
  }
  const isSecret = (name: string, value: unknown) =>
    isSecretName(name) &&
    value !== null &&
    typeof value !== "boolean" &&
    (typeof value !== "number" || /passw/i.test(name));
  return Object.fromEntries(
    Object.entries(settings).map(([name, value]) => [name, isSecret(name, value) ? HIDDEN : hide(value)]),
  );
}
