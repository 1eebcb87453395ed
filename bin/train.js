#!/usr/bin/env node
import { existsSync } from "node:fs";

const command = new URL("../dist/lib/cli/main.js", import.meta.url);
if (existsSync(command)) {
  const { main } = await import(command.href);
  process.exitCode = await main(process.argv.slice(2));
} else {
  console.error("Cohort is not built yet. Run: npm run setup");
  process.exitCode = 1;
}
