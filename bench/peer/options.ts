import { existsSync } from "node:fs";
import { availableParallelism } from "node:os";
import { dirname } from "node:path";
import yargs from "yargs";
import { CohortError } from "../../lib/shared/errors.js";
import { workloads } from "./workloads.js";

export const TRL_MICRO_BATCHES = [16, 8, 4, 2];

export type Options = ReturnType<typeof parseOptions>;

export function parseOptions(args: string[]) {
  const names = Object.keys(workloads) as (keyof typeof workloads)[];
  const options = yargs(args)
    .usage("npm run bench:peer -- [flags]\n\nTimes whole GRPO steps of Cohort and of TRL, on the CPU.")
    .options({
      workload: { choices: names, default: "smol-128" as const },
      data: { type: "string", describe: "For gsm8k: a JSONL file with a question column" },
      steps: { type: "number", default: 3, describe: "Steps in each run; the first is not counted" },
      rounds: { type: "number", default: 2, describe: "Runs of each side, taken in turn" },
      threads: { type: "number", default: availableParallelism() },
      dtype: { choices: ["float32", "bfloat16"] as const, default: "float32" as const },
      "trl-micro-batch": { type: "number", choices: TRL_MICRO_BATCHES, describe: "Use this size, and skip tuning" },
      "trl-continuous-batching": { type: "boolean", implies: "trl-micro-batch" },
      only: { choices: ["cohort", "trl"] as const, describe: "Run one side alone" },
      json: { type: "string", describe: "Write the JSON to this file instead of printing it" },
    })
    .strict()
    .version(false)
    .fail((message) => {
      throw new CohortError("BAD_OPTION", message);
    })
    .parseSync();
  for (const [name, least] of [
    ["steps", 2],
    ["rounds", 1],
    ["threads", 1],
  ] as const) {
    if (!Number.isInteger(options[name]) || options[name] < least) {
      throw new CohortError("BAD_OPTION", `--${name} must be a whole number, at least ${least}.`);
    }
  }
  if ((workloads[options.workload].kind === "natural") !== (options.data !== undefined)) {
    throw new CohortError("BAD_OPTION", "--workload gsm8k needs --data FILE, and no other workload takes it.");
  }
  if (options.json && !existsSync(dirname(options.json))) {
    throw new CohortError("BAD_OPTION", `--json: the folder of ${options.json} does not exist. Make it first.`);
  }
  return options;
}
