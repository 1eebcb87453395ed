// Chooses a process's device, precision, threads and memory from the options and from what the machine has.

import type { Devices } from "../../bindings/devices.js";
import { addon } from "../common/addon.js";
import { CohortError, messageOf } from "../common/errors.js";
import { counted, formatBytes } from "../common/format.js";
import { at } from "../common/values.js";
import type { Communicator } from "../distributed/world.js";
import { driverShowsGpu, type HostLimits, hostLimits } from "./host-limits.js";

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
  /** Bytes to plan for on the device. On a CPU never what is free now: there a resume has to get the same plan. */
  memory: number;
  /** This process's share of the host's memory, which offloading from a GPU uses. */
  hostMemory: number;
  /** Cohort has no kernels of its own for the device, and the portable ones take more memory. */
  lacksKernels?: boolean;
  notices: string[];
}

/** A process's place among those on its host. */
export interface LocalPlace {
  localRank: number;
  localSize: number;
}

export interface Machine extends Devices, HostLimits {
  /** Whether NVIDIA's driver offers a GPU. libtorch may still be unable to use it. */
  driverShowsGpu: boolean;
}

/** Of the machine's memory, the share that is not left to the system and the reward workers. */
const USABLE_SHARE = 0.85;
/** Contexts differ in size, so less than this is not put down to other programs. */
const NOTABLE_BYTES = 2 ** 30;
/** What a process takes of a GPU before it has any tensor there, as on an H100. */
export const CUDA_CONTEXT_BYTES = 600 * 2 ** 20;
const FIRST_BFLOAT16_CAPABILITY = 8;

const refusal = (message: string) => new CohortError("BAD_OPTION", message);

export async function describeMachine(): Promise<Machine> {
  return { ...(await addon().describeDevices()), ...hostLimits(), driverShowsGpu: driverShowsGpu() };
}

function whyNoGpu({ builtWithCuda, driverShowsGpu }: Machine): string {
  if (!driverShowsGpu) return "no NVIDIA GPU is visible (see nvidia-smi and CUDA_VISIBLE_DEVICES)";
  return builtWithCuda
    ? "libtorch cannot use this machine's NVIDIA GPU (its driver may be too old)"
    : "this machine has an NVIDIA GPU, but Cohort was built without CUDA (run cohort setup again)";
}

function chooseDevice(
  wanted: HardwareOptions["device"],
  machine: Machine,
  { localRank, localSize }: LocalPlace,
): string {
  const gpus = machine.gpus.length;
  if (wanted === "cpu" || (wanted === "auto" && gpus === 0)) return "cpu";
  if (wanted === "mps") {
    if (!machine.mps) throw refusal("--device mps is not available: it needs a Mac, and a libtorch built with MPS.");
    if (localSize > 1) throw refusal("--device mps is one device, so it takes --processes 1.");
    return "mps";
  }
  if (gpus === 0) throw refusal(`--device cuda is not available: ${whyNoGpu(machine)}.`);
  if (Math.max(localSize, localRank + 1) > gpus) {
    throw refusal(
      `This host has ${localSize} processes for ${counted(gpus, "visible GPU")}, and each needs one of its own. ` +
        "Lower --processes, or let every process see all of the host's GPUs.",
    );
  }
  return `cuda:${localRank}`;
}

/** By the oldest GPU in use, so that the processes of a host agree. */
function hasFastBfloat16(device: string, machine: Machine, localSize: number): boolean {
  if (!device.startsWith("cuda")) return device === "cpu" && machine.cpuPrefersBfloat16;
  return machine.gpus.slice(0, localSize).every(({ capability: [major] }) => major >= FIRST_BFLOAT16_CAPABILITY);
}

export function hardwareOn(machine: Machine, options: HardwareOptions, place: LocalPlace): Hardware {
  const device = chooseDevice(options.device, machine, place);
  const isFast = hasFastBfloat16(device, machine, place.localSize);
  const notices: string[] = [];
  if (options.device === "auto" && device === "cpu" && machine.driverShowsGpu) {
    notices.push(`Running on the CPU: ${whyNoGpu(machine)}.`);
  }
  const hasInstructions = device === "cpu" ? machine.cpuHasBfloat16 : isFast;
  if (options.dtype === "bfloat16" && !hasInstructions && device !== "mps") {
    notices.push(
      `This ${device === "cpu" ? "processor" : "GPU"} has no bfloat16 instructions, so bfloat16 is slower than float32.`,
    );
  }
  const hostMemory = Math.floor((machine.memory * USABLE_SHARE) / place.localSize);
  const installed = device.startsWith("cuda") ? at(machine.gpus, place.localRank).memory : hostMemory;
  return {
    device,
    dtype: options.dtype === "auto" ? (isFast ? "bfloat16" : "float32") : options.dtype,
    threads: options.threads ?? Math.max(1, Math.floor(machine.cores / place.localSize)),
    memory: options.memory_limit === null ? installed : options.memory_limit * 2 ** 30,
    hostMemory,
    lacksKernels: device === "mps" || (device !== "cpu" && !machine.cudaKernels),
    notices,
  };
}

/** A GPU's plan is made for what other programs have left of it, unless `--memory-limit` says otherwise. */
export async function availableOn(machine: Machine, options: HardwareOptions, place: LocalPlace): Promise<Hardware> {
  const hardware = hardwareOn(machine, options, place);
  const { device, memory: installed, notices } = hardware;
  if (!device.startsWith("cuda") || options.memory_limit !== null) return hardware;
  const free = await addon()
    .freeMemory(device)
    .catch((cause) => {
      throw new CohortError("RUN_FAILED", `${device} cannot be used: ${messageOf(cause).split("\n")[0]}`, { cause });
    });
  const memory = Math.min(installed, free + CUDA_CONTEXT_BYTES);
  const notice = `${formatBytes(installed - memory)} of ${device} is in use already, so the plan has ${formatBytes(memory)}.`;
  return { ...hardware, memory, notices: installed - memory > NOTABLE_BYTES ? [...notices, notice] : notices };
}

export async function chooseHardware(
  options: HardwareOptions,
  place: LocalPlace = { localRank: 0, localSize: 1 },
): Promise<Hardware> {
  return availableOn(await describeMachine(), options, place);
}

/** All ranks must come to one plan and one precision, so each goes by the least that any of them has. */
export async function agreeOnHardware(options: HardwareOptions, comm: Communicator): Promise<Hardware> {
  const own = await chooseHardware(options, comm);
  const all = await comm.allGather(own);
  return {
    ...own,
    dtype: all.every(({ dtype }) => dtype === own.dtype) ? own.dtype : "float32",
    memory: Math.min(...all.map(({ memory }) => memory)),
    hostMemory: Math.min(...all.map(({ hostMemory }) => hostMemory)),
    lacksKernels: all.some(({ lacksKernels }) => lacksKernels),
  };
}

/** The processes to start when the user names no number: one for each GPU. */
export async function defaultProcesses(device: HardwareOptions["device"]): Promise<number> {
  if (device === "cpu" || device === "mps") return 1;
  return Math.max(1, (await describeMachine()).gpus.length);
}
