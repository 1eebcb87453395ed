// `npm run bench:lora-defaults`: what an adapter learns at each learning rate, on three small tasks.
import { mkdtempSync } from "node:fs";
import { join } from "node:path";
import { permutation } from "../lib/common/random.js";
import { at } from "../lib/common/values.js";
import { type TrainOptions, train } from "../lib/index.js";
import { flagParser, runBenchmark, writeResult } from "./shared/command.js";
import { WORDS } from "./shared/runs.js";
import { formatTable } from "./shared/table.js";

const [HELD_OUT, SUPERVISED, GRPO_STEPS] = [100, 48, 80];
const MONTHS = "January February March April May June July August September October November December".split(" ");
const twoDigits = (value: number) => String(value).padStart(2, "0");

/** Each gives a prompt and its answer, which differ for each number below 8,100. */
const TASKS: Record<string, (number: number) => [string, string]> = {
  Dates(number) {
    const [day, month, year] = [1 + (number % 27), Math.floor(number / 27) % 12, 2000 + Math.floor(number / 324)];
    return [`Date code: ${at(MONTHS, month)} ${day}, ${year}`, [year - 2000, month + 1, day].map(twoDigits).join("")];
  },
  Sums(number) {
    const [a, b] = [10 + (number % 90), 10 + Math.floor(number / 90)];
    return [`What is ${a} + ${b}?`, String(a + b)];
  },
  Reversal(number) {
    const words = [...permutation(WORDS.length, number).subarray(0, 4)].map((index) => at(WORDS, index));
    return [`Reverse the order: ${words.join(" ")}`, words.toReversed().join(" ")];
  },
};

await runBenchmark(async (args, scratch) => {
  const { model, supervised, grpo, json } = flagParser(args, "npm run bench:lora-defaults -- [flags]")
    .options({
      model: { default: "HuggingFaceTB/SmolLM2-135M-Instruct" },
      supervised: { type: "number", array: true, default: [2e-4, 5e-4, 2e-3], describe: "Learning rates" },
      grpo: { type: "number", array: true, default: [1e-6, 1e-5, 3e-5, 5e-5, 1e-4, 3e-4], describe: "Learning rates" },
    })
    .parseSync();
  const scores = new Map<string, number[]>();
  for (const [task, rowOf] of Object.entries(TASKS)) {
    const rows = [...permutation(8100, task)].map(rowOf).map(([prompt, answer]) => ({ prompt, answer }));
    const eval_data = rows.splice(0, HELD_OUT).map((row) => ({ ...row, completion: row.answer }));
    const examples = rows.splice(0, SUPERVISED).map((row) => ({ ...row, completion: row.answer }));
    const common = { model, eval_data, chat: true, reward: "exact", max_completion_length: 12, eval_temperature: 0 };
    async function run(name: string, options: Partial<TrainOptions>) {
      const output_dir = join(mkdtempSync(join(scratch, "run-")), "output");
      const quiet = { eval_on_start: false, save_strategy: "no", onNotice() {} } as const;
      const { metrics } = await train({ ...common, data: examples, ...quiet, ...options, output_dir });
      scores.set(name, [...(scores.get(name) ?? []), metrics.eval_reward ?? Number.NaN]);
      console.error(`${task}, ${name}: ${metrics.eval_reward}`);
      return output_dir;
    }
    const sft = { algorithm: "sft", lora_r: 16 } as const;
    const narrow = { ...sft, lora_alpha: 8, lora_target_modules: ["q_proj", "v_proj"] };
    for (const learning_rate of [2e-5, 1e-3])
      await run(`Supervised, PEFT's adapter, ${learning_rate.toExponential()}`, { ...narrow, learning_rate });
    const wide = { ...sft, lora_alpha: 32, lora_target_modules: "all-linear" };
    for (const learning_rate of supervised)
      await run(`Supervised, ${learning_rate.toExponential()}`, { ...wide, learning_rate });
    const start = await run("Supervised, 1e-3, where GRPO starts", { ...wide, learning_rate: 1e-3 });
    for (const learning_rate of grpo) {
      const options = { model: start, data: rows.slice(0, GRPO_STEPS), max_steps: GRPO_STEPS, learning_rate };
      await run(`GRPO, ${learning_rate.toExponential()}`, options);
    }
  }
  const table = [...scores].map(([name, all]) => [name, ...all.map((score) => (100 * score).toFixed(0))]);
  console.log(formatTable(["Run", ...Object.keys(TASKS)], table));
  writeResult({ model, scores: Object.fromEntries(scores) }, json);
});
