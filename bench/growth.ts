// `npm run bench:growth`: how time and memory scale when one size grows tenfold, and over a long run.
import { cpus } from "node:os";
import { z } from "zod";
import { at } from "../lib/common/values.js";
import { flagParser, runBenchmark, writeResult } from "./shared/command.js";
import { flagsOf, madeUpRows, measuredRun, PLAIN_RUN, randomModel, SMALL, STOPPING } from "./shared/runs.js";
import { formatTable } from "./shared/table.js";

/** Nearly all of its parameters are in the LM head, so any term in tokens × vocabulary would dwarf the rest. */
const WIDE = { ...SMALL, vocab_size: 151936, hidden_size: 64, intermediate_size: 128, num_hidden_layers: 2 };

const PROMPT = 32;
const BASE = { shape: SMALL, completion: 100, group: 8, rows: 64, steps: 2 };
type Sizes = typeof BASE;

const CASES: { name: string; grows: Exclude<keyof Sizes, "shape">; from: Sizes; to: number }[] = [
  { name: "Completion length", grows: "completion", from: { ...BASE, completion: 200 }, to: 2000 },
  { name: "Group size", grows: "group", from: { ...BASE, group: 16 }, to: 160 },
  { name: "Rows in the file", grows: "rows", from: { ...BASE, rows: 100_000 }, to: 1_000_000 },
  {
    name: "Length, vocabulary of 151,936",
    grows: "completion",
    from: { ...BASE, shape: WIDE, completion: 800, group: 2, steps: 1 },
    to: 8000,
  },
  { name: "Steps, uneven lengths", grows: "steps", from: { ...BASE, shape: STOPPING, steps: 50 }, to: 500 },
];

const profileSchema = z.object({ ranks: z.array(z.object({ seconds: z.number() })) });

/** Multiply-adds of the forward passes; the backward ones are in proportion. */
function arithmetic({ shape, completion, group, steps }: Sizes): number {
  const { hidden_size: width, num_hidden_layers: layers } = shape;
  const keyWidth = (width * shape.num_key_value_heads) / shape.num_attention_heads;
  const perToken = layers * width * (2 * width + 2 * keyWidth + 3 * shape.intermediate_size);
  const pairs = PROMPT ** 2 / 2 + group * completion * (PROMPT + completion / 2);
  const head = group * completion * shape.vocab_size * width;
  return steps * ((PROMPT + group * completion) * perToken + 2 * layers * width * pairs + head);
}

await runBenchmark(async (args, scratch) => {
  const { json } = flagParser(args, "npm run bench:growth -- [flags]").parseSync();
  const results = [];
  for (const { name, grows, from, to } of CASES) {
    console.error(`measuring: ${name}`);
    const model = await randomModel(scratch, from.shape);
    const measure = (sizes: Sizes) => {
      const options = {
        ...PLAIN_RUN,
        model,
        data: madeUpRows(scratch, sizes.rows, PROMPT),
        num_generations: sizes.group,
        per_device_train_batch_size: sizes.group,
        max_completion_length: sizes.completion,
        max_steps: sizes.steps,
        profile: true,
      };
      const { seconds, peaks, report } = measuredRun(scratch, flagsOf(options), "profile.json");
      // The number of rows affects only start-up, when the file is read and checked, and not the steps.
      const stepping = at(profileSchema.parse(report).ranks, 0).seconds;
      return grows === "rows"
        ? { size: sizes.rows, seconds, work: sizes.rows, peakBytes: at(peaks, 0) }
        : { size: sizes[grows], seconds: stepping, work: arithmetic(sizes), peakBytes: at(peaks, 0) };
    };
    results.push({ name, small: measure(from), large: measure({ ...from, [grows]: to }) });
  }

  const rows = results.map(({ name, small, large }) => [
    name,
    [small, large].map(({ size }) => size.toLocaleString("en")).join(" to "),
    `${(large.work / small.work).toFixed(1)}×`,
    `${(large.seconds / small.seconds).toFixed(1)}×`,
    [small, large].map(({ peakBytes }) => (peakBytes / 2 ** 20).toFixed(0)).join(" to "),
  ]);
  const processor = cpus()[0]?.model;
  console.log(`${processor}\n\n${formatTable(["What grows", "From, to", "Work", "Time", "Peak MiB"], rows)}\n`);
  writeResult({ processor, results }, json);
});
