// `npm run bench:uses`: each way of using Cohort, on a real model and at the default settings.
import { execFileSync, spawn } from "node:child_process";
import { writeFileSync } from "node:fs";
import { cpus } from "node:os";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { packageRoot } from "../lib/common/files.js";
import { permutation } from "../lib/common/random.js";
import { at } from "../lib/common/values.js";
import { loadPolicy } from "../lib/index.js";
import { resolveModel } from "../lib/models/hub/resolve.js";
import { flagParser, runBenchmark, wholeNumber, writeResult } from "./shared/command.js";
import { cohort, flagsOf, PLAIN_RUN, WORDS } from "./shared/runs.js";
import { formatSpread, spreadOf } from "./shared/spread.js";
import { formatTable } from "./shared/table.js";
import { timeSteps } from "./sharing/steps.js";

const [ROWS, TOKENS] = [16, 64];

interface Setting {
  model: string;
  dtype: "auto" | "float32" | "bfloat16";
  runs: number;
  scratch: string;
}

/** Gives the seconds of each run. */
type Use = (setting: Setting) => Promise<number[]>;

/** A model goes on with such text instead of ending it, so nearly every completion has its full length. */
const textOf = (seed: number) =>
  Array.from({ length: TOKENS }, (_, i) => ` ${at(WORDS, at(permutation(WORDS.length, seed * TOKENS + i), 0))}`).join(
    "",
  );

function writeRows(scratch: string, count: number): string {
  const file = join(scratch, "rows.jsonl");
  const rowOf = (row: number) => JSON.stringify({ prompt: textOf(2 * row), completion: textOf(2 * row + 1) });
  writeFileSync(file, Array.from({ length: count }, (_, row) => rowOf(row)).join("\n"));
  return file;
}

async function timeRuns(runs: number, work: (run: number) => unknown): Promise<number[]> {
  const seconds: number[] = [];
  for (let run = 0; run <= runs; run++) {
    const began = performance.now();
    await work(run);
    seconds.push((performance.now() - began) / 1000);
  }
  return seconds.slice(1);
}

function training(options: object): Use {
  return async ({ model, dtype, runs, scratch }) => {
    const data = writeRows(scratch, ROWS * (runs + 1));
    return timeSteps(packageRoot, scratch, flagsOf({ model, dtype, data, ...options }), runs + 1);
  };
}

function sampling(n: number, { threads, isBusy }: { threads?: number; isBusy?: boolean } = {}): Use {
  return async ({ model, dtype, runs }) => {
    await using policy = await loadPolicy(model, { device: "cpu", dtype, threads });
    const busy = isBusy ? spawn(process.execPath, ["-e", "for (;;);"]) : undefined;
    try {
      return await timeRuns(runs, (seed) => policy.sample([textOf(seed)], { n, seed, maxTokens: TOKENS }));
    } finally {
      busy?.kill();
    }
  };
}

const startUp: Use = ({ model, dtype, runs }) => {
  const script = `const { loadPolicy } = await import("${pathToFileURL(join(packageRoot, "dist/lib/index.js"))}");
    const policy = await loadPolicy(process.argv[1], { device: "cpu", dtype: "${dtype}" });
    await policy.sample(["the"], { maxTokens: 1 });`;
  return timeRuns(runs, () => execFileSync(process.execPath, ["--input-type=module", "-e", script, model]));
};

const rewarded = { reward: PLAIN_RUN.reward, max_completion_length: TOKENS };

const evaluation: Use = ({ model, dtype, runs, scratch }) => {
  const options = { model, dtype, device: "cpu", data: writeRows(scratch, 2), ...rewarded };
  return timeRuns(runs, (run) =>
    cohort(["eval", ...flagsOf({ ...options, output_dir: join(scratch, `eval-${run}`) })]),
  );
};

const batch = { per_device_train_batch_size: ROWS };
const lora = { lora_r: 16, lora_target_modules: "all-linear" };

const USES: Record<string, Use> = {
  "Start-up, to the first token": startUp,
  "sample(), 1 row": sampling(1),
  "sample(), 1 row, beside a busy program": sampling(1, { isBusy: true }),
  "sample(), 1 row, beside a busy program, on one thread": sampling(1, { isBusy: true, threads: 1 }),
  "sample(), 16 rows": sampling(ROWS),
  "cohort eval, with its start-up": evaluation,
  "GRPO step": training({ ...rewarded, ...batch }),
  "GRPO step, with a KL term": training({ ...rewarded, ...batch, beta: 0.04 }),
  "GRPO step, LoRA": training({ ...rewarded, ...batch, ...lora }),
  "GRPO step, LoRA in 4 bits": training({ ...rewarded, ...batch, ...lora, load_in_4bit: true }),
  "PPO step": training({ ...rewarded, algorithm: "ppo", batch_size: ROWS, mini_batch_size: ROWS }),
  "Supervised step": training({ algorithm: "sft", ...batch }),
  "Supervised step, LoRA": training({ algorithm: "sft", ...batch, ...lora }),
};

await runBenchmark(async (args, scratch) => {
  const { only, runs, dtype, json, ...flags } = flagParser(args, "npm run bench:uses -- [flags]")
    .options({
      model: { default: "HuggingFaceTB/SmolLM2-135M-Instruct" },
      dtype: { choices: ["auto", "float32", "bfloat16"] as const, default: "auto" as const },
      only: { type: "string", default: "", describe: "A regular expression for the names of the uses" },
      runs: { default: 5, coerce: wholeNumber("runs", 1), describe: "Timed runs or steps, after one that is not" },
    })
    .parseSync();
  const model = await resolveModel(flags.model, {});
  const results: { name: string; seconds: number[] }[] = [];
  for (const [name, use] of Object.entries(USES)) {
    if (new RegExp(only, "i").test(name)) results.push({ name, seconds: await use({ model, dtype, runs, scratch }) });
  }
  const processor = cpus()[0]?.model;
  const rows = results.map(({ name, seconds }) => [name, formatSpread(spreadOf(seconds))]);
  console.log(`${flags.model}, ${dtype}, ${processor}\n\n${formatTable(["Use", "Seconds"], rows)}\n`);
  writeResult({ processor, model: flags.model, dtype, results }, json);
});
