import { spawn } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { onTestFinished } from "vitest";
import { packageRoot } from "../../lib/common/files.js";
import { train } from "../../lib/index.js";
import { DEVICE, needDevices, ON_GPU } from "./device.js";
import { fixture, readLines } from "./models.js";
import { scratchFolder } from "./scratch.js";

/** Varies from one completion to the next, so that groups have advantages. */
export function residue({ completionIds }) {
  return completionIds.reduce((total, id) => total + id, 0) % 5;
}

export const SMALL_RUN = {
  model: fixture("models/qwen2"),
  data: fixture("trl/rows.jsonl"),
  num_generations: 4,
  max_completion_length: 12,
  max_steps: 3,
  learning_rate: 1e-3,
  logging_steps: 1,
  device: DEVICE,
  // Unset, it is one for each GPU.
  ...(ON_GPU && { processes: 1 }),
  dtype: "float32",
};

export function resultsIn(folder) {
  return {
    folder,
    metrics: () => readLines(folder, "metrics.jsonl"),
    completions: () => readLines(folder, "completions.jsonl"),
    weights: () => readFileSync(join(folder, "model.safetensors")),
  };
}

/** Trains in this process, into a new folder unless one is given. */
export async function run(options = {}) {
  needDevices(options.processes);
  const folder = options.output_dir ?? (await scratchFolder());
  const notices = [];
  // Test files that run side by side share one GPU.
  const onNotice = (message) => /of cuda:\d+ is in use already/.test(message) || notices.push(message);
  const result = await train({
    ...SMALL_RUN,
    reward: residue,
    log_completions: true,
    onNotice,
    ...options,
    output_dir: folder,
  });
  return { ...resultsIn(folder), result, notices };
}

/** Supervised training of the small chat model, with none of the options above that are about sampling. */
export function supervise(options) {
  const unset = Object.fromEntries(
    ["reward", "log_completions", "num_generations", "max_completion_length", "max_steps"].map((name) => [
      name,
      undefined,
    ]),
  );
  return run({ ...unset, algorithm: "sft", model: fixture("sft/model"), ...options });
}

export function flagsOf(options) {
  return Object.entries(options).flatMap(([name, value]) => [value].flat().map((item) => `--${name}=${item}`));
}

/** Starts the command as a user would, leading a process group of its own. */
export function startCommand(args, env = {}) {
  needDevices(Number([...args.join(" ").matchAll(/--processes[= ](\d+)/g)].at(-1)?.[1] ?? 1));
  const child = spawn(process.execPath, [join(packageRoot, "bin/train.js"), ...args], {
    env: { ...process.env, HF_HUB_OFFLINE: "1", ...env },
    detached: true,
  });
  onTestFinished(() => void child.kill("SIGKILL"));
  const output = { stdout: "", stderr: "" };
  for (const name of ["stdout", "stderr"]) {
    child[name].on("data", (text) => {
      output[name] += text;
    });
  }
  const ended = new Promise((resolve) => child.on("close", (status) => resolve({ status, ...output })));
  return { child, output, ended };
}

export const command = (args, env = {}) => startCommand(args, env).ended;
