// Runs the command for one case, on a simulated GPU that allocates but does not compute.
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { CohortError } from "../../lib/common/errors.js";
import { packageRoot } from "../../lib/common/files.js";
import { CUDA_CONTEXT_BYTES } from "../../lib/policy/hardware.js";
import { flagsOf } from "../shared/runs.js";
import { CARDS, type Case } from "./cases.js";
import { writeDummyModel } from "./dummy-model.js";

/** Above what the self-check allocates, which needs real values. */
const DRY_ABOVE_MIB = 400;
const PATIENCE_MS = 20 * 60_000;

export function requireSimulator(): void {
  if (!process.env.GPUSIM_SCRATCH) throw new CohortError("BAD_OPTION", "This needs the simulator: see docs/gpu.md.");
}

export const heldOf = ({ heldByOthers = 0 }: Case) => CUDA_CONTEXT_BYTES / 2 ** 20 + heldByOthers;

function dummyHost(scratch: string): NodeJS.ProcessEnv {
  const [source, library] = [join(packageRoot, "bench/dry-runs/dummy-host.cpp"), join(scratch, "dummy-host.so")];
  execFileSync("c++", ["-O1", "-shared", "-fPIC", source, "-o", library]);
  return {
    LD_PRELOAD: `${library}:${process.env.LD_PRELOAD}`,
    NODE_OPTIONS: `--import=${new URL("./large-host.js", import.meta.url)}`,
  };
}

function environmentOf(run: Case, scratch: string, reports: string): NodeJS.ProcessEnv {
  const { mebibytes, capability, multiprocessors } = CARDS[run.card];
  return {
    ...process.env,
    GPUSIM_DRY_ABOVE_MIB: `${DRY_ABOVE_MIB}`,
    // Every sampled token is 0, so otherwise a group would be one row.
    COHORT_NO_DEDUP: "1",
    GPUSIM_GPUS: `${run.gpus}`,
    GPUSIM_MEMORY_MIB: `${mebibytes}`,
    GPUSIM_CAPABILITY: `${capability}`,
    GPUSIM_MULTIPROCESSORS: `${multiprocessors}`,
    GPUSIM_HELD_MIB: `${heldOf(run)}`,
    GPUSIM_REPORT: reports,
    ...(run.needsLargeHost && dummyHost(scratch)),
  };
}

/** The texts of the files of this name. A recipe may have several runs in its folder. */
export function filesIn(output: string, ending: string): string[] {
  const names = existsSync(output) ? readdirSync(output, { recursive: true, encoding: "utf8" }) : [];
  return names.filter((name) => name.endsWith(ending)).map((name) => readFileSync(join(output, name), "utf8"));
}

const stepsLoggedIn = (output: string) => filesIn(output, "metrics.jsonl").join("").split("\n").length - 1;

/** Returns the command's output, and whether the run succeeded. The simulator writes its totals to `reports`. */
export async function takeSteps(
  run: Case,
  steps: number,
  scratch: string,
  output: string,
  reports: string,
  variables: NodeJS.ProcessEnv = {},
) {
  const model = join(scratch, "model");
  await writeDummyModel(run.shape, model, run.wordsFrom && readFileSync(run.wordsFrom, "utf8"));
  const common = { device: "cuda", output_dir: output, logging_steps: 1, save_dtype: "bfloat16" };
  const unending = run.finishes ? {} : { save_strategy: "no", max_steps: 1000 };
  const args = [...run.args({ model, scratch }), ...flagsOf({ ...common, ...unending })];
  const child = spawn(process.execPath, [join(packageRoot, "bin/train.js"), ...args], {
    env: { ...environmentOf(run, scratch, reports), ...variables },
    timeout: PATIENCE_MS,
    killSignal: "SIGKILL",
  });
  let text = "";
  for (const stream of [child.stdout, child.stderr]) stream.on("data", (chunk) => (text += chunk));
  // Ranks and workers end with their launcher.
  const watch = setInterval(() => !run.finishes && stepsLoggedIn(output) >= steps && child.kill("SIGKILL"), 300);
  const [status] = await once(child, "close");
  clearInterval(watch);
  return { text, isDone: run.finishes ? status === 0 : stepsLoggedIn(output) >= steps };
}
