import { spawnSync } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import { CohortError } from "../../lib/shared/errors.js";
import { packageRoot } from "../../lib/shared/paths.js";

export const cacheFolder = process.env.COHORT_CACHE_DIR || join(homedir(), ".cache", "cohort");

const requirements = join(packageRoot, "test", "oracles", "requirements.txt");

// A local suffix, as in 2.13.0+cpu, still meets the pin.
const CHECK_PINS = `
import sys
from importlib.metadata import version
pins = [pin.split("==") for pin in sys.argv[1:]]
sys.exit(any(version(name).split("+")[0] != wanted for name, wanted in pins))`;

function hasPinnedPackages(python: string): boolean {
  const pins = readFileSync(requirements, "utf8").match(/^[\w.-]+==\S+/gm) ?? [];
  return spawnSync(python, ["-c", CHECK_PINS, ...pins], { stdio: "ignore" }).status === 0;
}

function setUp(program: string, args: string[]): void {
  if (spawnSync(program, args, { stdio: ["ignore", 2, 2] }).status === 0) return;
  throw new CohortError(
    "RUN_FAILED",
    `"${program} ${args.join(" ")}" failed. Install Python 3.11 or newer with venv, or set BENCH_PYTHON to a Python that has the packages in ${requirements}.`,
  );
}

/** A Python with TRL: `BENCH_PYTHON`, or a virtual environment in the cache, made or brought up to date first. */
export function findPython(): string {
  if (process.env.BENCH_PYTHON) return process.env.BENCH_PYTHON;
  const environment = join(cacheFolder, "oracle");
  const python = join(environment, "bin", "python");
  if (hasPinnedPackages(python)) return python;
  if (!existsSync(join(environment, "bin", "pip"))) setUp("python3", ["-m", "venv", environment]);
  setUp(python, ["-m", "pip", "install", "--requirement", requirements]);
  return python;
}
