// Prints the planner's table in docs/scaling.md: node dist/bench/memory-plans.js
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { examineRun } from "../lib/cli/doctor-run.js";
import { packageRoot } from "../lib/common/files.js";
import { describeMachine } from "../lib/policy/hardware.js";
import { total } from "../lib/policy/memory-sizes.js";
import { markdownTable } from "./shared/table.js";

const H100_GIBIBYTES = 81_079 / 1024;
const BATCH = { max_prompt_length: 512, max_completion_length: 1024, gradient_accumulation_steps: 8 };
const CASES = [
  { size: "7B", gpus: 2, options: {} },
  { size: "7B", gpus: 2, options: { offload: true } },
  { size: "7B", gpus: 8, options: {} },
  { size: "7B", gpus: 8, options: { beta: 0.04 } },
  { size: "72B", gpus: 32, options: {} },
  { size: "72B", gpus: 32, options: { offload: true } },
];

const gibibytes = (bytes = 0) => (bytes / 2 ** 30).toFixed(1);

async function column({ size, gpus, options }: (typeof CASES)[number]): Promise<Record<string, string>> {
  const model = join(packageRoot, "test/fixtures/shapes", `qwen2.5-${size.toLowerCase()}`);
  const layer = { source: "the table", values: { model, ...BATCH, ...options } };
  const run = await examineRun([layer], { gpus, gpu_memory: H100_GIBIBYTES, json: false }, await describeMachine());
  if (run === undefined) throw new Error(`${model} was not planned for`);
  const { plan, estimate, fits } = run;
  const { held, training, sampling, peak, host } = estimate.trainer;
  const parts = ["weights", "masters", "gradients", "moments", "reference", "runtime"];
  const gathers = plan.zeroStage < 3 || plan.gatherForSampling;
  return {
    Model: `${size} on ${gpus}${Object.keys(options).map((name) => `, ${name}`)}`,
    Fits: fits ? "yes" : "no",
    Stage: String(plan.zeroStage),
    Recomputes: plan.recompute ? "yes" : "no",
    "Tokens in a pass": fits ? String(plan.passTokens) : "-",
    "Samples from": gathers ? "whole weights" : "shards",
    ...Object.fromEntries(parts.map((part) => [part, gibibytes(held[part] ?? training[part])])),
    "while training": gibibytes(total(training)),
    "while sampling": gibibytes(total(sampling)),
    "Peak of a trainer": gibibytes(peak),
    "On the host, for each": gibibytes(total(host)),
  };
}

export async function plansTable(): Promise<string> {
  const columns = await Promise.all(CASES.map(column));
  const [header = [], ...rows] = Object.keys(columns[0] ?? {}).map((name) => [
    name,
    ...columns.map((cells) => cells[name] ?? ""),
  ]);
  return markdownTable(header, rows);
}

if (import.meta.url === pathToFileURL(process.argv[1] ?? "").href) console.log(await plansTable());
