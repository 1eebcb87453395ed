// Chooses a process's device, precision, threads and memory from the options and from what the machine has.
import { CohortError } from "../shared/errors.js";
import { hostLimits } from "./host-limits.js";

export interface HardwareOptions {
  device: "auto" | "cpu" | "cuda" | "mps";
  dtype: "auto" | "float32" | "bfloat16";
  threads: number | null;
  /** GiB. */
  memory_limit: number | null;
}

export interface Hardware {
  /** As libtorch names it: "cpu", "cuda:3" or "mps". */
  device: string;
  dtype: "float32" | "bfloat16";
  threads: number;
  /** Bytes to plan for on the device. Never what is free now: a plan has to come out the same on every start. */
  memory: number;
  /** This process's share of the host's memory, which offloading from a GPU uses. */
  hostMemory: number;
  notices: string[];
}

/** A process's place among those on its host. */
export interface LocalPlace {
  localRank: number;
  localSize: number;
}

/** Of the machine's memory, the share that is not left to the system and the reward workers. */
const USABLE_SHARE = 0.85;

/** The processes to start when the user names no number. */
export async function defaultProcesses(_device: HardwareOptions["device"]): Promise<number> {
  return 1;
}

export async function chooseHardware(
  options: HardwareOptions,
  { localSize }: LocalPlace = { localRank: 0, localSize: 1 },
): Promise<Hardware> {
  if (options.device === "cuda" || options.device === "mps") {
    throw new CohortError(
      "BAD_OPTION",
      `--device ${options.device} is not available: this build runs on the CPU only.`,
    );
  }
  const host = hostLimits();
  const hostMemory = Math.floor((host.memory * USABLE_SHARE) / localSize);
  return {
    device: "cpu",
    dtype: options.dtype === "auto" ? "float32" : options.dtype,
    threads: options.threads ?? Math.max(1, Math.floor(host.cores / localSize)),
    memory: options.memory_limit === null ? hostMemory : options.memory_limit * 2 ** 30,
    hostMemory,
    notices: [],
  };
}
