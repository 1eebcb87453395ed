import { spawnSync } from "node:child_process";
import { findProgram } from "./programs.js";

const NEWEST_CUDA = 13;
const PATIENCE_MS = 30_000;

/**
 * The major version of CUDA to build for, if any: the driver's if it shows a GPU, unless COHORT_CUDA says otherwise.
 * @returns {number | undefined}
 */
export function wantedCuda() {
  const setting = process.env.COHORT_CUDA || undefined;
  if (setting && !["0", "12", "13"].includes(setting)) {
    throw new Error(`COHORT_CUDA is ${setting}. Set it to 12 or 13 for that CUDA, or to 0 for the CPU`);
  }
  if (setting) return Number(setting) || undefined;

  const program = findProgram("nvidia-smi");
  if (!program) return undefined;
  /** @param {string[]} args */
  const ask = (...args) => spawnSync(program, args, { encoding: "utf8", timeout: PATIENCE_MS }).stdout ?? "";
  if (!/^GPU \d/m.test(ask("-L"))) return undefined;
  const driver = Number(ask().match(/CUDA[\w ]* Version: *(\d+)/)?.[1] ?? NEWEST_CUDA);
  if (driver < 12) {
    throw new Error(`The NVIDIA driver is for CUDA ${driver}, and libtorch needs 12. Update it, or set COHORT_CUDA=0`);
  }
  // CUDA 13 dropped the GPUs before compute capability 7.5.
  const capabilities = ask("--query-gpu=compute_cap", "--format=csv,noheader").match(/^\d+\.\d+/gm) ?? [];
  return capabilities.some((capability) => Number(capability) < 7.5) ? 12 : Math.min(driver, NEWEST_CUDA);
}
