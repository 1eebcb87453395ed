// Loaded into each process of a measured run. It notes the process's peak resident memory whenever that has grown.
import { appendFileSync } from "node:fs";

const { MEMORY_PROBE_FILE: file, RANK: rank } = process.env;
let noted = 0;

function note(): void {
  const bytes = 1024 * process.resourceUsage().maxRSS;
  if (file === undefined || bytes === noted) return;
  noted = bytes;
  appendFileSync(file, `${JSON.stringify({ script: process.argv[1], rank, bytes })}\n`);
}

// A rank ends without running exit handlers, so waiting for those would miss it.
setInterval(note, 20).unref();
process.on("exit", note);
