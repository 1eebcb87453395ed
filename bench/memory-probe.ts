// Loaded into each process of a measured run. It notes the process's peak resident memory as it exits.
import { appendFileSync } from "node:fs";

const { MEMORY_PROBE_FILE: file, RANK: rank } = process.env;
if (file !== undefined) {
  process.on("exit", () => {
    const note = { script: process.argv[1], rank, bytes: 1024 * process.resourceUsage().maxRSS };
    appendFileSync(file, `${JSON.stringify(note)}\n`);
  });
}
