// Makes a fresh clone ready to run. `cohort setup` is the same.
import { dirname } from "node:path";
import { fileURLToPath } from "node:url";
import { setUp } from "./setup/main.js";

process.exitCode = await setUp(dirname(dirname(fileURLToPath(import.meta.url))), process.argv.slice(2));
