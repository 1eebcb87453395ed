// Whole training steps through the command line, which any version of Cohort can run.
import { execFileSync } from "node:child_process";
import { mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { z } from "zod";
import { packageRoot } from "../../lib/common/files.js";
import { flagsOf, PLAIN_RUN, randomModel } from "../shared/runs.js";
import { SHAPES } from "../shared/shapes.js";

const PROMPTS = 512;
const logged = z.object({ step_time: z.number().optional() });

export interface StepCase {
  name: string;
  steps: number;
  /** Makes the inputs, and gives the command's arguments. */
  prepare(scratch: string): Promise<string[]>;
}

let smol: Promise<string> | undefined;

export function smolModel(scratch: string): Promise<string> {
  smol ??= randomModel(scratch, { ...SHAPES["smollm2-135m"], vocab_size: 49152 });
  return smol;
}

const words = (count: number, first: number) => Array.from({ length: count }, (_, at) => `w${first + at}`).join(" ");

interface Lengths {
  system?: number;
  question: number;
  completion: number;
}

function smolCase(name: string, { system = 0, question, completion }: Lengths, options: object): StepCase {
  async function prepare(scratch: string) {
    const data = join(mkdtempSync(join(scratch, "rows-")), "rows.jsonl");
    const rowOf = (row: number) => ({
      prompt: `${words(system, 0)} ${words(question, 1000 + row)}`,
      completion: ` ${words(completion, 2000 + row)}`,
    });
    writeFileSync(data, Array.from({ length: PROMPTS }, (_, row) => `${JSON.stringify(rowOf(row))}\n`).join(""));
    return flagsOf({ model: await smolModel(scratch), data, ...options });
  }
  return { name, steps: 4, prepare };
}

function rlCase(name: string, lengths: Lengths, options: object): StepCase {
  return smolCase(name, lengths, { reward: PLAIN_RUN.reward, max_completion_length: lengths.completion, ...options });
}

/** The example's warm start teaches the model to call tools. The timed steps hardly move it, so all versions play alike. */
async function sqlRecipe(scratch: string): Promise<string[]> {
  const [example, model] = [join(packageRoot, "examples"), join(scratch, "sql-model")];
  const data = { questions_path: join(example, "sql/questions.json"), db_dir: join(example, "sql/databases") };
  const warmStart = ["sql-agent", ...flagsOf({ config: join(example, "sql-agent.yaml"), ...data, output_dir: model })];
  execFileSync(process.execPath, [join(packageRoot, "bin/train.js"), ...warmStart], { stdio: "pipe" });
  return [
    "sql-agent",
    ...flagsOf({ model, ...data, learning_rate: 1e-12, max_episode_tokens: 320, output_dir: "run" }),
  ];
}

const sixteen = { per_device_train_batch_size: 16 };
const plain = { question: 128, completion: 128 };

export const STEP_CASES: StepCase[] = [
  rlCase("System prompt", { system: 400, question: 40, completion: 32 }, { per_device_train_batch_size: 64 }),
  { name: "npm start", steps: 20, prepare: async () => ["demo"] },
  { name: "SQL recipe", steps: 6, prepare: sqlRecipe },
  rlCase("128 + 128", plain, sixteen),
  rlCase("512 + 64", { question: 512, completion: 64 }, sixteen),
  rlCase("LoRA", plain, { ...sixteen, lora_r: 16, lora_target_modules: "all-linear" }),
  rlCase("PPO", { question: 32, completion: 30 }, { algorithm: "ppo", batch_size: 32, mini_batch_size: 16 }),
  smolCase("Supervised", plain, { algorithm: "sft", ...sixteen }),
];

/** The seconds of each step but the first, with the checkout at `root`. */
export function timeSteps(root: string, scratch: string, args: string[], steps: number): number[] {
  const cwd = mkdtempSync(join(scratch, "run-"));
  const flags = flagsOf({ max_steps: steps, logging_steps: 1, save_strategy: "no", device: "cpu" });
  execFileSync(process.execPath, [join(root, "bin/train.js"), ...args, ...flags], { cwd, stdio: "pipe" });
  const seconds = readdirSync(cwd, { recursive: true, encoding: "utf8" })
    .filter((file) => file.endsWith("metrics.jsonl"))
    .flatMap((file) => readFileSync(join(cwd, file), "utf8").trim().split("\n"))
    .flatMap((line) => logged.parse(JSON.parse(line)).step_time ?? []);
  rmSync(cwd, { recursive: true });
  return seconds.slice(1);
}
