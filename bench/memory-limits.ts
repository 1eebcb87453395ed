// `npm run bench:memory-limits`: checks that resident memory follows the tokens and stays under --memory-limit.
import { cpus } from "node:os";
import { resolve } from "node:path";
import { CohortError } from "../lib/common/errors.js";
import { packageRoot } from "../lib/common/files.js";
import { at } from "../lib/common/values.js";
import { flagParser, runBenchmark, wholeNumber, writeResult } from "./shared/command.js";
import { flagsOf, madeUpRows, measuredRun, PLAIN_RUN, randomModel, STOPPING } from "./shared/runs.js";
import { formatTable } from "./shared/table.js";

const MIB = 2 ** 20;
const LIMITS_IN_GIB = [0.6, 0.47];
/** What a higher limit on the completions' length may cost when they stay the same. */
const TOLERANCE = 1.15;

await runBenchmark(async (args, scratch) => {
  const { baseline, steps, json } = flagParser(args, "npm run bench:memory-limits -- [flags]")
    .options({
      baseline: { type: "string", describe: "Another checkout that has been set up, to run in turn with this one" },
      steps: { default: 200, coerce: wholeNumber("steps", 1), describe: "Steps of each run under --memory-limit" },
    })
    .parseSync();
  const roots = baseline ? [packageRoot, resolve(baseline)] : [packageRoot];
  const common = { ...PLAIN_RUN, model: await randomModel(scratch, STOPPING), num_generations: 8, threads: 1 };
  const results: { name: string; peaks: number[]; most?: number }[] = [];

  function measure(name: string, options: object, most?: number): number {
    console.error(`measuring: ${name}`);
    const flags = flagsOf({ ...common, ...options });
    const peaks = roots.map((root) => at(measuredRun(scratch, flags, "memory.json", root).peaks, 0) / MIB);
    results.push({ name, peaks, most });
    return at(peaks, 0);
  }

  // Draws do not depend on the limit, and a row passes 128 tokens only once in 4,000.
  const short = { data: madeUpRows(scratch, 64, 32), per_device_train_batch_size: 64, max_steps: 3 };
  const peak = measure("--max-completion-length 128", { ...short, max_completion_length: 128 });
  measure("--max-completion-length 4096", { ...short, max_completion_length: 4096 }, TOLERANCE * peak);

  const mixed = { data: madeUpRows(scratch, 1000, 320, 20), per_device_train_batch_size: 16, max_steps: steps };
  for (const memory_limit of LIMITS_IN_GIB) {
    for (const dtype of ["float32", "bfloat16"]) {
      const options = { ...mixed, max_completion_length: 128, dtype, memory_limit };
      measure(`--memory-limit ${memory_limit}, ${dtype}`, options, 1024 * memory_limit);
    }
  }

  const rows = results.map(({ name, most, peaks }) => [name, ...[most, ...peaks].map((mib) => mib?.toFixed(0) ?? "")]);
  const processor = cpus()[0]?.model;
  const header = ["Run", "Allowed MiB", "Peak MiB", ...(baseline ? ["Baseline's"] : [])];
  console.log(`${processor}\n\n${formatTable(header, rows)}\n`);
  writeResult({ processor, results }, json);
  if (results.some(({ peaks, most = Number.POSITIVE_INFINITY }) => at(peaks, 0) > most))
    throw new CohortError("RUN_FAILED", "A run took more memory than it may.");
});
