// Measures the memory of real CPU runs and compares it with doctor's estimate: `npm run bench:memory -- [flags]`.
// The flags go to every run. With --processes among them, only that one run is measured.
import { cpus } from "node:os";
import { z } from "zod";
import { runBenchmark } from "./shared/command.js";
import { cohort, flagsOf, madeUpRows, measuredRun, PLAIN_RUN, randomModel } from "./shared/runs.js";
import { formatTable } from "./shared/table.js";

/** 58 million parameters. */
const MODEL = {
  vocab_size: 8192,
  hidden_size: 512,
  intermediate_size: 1536,
  num_hidden_layers: 18,
  num_attention_heads: 8,
  num_key_value_heads: 2,
};
const PROMPT_TOKENS = 32;
const COMPLETION_TOKENS = 16;
const COMPLETIONS_PER_STEP = 12;
const TOLERANCE = 0.15;
const PARTS = ["weights", "masters", "gradients", "moments", "reference"] as const;

const heldSchema = z.looseRecord(z.enum(PARTS), z.number());
const peakSchema = z.object({ peak: z.number() });
const doctorSchema = z.object({
  run: z.object({ trainers: z.number(), estimate: z.object({ trainer: peakSchema, sampler: peakSchema.optional() }) }),
});

function measure(scratch: string, flags: string[]) {
  const { trainers, estimate } = doctorSchema.parse(JSON.parse(cohort(["doctor", "--json", ...flags]))).run;
  const { peaks, report } = measuredRun(scratch, flags, "memory.json");
  const errors = peaks.map(
    (peak, rank) => ((rank >= trainers && estimate.sampler) || estimate.trainer).peak / peak - 1,
  );
  const error = errors.reduce((a, b) => (Math.abs(a) > Math.abs(b) ? a : b));
  return { held: heldSchema.parse(report), peaks, estimate, error };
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

await runBenchmark(async (given, scratch) => {
  const common = flagsOf({
    ...PLAIN_RUN,
    model: await randomModel(scratch, MODEL),
    data: madeUpRows(scratch, 64, PROMPT_TOKENS),
    max_steps: 2,
    num_generations: 2,
    max_completion_length: COMPLETION_TOKENS,
  });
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
  console.log(formatTable(["Trainers", ...PARTS, "Peak of each rank", "Estimate", "Worst error"], rows));
});
