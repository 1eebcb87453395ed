// The folder that Cohort lies in: a checkout, or a package that npm has installed.
import { existsSync } from "node:fs";
import { join } from "node:path";

/**
 * Only a checkout has what it takes to compile the TypeScript.
 * @param {string} root
 */
export function isCheckout(root) {
  return existsSync(join(root, "tsconfig.json"));
}

/** @param {string} path */
const quoted = (path) => (/^[\w@+./-]+$/.test(path) ? path : `'${path.replaceAll("'", "'\\''")}'`);

/**
 * How to run set-up from the present folder. Not through npx, which would fetch a stranger's `cohort` if ours is absent.
 * @param {string} root
 * @param {string} [flag]
 */
export function setupCommand(root, flag) {
  if (isCheckout(root)) {
    return `npm run setup${process.cwd() === root ? "" : ` --prefix ${quoted(root)}`}${flag ? ` -- ${flag}` : ""}`;
  }
  const words = flag ? `setup ${flag}` : "setup";
  return `cohort ${words} (in full: node ${quoted(join(root, "bin/train.js"))} ${words})`;
}
