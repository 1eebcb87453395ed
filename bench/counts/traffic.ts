// Counts the memory traffic of our kernels, as the simulator interprets them on a small model.
import { mkdtempSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { z } from "zod";
import { sum } from "../../lib/common/values.js";
import { cohort, flagsOf, madeUpRows, PLAIN_RUN, randomModel } from "../shared/runs.js";

const [ROWS, TOKENS] = [8, 4];
const SHAPE = {
  model_type: "qwen3",
  vocab_size: 151936,
  hidden_size: 64,
  intermediate_size: 1024,
  num_hidden_layers: 1,
  num_attention_heads: 4,
  num_key_value_heads: 2,
  head_dim: 128,
};
const ROW_KERNELS = /::(norm|normBackward|transformHeads\w*|swiglu\w*|score\w*|draw|adamw)</;
const totals = z.record(z.string(), z.coerce.number());

/** Everything that the simulator counted in one training step, less the start-up with its self-check. */
function totalsOfStep(scratch: string, model: string, options: object): [name: string, amount: number][] {
  const [one = {}, two = {}] = [1, 2].map((max_steps) => {
    const folder = mkdtempSync(join(scratch, "traffic-"));
    const step = {
      model,
      data: madeUpRows(scratch, 4, 16),
      per_device_train_batch_size: ROWS,
      max_completion_length: TOKENS,
    };
    const flags = { ...PLAIN_RUN, ...step, device: "cuda", dtype: "bfloat16", processes: 1, max_steps, ...options };
    cohort(flagsOf({ ...flags, output_dir: join(folder, "output") }), {
      GPUSIM_REPORT: folder,
      GPUSIM_KERNEL_COUNTERS: "1",
    });
    const reports = readdirSync(folder).filter((name) => name.endsWith(".json"));
    return totals.parse(
      Object.assign({}, ...reports.map((name) => JSON.parse(readFileSync(join(folder, name), "utf8")))),
    );
  });
  return Object.entries(two).map(([name, amount]) => [name, amount - (one[name] ?? 0)]);
}

export async function countTraffic(scratch: string) {
  const model = await randomModel(scratch, SHAPE);
  const [plain, withTopP] = [totalsOfStep(scratch, model, {}), totalsOfStep(scratch, model, { top_p: 0.9 })];
  const total = (step: typeof plain, kernels: RegExp, what: string) =>
    sum(step.flatMap(([name, amount]) => (kernels.test(name) && name.endsWith(`: ${what}`) ? amount : [])));
  const perLogit = (step: typeof plain) => total(step, /::draw</, "bytes") / (ROWS * TOKENS * SHAPE.vocab_size);
  const ran = plain.filter(([name, amount]) => ROW_KERNELS.test(name) && amount > 0);
  // Each is compiled for one kind of access, which its name gives: whether it is bfloat16, and how many elements.
  const widths = ran.map(([name]) => name.match(/Access<(true|false), (\d+)>/) ?? []);
  return {
    drawBytes: perLogit(plain),
    drawBytesWithTopP: perLogit(withTopP),
    narrowestLoad: Math.min(...widths.map(([, isBfloat16, count]) => Number(count) * (isBfloat16 === "true" ? 2 : 4))),
    sectorsOverBytes: total(plain, ROW_KERNELS, "sector bytes") / total(plain, ROW_KERNELS, "bytes"),
    localBytes: total(plain, ROW_KERNELS, "local bytes"),
  };
}
