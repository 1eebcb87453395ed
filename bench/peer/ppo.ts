// Whole steps of PPO on GPT-2, sampling included, beside those of TRL 0.11.4: `npm run bench:ppo`.
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { packageRoot } from "../../lib/common/files.js";
import { permutation } from "../../lib/common/random.js";
import { at } from "../../lib/common/values.js";
import { resolveModel } from "../../lib/models/hub/resolve.js";
import { flagParser, runBenchmark, wholeNumber, writeResult } from "../shared/command.js";
import { flagsOf, PLAIN_RUN, WORDS } from "../shared/runs.js";
import { runScript, scriptPath } from "./process.js";
import { findPython } from "./python.js";
import { describeMachine, describeUpdateAlone, formatSides } from "./report.js";
import { loggedStep, type Run } from "./sides.js";
import { summarize } from "./summary.js";

const MODEL = "openai-community/gpt2";
const SIZES = { "batch-size": 32, "mini-batch-size": 16, "ppo-epochs": 4, "max-completion-length": 30 };
const TRL_MICRO_BATCHES = [4, 8, 16];

const workloads = {
  /** As in symbolic regression: all rows continue one prompt. */
  formulas: {
    options: { "num-generations": SIZES["batch-size"], temperature: 0.5, "top-k": 50, "top-p": 0.95 },
    prompt: () => "\nvars: x_1, x_2, x_3, x_4\noper: *, sin\ncons: C\nexpr:",
  },
  /** Each row has a prompt of its own, of 8 to 32 tokens. */
  prompts: {
    options: { "num-generations": 1, temperature: 1, "top-k": 0, "top-p": 1 },
    prompt: (row: number) =>
      Array.from(permutation(WORDS.length, row), (index) => ` ${at(WORDS, index)}`)
        .slice(0, 8 + ((row * 7) % 25))
        .join(""),
  },
};

function parseOptions(args: string[]) {
  return flagParser(args, "npm run bench:ppo -- [flags]\n\nTimes whole PPO steps of Cohort and of TRL 0.11.4.")
    .options({
      workload: { choices: ["formulas", "prompts"] as const, default: "formulas" as const },
      steps: { default: 3, coerce: wholeNumber("steps", 2), describe: "Steps in each run; the first is not counted" },
      rounds: { default: 2, coerce: wholeNumber("rounds", 1), describe: "Runs of each side, taken in turn" },
      threads: { default: availableParallelism(), coerce: wholeNumber("threads", 1) },
      "trl-micro-batch": { type: "number", choices: TRL_MICRO_BATCHES, describe: "Use this size, and skip tuning" },
    })
    .parseSync();
}

await runBenchmark(async (args, scratch) => {
  const { workload: name, steps, rounds, threads, trlMicroBatch, json } = parseOptions(args);
  const { options, prompt } = workloads[name];
  const data = join(scratch, "rows.jsonl");
  const rows = Array.from({ length: steps * SIZES["batch-size"] }, (_, row) => JSON.stringify({ prompt: prompt(row) }));
  writeFileSync(data, rows.join("\n"));
  const python = findPython("cpu", "ppo");
  const machine = describeMachine(python, "cpu");
  const shared = { ...SIZES, ...options, model: await resolveModel(MODEL, {}), data, "max-steps": steps, threads };

  function measure(command: string[], flags: Partial<typeof shared> & Record<string, unknown>): Run {
    const output = mkdtempSync(join(scratch, "run-"));
    const all = { ...shared, ...flags, "output-dir": output };
    const peakBytes = Number(runScript(python, "peak_memory.py", [...command, ...flagsOf(all)]));
    const lines = readFileSync(join(output, "metrics.jsonl"), "utf8").trim().split("\n").slice(1);
    rmSync(output, { recursive: true });
    const logged = lines.map((line) => loggedStep.omit({ num_tokens: true }).parse(JSON.parse(line)));
    return {
      steps: logged.map((step) => ({
        seconds: step.step_time,
        updateSeconds: step.update_time,
        sampledTokens: step["completions/mean_length"] * all["batch-size"],
      })),
      peakBytes,
    };
  }
  const ours = { ...PLAIN_RUN, algorithm: "ppo", processes: 1, "logging-steps": 1, "shuffle-dataset": false };
  const runCohort = () => measure([process.execPath, join(packageRoot, "bin", "train.js")], ours);
  const runTrl = (microBatch: number, flags = {}) =>
    measure([python, scriptPath("run_trl_ppo.py")], {
      "mini-batch-size": microBatch,
      "gradient-accumulation-steps": SIZES["mini-batch-size"] / microBatch,
      ...flags,
    });

  const short = { "batch-size": SIZES["mini-batch-size"], "ppo-epochs": 1, "max-steps": 2 };
  const trials = (trlMicroBatch ? [] : TRL_MICRO_BATCHES).map((size) => ({
    size,
    seconds: at(runTrl(size, short).steps, 0).seconds,
  }));
  const microBatch =
    trlMicroBatch ??
    at(
      trials.toSorted((a, b) => a.seconds - b.seconds),
      0,
    ).size;
  const raced = Array.from({ length: rounds }, () => ({ cohort: runCohort(), trl: runTrl(microBatch) }));
  const [cohort, trl] = [summarize(raced.map((round) => round.cohort)), summarize(raced.map((round) => round.trl))];
  const ratio = trl.secondsPerStep.median / cohort.secondsPerStep.median;

  console.log(
    `${name}, float32, threads: ${threads}, ${machine.processor}\n\n${formatSides({ Cohort: cohort, TRL: trl })}\n`,
  );
  console.log(`TRL ran with micro-batches of ${microBatch}. Cohort is ${ratio.toFixed(2)} times as fast per step.`);
  console.log(describeUpdateAlone(trl, ratio));
  writeResult(
    {
      workload: { name, ...SIZES, ...options },
      threads,
      ...machine,
      cohort,
      trl: { ...trl, microBatch, trials },
      ratio,
    },
    json,
  );
});
