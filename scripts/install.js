// npm's `install` hook: sets up an installed package. A checkout waits for `npm run setup`, which itself runs `npm ci`.
import { dirname } from "node:path";
import { fileURLToPath } from "node:url";
import { setUp } from "./setup/main.js";
import { isCheckout } from "./setup/package-root.js";
import { say } from "./setup/programs.js";

const root = dirname(dirname(fileURLToPath(import.meta.url)));

if (!isCheckout(root)) {
  process.exitCode = await setUp(root, []);
  if (process.exitCode !== 0) {
    say(
      "npm now removes Cohort. Mend this and install again, or install with --ignore-scripts and later run: cohort setup",
    );
  }
}
