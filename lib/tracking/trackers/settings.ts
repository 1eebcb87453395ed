// A run's options as they leave the machine.
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { isRecord } from "../../shared/values.js";
import { withoutKeys } from "../../workers/describe-error.js";

const HIDDEN = "***";
const SECRET_NAME = /(key|token|secret|passw(or)?d|pwd|credentials?|auth|authorization|cookie)$|^(secret|password)/i;

/** Hides what an address holds before its host and after its path. */
export function withoutPasswords(text: string): string {
  return text.replace(/(:\/\/)[^\s/]*@/g, `$1${HIDDEN}@`).replace(/(:\/\/[^\s?]{0,2000}\?)[^\s"']+/g, `$1${HIDDEN}`);
}

function withoutSecrets(value: unknown): unknown {
  if (typeof value === "string") return withoutPasswords(withoutKeys(value)).replace(/hf_[A-Za-z0-9]{16,}/g, HIDDEN);
  if (Array.isArray(value)) return value.map(withoutSecrets);
  return isRecord(value) ? hideSecrets(value) : value;
}

export function hideSecrets(settings: Record<string, unknown>): Record<string, unknown> {
  const isSecret = (name: string, value: unknown) =>
    SECRET_NAME.test(name) && value !== null && typeof value !== "boolean";
  return Object.fromEntries(
    Object.entries(settings).map(([name, value]) => [name, isSecret(name, value) ? HIDDEN : withoutSecrets(value)]),
  );
}

/** From the file, which has a recipe's own options too. */
export async function readSettings(outputDir: string): Promise<Record<string, unknown>> {
  const { format_version: _, ...settings } = JSON.parse(await readFile(join(outputDir, "run_config.json"), "utf8"));
  return hideSecrets(settings);
}
