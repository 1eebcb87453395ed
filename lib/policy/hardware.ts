import { existsSync } from "node:fs";
import { availableParallelism, totalmem } from "node:os";
import { CohortError } from "../shared/errors.js";

export interface HardwareOptions {
  device: "auto" | "cpu" | "cuda" | "mps";
  dtype: "auto" | "float32" | "bfloat16";
  threads: number | null;
  /** GiB. */
  memory_limit: number | null;
}

export interface Hardware {
  device: "cpu";
  dtype: "float32";
  threads: number;
  /** Bytes to plan for. Never what is free now: a plan has to come out the same on every start. */
  memory: number;
  notices: string[];
}

/** Of the machine's memory, the share that is not left to the system and the reward workers. */
const USABLE_SHARE = 0.85;

export function chooseHardware(options: HardwareOptions): Hardware {
  if (options.device === "cuda" || options.device === "mps") {
    throw new CohortError(
      "BAD_OPTION",
      `--device ${options.device} is not available: this version runs on the CPU only.`,
    );
  }
  const notices = [];
  if (options.device === "auto" && existsSync("/dev/nvidiactl") && process.env.CUDA_VISIBLE_DEVICES !== "") {
    notices.push("This machine has an NVIDIA GPU, but this version runs on the CPU only.");
  }
  if (options.dtype === "bfloat16") notices.push("bfloat16 is not available in this version; computing in float32.");
  const installed = Math.min(totalmem(), process.constrainedMemory() || Number.POSITIVE_INFINITY);
  return {
    device: "cpu",
    dtype: "float32",
    threads: options.threads ?? availableParallelism(),
    memory: options.memory_limit === null ? installed * USABLE_SHARE : options.memory_limit * 2 ** 30,
    notices,
  };
}
