// `npm run bench:sharing`: what the paged sampler and prefix trees give, beside another checkout of Cohort.
import { execFileSync } from "node:child_process";
import { existsSync } from "node:fs";
import { cpus } from "node:os";
import { join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { z } from "zod";
import { packageRoot } from "../../lib/common/files.js";
import { at } from "../../lib/common/values.js";
import { flagParser, runBenchmark, wholeNumber, writeResult } from "../shared/command.js";
import { formatSpread, spreadOf } from "../shared/spread.js";
import { formatTable } from "../shared/table.js";
import { CACHE_TOKENS, countDecodeSteps } from "./decode-steps.js";
import { STEP_CASES, smolModel, timeSteps } from "./steps.js";

const latencySchema = z.object({ prefill: z.number(), short: z.number(), abort: z.number() });
const LATENCIES = { prefill: "Long prefill", short: "Short request during it", abort: "Next token after an abort" };

function latenciesOf(root: string, model: string) {
  const script = fileURLToPath(new URL("./latency.js", import.meta.url));
  return latencySchema.parse(JSON.parse(execFileSync(process.execPath, [script, root, model], { encoding: "utf8" })));
}

/** `seconds` has this checkout's times, and then the baseline's. */
function cellsOf(name: string, seconds: number[][]): string[] {
  const spreads = seconds.map(spreadOf);
  const ratios = spreads.slice(1).map(({ median }) => `${(median / at(spreads, 0).median).toFixed(2)}×`);
  return [name, ...spreads.map(formatSpread), ...ratios];
}

await runBenchmark(async (args, scratch) => {
  const { baseline, only, rounds, dtype, json } = flagParser(args, "npm run bench:sharing -- [flags]")
    .options({
      baseline: { type: "string", describe: "Another checkout that has been set up, to run in turn with this one" },
      only: { type: "string", default: "", describe: "A regular expression for the names of the cases" },
      rounds: { default: 2, coerce: wholeNumber("rounds", 1), describe: "Runs of each training case" },
      dtype: { choices: ["auto", "float32", "bfloat16"], default: "auto", describe: "Of the training cases" },
    })
    .check(
      ({ baseline }) => !baseline || existsSync(join(baseline, "dist")) || `--baseline: ${baseline} is not set up.`,
    )
    .parseSync();
  const roots = baseline ? [packageRoot, resolve(baseline)] : [packageRoot];
  const wants = (name: string) => new RegExp(only, "i").test(name);
  const results: { name: string; seconds: number[][] }[] = [];
  for (const { name, steps, prepare } of STEP_CASES.filter(({ name }) => wants(name))) {
    const flags = [...(await prepare(scratch)), `--dtype=${dtype}`];
    const seconds = roots.map((): number[] => []);
    for (let round = 0; round < rounds; round++) {
      for (const [side, root] of roots.entries()) at(seconds, side).push(...timeSteps(root, scratch, flags, steps));
    }
    results.push({ name, seconds });
  }
  if (Object.values(LATENCIES).some(wants)) {
    const model = await smolModel(scratch);
    const sides = roots.map((root) => latenciesOf(root, model));
    for (const key of latencySchema.keyof().options)
      results.push({ name: LATENCIES[key], seconds: sides.map((side) => [side[key]]) });
  }
  const processor = cpus()[0]?.model;
  const header = ["Seconds", "This checkout", ...(baseline ? ["Baseline", "Ratio"] : [])];
  const rows = results.map(({ name, seconds }) => cellsOf(name, seconds));
  console.log(`${processor}\n\n${formatTable(header, rows)}\n`);
  const decoding = [];
  for (const cacheTokens of wants("Decode steps") ? CACHE_TOKENS : []) {
    const counted = await countDecodeSteps(scratch, cacheTokens);
    console.log(`Decode steps with a cache of ${cacheTokens} tokens: ${counted.steps}`);
    decoding.push(counted);
  }
  writeResult({ processor, results, decoding }, json);
});
