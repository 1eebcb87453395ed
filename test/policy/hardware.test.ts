import { mkdir, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import { expect, it, vi } from "vitest";
import { availableOn, type HardwareOptions, hardwareOn, type Machine } from "../../lib/policy/hardware.js";
import { cpuQuota } from "../../lib/policy/host-limits.js";
import { scratchFolder } from "../support/scratch.js";

vi.mock("../../lib/common/addon.js", () => ({ addon: () => ({ freeMemory: async () => 50 * GIB - 600 * 2 ** 20 }) }));

const GIB = 2 ** 30;
const LAPTOP: Machine = {
  libtorch: "2.13.0",
  builtWithCuda: false,
  cudaKernels: false,
  cpuKernels: "AVX2",
  cpuHasBfloat16: false,
  cpuPrefersBfloat16: false,
  mps: false,
  gpus: [],
  cores: 8,
  memory: 100 * GIB,
  driverShowsGpu: false,
};
const withGpus = (...majors: number[]): Partial<Machine> => ({
  builtWithCuda: true,
  driverShowsGpu: true,
  gpus: majors.map((major, index) => ({ name: "GPU", memory: (index + 1) * GIB, capability: [major, 0] })),
});

function choose(machine: Partial<Machine>, options: Partial<HardwareOptions> = {}, localRank = 0, localSize = 1) {
  const auto = { device: "auto", dtype: "auto", threads: null, memory_limit: null } as const;
  return hardwareOn({ ...LAPTOP, ...machine }, { ...auto, ...options }, { localRank, localSize });
}

it.each<[Partial<Machine>, string, string]>([
  [{}, "cpu", "float32"],
  [{ cpuHasBfloat16: true, cpuPrefersBfloat16: true }, "cpu", "bfloat16"],
  [{ cpuHasBfloat16: true }, "cpu", "float32"],
  [{ mps: true }, "cpu", "float32"],
  [withGpus(8), "cuda:0", "bfloat16"],
  [{ ...withGpus(7), cpuPrefersBfloat16: true }, "cuda:0", "float32"],
])("on %j chooses %s and %s", (machine, device, dtype) => {
  expect(choose(machine)).toMatchObject({ device, dtype, notices: [] });
});

it("gives each local rank its own GPU, and a share of the host", () => {
  const shared = { threads: 4, hostMemory: 42.5 * GIB };
  expect(choose(withGpus(7, 9), {}, 1, 2)).toMatchObject({
    device: "cuda:1",
    dtype: "float32",
    memory: 2 * GIB,
    ...shared,
  });
  expect(choose({}, {}, 1, 2)).toMatchObject({ device: "cpu", memory: 42.5 * GIB, ...shared });
  expect(choose({}, { memory_limit: 3 }, 0, 16)).toMatchObject({ memory: 3 * GIB, threads: 1 });
});

it("plans for what other programs have left of a GPU, unless it is given a limit", async () => {
  const machine = { ...LAPTOP, gpus: [{ name: "GPU", memory: 80 * GIB, capability: [9, 0] }] };
  const available = (memory_limit) =>
    availableOn(
      machine,
      { device: "auto", dtype: "auto", threads: null, memory_limit },
      { localRank: 0, localSize: 1 },
    );
  const notices = ["30.0 GiB of cuda:0 is in use already, so the plan has 50.0 GiB."];
  expect(await available(null)).toMatchObject({ memory: 50 * GIB, notices });
  expect(await available(60)).toMatchObject({ memory: 60 * GIB, notices: [] });
});

it("says when a GPU goes unused, unless the CPU was asked for", () => {
  expect(choose({ driverShowsGpu: true }).notices).toEqual([expect.stringContaining("built without CUDA")]);
  expect(choose(withGpus()).notices).toEqual([expect.stringContaining("driver")]);
  expect(choose(withGpus(8), { device: "cpu" })).toMatchObject({ device: "cpu", notices: [] });
});

it("computes in bfloat16 without the instructions if asked to, and says that it is slower", () => {
  expect(choose({}, { dtype: "bfloat16" })).toMatchObject({
    dtype: "bfloat16",
    notices: [expect.stringContaining("slower")],
  });
});

it("refuses a device that is not there, or not there for every rank", () => {
  expect(() => choose({}, { device: "cuda" })).toThrow("--device cuda is not available: no NVIDIA GPU");
  expect(() => choose({}, { device: "mps" })).toThrow("--device mps is not available");
  expect(() => choose({ mps: true }, { device: "mps" }, 0, 2)).toThrow("--processes 1");
  expect(() => choose(withGpus(8, 8), {}, 0, 3)).toThrow("3 processes for 2 visible GPUs");
  expect(choose({ mps: true }, { device: "mps" }).device).toBe("mps");
});

it.each<[Record<string, string>, number]>([
  [{}, Number.POSITIVE_INFINITY],
  [{ "cpu.max": "max 100000\n" }, Number.POSITIVE_INFINITY],
  [{ "cpu.max": "150000 100000\n" }, 1.5],
  [{ "job/cpu.max": "400000 100000\n", "job/step/cpu.max": "max 100000\n" }, 4],
  [{ "cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n" }, 2],
  [{ "cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n" }, Number.POSITIVE_INFINITY],
])("reads the CPU quota in %j", async (groups, cores) => {
  const root = await scratchFolder();
  const files = Object.entries(groups).map(([path, text]) => [`sys/fs/cgroup/${path}`, text]);
  for (const [path, text] of [...files, ["proc/self/cgroup", "0::/job/step\n"]]) {
    await mkdir(dirname(join(root, path)), { recursive: true });
    await writeFile(join(root, path), text);
  }
  expect(cpuQuota(root)).toBe(cores);
});
