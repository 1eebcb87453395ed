// The kit's stages, in order of importance.
import { availableParallelism } from "node:os";
import { join } from "node:path";

/**
 * @typedef {object} Stage
 * @property {string} name
 * @property {string[]} args The arguments for Node.
 * @property {number} minutes The timeout.
 * @property {Record<string, string>} [variables] Extra environment variables.
 * @property {string} [json] The file that it writes its figures to.
 * @property {(output: string) => string} [report] Gives a one-line summary, or throws if the output shows a failure.
 */

/** The simulator would take days to compute at the benchmark's sizes, and has no cuDNN. */
const DRY = { GPUSIM_DRY_ABOVE_MIB: "400", COHORT_NO_DEDUP: "1", TORCH_CUDNN_SDPA_DEPRIORITIZED: "1" };

/** @param {string} output */
function demoReport(output) {
  const [before, after] = ["Before", "After"].map((when) => Number(output.match(`${when} training: ([\\d.]+)%`)?.[1]));
  const line = `held-out accuracy ${before}% -> ${after}%`;
  if (Number(after) > 85) return line;
  throw new Error(`it did not learn: ${line}`);
}

/** @param {RegExp} pattern */
const lineLike = (pattern) => (/** @type {string} */ output) => output.match(pattern)?.[0].trim() ?? "";

/**
 * The stages of one inner list run concurrently. A timed stage runs alone.
 * @param {string} scratch
 * @param {boolean} isSimulated A simulator computes slowly, so it gets the quick tests and a tiny model.
 * @returns {Stage[][]}
 */
export function stagesIn(scratch, isSimulated) {
  /** @type {(name: string, minutes: number, script: string, flags: string, report?: Stage["report"]) => Stage[]} */
  const timed = (name, minutes, script, flags, report) => {
    const json = join(scratch, `${name}.json`);
    return [{ name, minutes, json, report, args: [script, "--device=cuda", ...flags.split(" "), `--json=${json}`] }];
  };
  /** @type {(name: string, workload: string) => Stage[]} */
  const steps = (name, workload) =>
    timed(
      name,
      9,
      "dist/bench/peer/main.js",
      `--dtype=bfloat16 --rounds=1 --workload=${isSimulated ? "tiny" : workload}`,
      lineLike(/^Cohort is .*/m),
    );
  const tests = ["scripts/test-gpu.js", ...(isSimulated ? ["--quick"] : [])];
  const workers = Math.max(1, Math.floor(availableParallelism() / 2));
  const demo = ["bin/train.js", "demo", "--device=cuda", "--processes=1", `--output-dir=${join(scratch, "demo")}`];
  return [
    [{ name: "build", minutes: 8, args: ["scripts/gpu-kit/build.js"] }],
    [
      { name: "native-tests", minutes: 4, args: [...tests, "--native"], report: lineLike(/^native: .*/m) },
      { name: "demo", minutes: 4, args: demo, report: demoReport },
      { name: "suites", minutes: 5, args: [...tests, `--maxWorkers=${workers}`], report: lineLike(/^ +Tests .*/m) },
    ],
    timed("bench", 4, "dist/bench/kernels.js", "--dtype=bfloat16").map((stage) => ({
      ...stage,
      ...(isSimulated && { variables: DRY }),
    })),
    steps("steps-1.7b", "qwen3-1.7b-256"),
    steps("steps-0.5b", "qwen2.5-0.5b-256"),
  ];
}
