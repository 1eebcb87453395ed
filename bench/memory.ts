// Measures the memory of real CPU runs and sets doctor's estimate beside it: node dist/bench/memory.js [flags]
// Further flags go to every run. With --processes among them, only that one run is measured.
import { execFileSync } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { cpus, tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { z } from "zod";
import { writeRandomModel } from "../lib/model/random-model.js";
import { packageRoot } from "../lib/shared/paths.js";
import { markdownTable } from "../scripts/markdown.js";

/** 58 million parameters. It has no end-of-text token, so every completion has its full length. */
const MODEL = {
  model_type: "llama",
  vocab_size: 8192,
  hidden_size: 512,
  intermediate_size: 1536,
  num_hidden_layers: 18,
  num_attention_heads: 8,
  num_key_value_heads: 2,
  tie_word_embeddings: true,
};
const WORDS = Array.from({ length: MODEL.vocab_size - 1 }, (_, index) => `w${index}`);
const PROMPT_TOKENS = 32;
const COMPLETION_TOKENS = 16;
const COMPLETIONS_PER_STEP = 12;
const TOLERANCE = 0.15;
const PARTS = ["weights", "masters", "gradients", "moments", "reference"] as const;

const command = join(packageRoot, "bin", "train.js");
const heldSchema = z.record(z.string(), z.number());
const noteSchema = z.object({ script: z.string().optional(), rank: z.string().optional(), bytes: z.number() });
const peakSchema = z.object({ peak: z.number() });
const doctorSchema = z.object({
  run: z.object({ trainers: z.number(), estimate: z.object({ trainer: peakSchema, sampler: peakSchema.optional() }) }),
});

function cohort(args: string[], env: NodeJS.ProcessEnv = {}): string {
  return execFileSync(process.execPath, [command, ...args], { encoding: "utf8", env: { ...process.env, ...env } });
}

/** By rank. A launcher, which has no rank of its own beside those that it starts, is left out. */
function readPeaks(file: string): number[] {
  const lines = readFileSync(file, "utf8").trim().split("\n");
  const notes = lines.map((line) => noteSchema.parse(JSON.parse(line))).filter(({ script }) => script === command);
  const ranks = notes.filter(({ rank }) => rank !== undefined);
  const peaks: number[] = [];
  for (const { rank = 0, bytes } of ranks.length > 0 ? ranks : notes) peaks[Number(rank)] = bytes;
  return peaks;
}

function measure(scratch: string, flags: string[]) {
  const folder = mkdtempSync(join(scratch, "run-"));
  const [output, notes] = [join(folder, "output"), join(folder, "peaks.jsonl")];
  const { trainers, estimate } = doctorSchema.parse(JSON.parse(cohort(["doctor", "--json", ...flags]))).run;
  const probe = new URL("./memory-probe.js", import.meta.url);
  cohort([...flags, `--output-dir=${output}`], { NODE_OPTIONS: `--import=${probe}`, MEMORY_PROBE_FILE: notes });
  const held = heldSchema.parse(JSON.parse(readFileSync(join(output, "memory.json"), "utf8")));
  const peaks = readPeaks(notes);
  rmSync(folder, { recursive: true });
  const errors = peaks.map(
    (peak, rank) => ((rank >= trainers && estimate.sampler) || estimate.trainer).peak / peak - 1,
  );
  return { held, peaks, estimate, error: errors.reduce((a, b) => (Math.abs(a) > Math.abs(b) ? a : b)) };
}

async function writeInputs(scratch: string): Promise<string[]> {
  const [model, data] = [join(scratch, "model"), join(scratch, "rows.jsonl")];
  await writeRandomModel(model, MODEL, WORDS);
  const rows = Array.from({ length: 64 }, (_, row) => ({ prompt: WORDS.slice(row, row + PROMPT_TOKENS).join(" ") }));
  writeFileSync(data, rows.map((row) => `${JSON.stringify(row)}\n`).join(""));
  const reward = fileURLToPath(new URL("./peer/reward.js", import.meta.url));
  const run = { model, data, reward, device: "cpu", dtype: "float32", max_steps: 2, save_strategy: "no" };
  const rowShape = { num_generations: 2, max_completion_length: COMPLETION_TOKENS };
  return Object.entries({ ...run, ...rowShape }).map(([name, value]) => `--${name}=${value}`);
}

function layout(trainers: number, stage: number, variant = "", more: string[] = []) {
  const batch = `--per-device-train-batch-size=${COMPLETIONS_PER_STEP / trainers}`;
  return {
    name: [trainers, `stage ${stage}`, variant].filter(Boolean).join(", "),
    flags: [`--processes=${trainers}`, `--zero-stage=${stage}`, batch, ...more],
  };
}

function layouts(given: string[]): { name: string; flags: string[] }[] {
  if (given.some((flag) => flag.startsWith("--processes"))) return [{ name: "as given", flags: [] }];
  return [
    layout(1, 0),
    ...[2, 3].flatMap((trainers) => [0, 1, 2, 3].map((stage) => layout(trainers, stage))),
    layout(3, 3, "sampling from shards", ["--no-ds3-gather-for-generation"]),
    layout(2, 3, "and 1 sampler", ["--processes=3", "--sampler-processes=1"]),
    layout(2, 2, "bfloat16, beta 0.1", ["--dtype=bfloat16", "--beta=0.1"]),
  ];
}

const mebibytes = (bytes = 0) => (bytes / 2 ** 20).toFixed(0);
const scratch = mkdtempSync(join(tmpdir(), "cohort-memory-"));
try {
  const given = process.argv.slice(2);
  const common = await writeInputs(scratch);
  const rows = layouts(given).map(({ name, flags }) => {
    console.error(`measuring: ${name}`);
    const { held, peaks, estimate, error } = measure(scratch, [...common, ...flags, ...given]);
    if (Math.abs(error) > TOLERANCE) process.exitCode = 1;
    return [
      name,
      ...PARTS.map((part) => mebibytes(held[part])),
      peaks.map((peak) => mebibytes(peak)).join(", "),
      Object.values(estimate)
        .map(({ peak }) => mebibytes(peak))
        .join(", "),
      error.toLocaleString("en", { style: "percent", signDisplay: "exceptZero" }),
    ];
  });
  console.log(`MiB, on ${cpus()[0]?.model}. The parts are those of rank 0.\n`);
  console.log(markdownTable(["Trainers", ...PARTS, "Peak of each rank", "Estimate", "Worst error"], rows));
} finally {
  rmSync(scratch, { recursive: true });
}
