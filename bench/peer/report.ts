import { readFileSync } from "node:fs";
import { cpus } from "node:os";
import { join } from "node:path";
import { z } from "zod";
import { packageRoot } from "../../lib/common/files.js";
import { formatTable } from "../shared/table.js";
import { runScript } from "./process.js";
import type { Summary } from "./summary.js";
import type { Workload } from "./workloads.js";

export function describeMachine(python: string, device: string) {
  const manifest = readFileSync(join(packageRoot, "package.json"), "utf8");
  return {
    processor: cpus()[0]?.model ?? "unknown",
    versions: {
      cohort: z.object({ version: z.string() }).parse(JSON.parse(manifest)).version,
      node: process.versions.node,
      ...z.record(z.string(), z.string()).parse(JSON.parse(runScript(python, "versions.py", [device]))),
    },
  };
}

/** How many times faster Cohort is. Where the two sample different amounts, steps are not comparable but tokens are. */
export function speedRatio(workload: Workload, cohort: Summary, trl: Summary) {
  return workload.kind === "fixed"
    ? { per: "step", value: trl.secondsPerStep.median / cohort.secondsPerStep.median }
    : { per: "sampled token", value: trl.secondsPerSampledToken / cohort.secondsPerSampledToken };
}

/** What would remain of `ratio` if TRL's sampler cost nothing. */
export function describeUpdateAlone({ secondsPerUpdate, secondsPerStep }: Summary, ratio?: number): string {
  if (!secondsPerUpdate) return "TRL did not time its update.";
  const { median } = secondsPerUpdate;
  const times = ratio && `, which is ${((ratio * median) / secondsPerStep.median).toFixed(2)} times Cohort's step`;
  return `Without its sampling, TRL takes ${median.toPrecision(3)} s${times ?? ""}.`;
}

function cells({ secondsPerStep: seconds, sampledTokensPerStep, secondsPerSampledToken, peakBytes }: Summary) {
  return [
    seconds.median.toPrecision(3),
    `${seconds.min.toPrecision(3)} to ${seconds.max.toPrecision(3)}`,
    sampledTokensPerStep.toFixed(0),
    (1000 * secondsPerSampledToken).toPrecision(3),
    (peakBytes / 2 ** 30).toFixed(2),
  ];
}

/** A row for each side that ran. */
export function formatSides(sides: Record<string, Summary | undefined>): string {
  const header = ["Trainer", "Median s/step", "Fastest to slowest", "Sampled tokens/step", "ms/token", "Peak GiB"];
  const rows = Object.entries(sides).flatMap(([name, summary]) => (summary ? [[name, ...cells(summary)]] : []));
  return formatTable(header, rows);
}
