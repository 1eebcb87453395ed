#!/usr/bin/env node
import { existsSync } from "node:fs";
import { dirname } from "node:path";
import { fileURLToPath } from "node:url";

const root = dirname(dirname(fileURLToPath(import.meta.url)));
const args = process.argv.slice(2);
const command = new URL("../dist/lib/cli/main.js", import.meta.url);

// Set-up has to work while nothing else does, so it does not go through the compiled command.
if (args[0] === "setup") {
  const { setUp } = await import("../scripts/setup/main.js");
  process.exitCode = await setUp(root, args.slice(1));
} else if (existsSync(command)) {
  const { main } = await import(command.href);
  process.exitCode = await main(args);
} else {
  const { whyNotCompiled } = await import("../scripts/setup/packages.js");
  console.error(whyNotCompiled(root));
  process.exitCode = 1;
}
