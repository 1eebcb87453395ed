// What a CUDA build needs besides libtorch.
import { spawnSync } from "node:child_process";
import { existsSync, readdirSync, readFileSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { cacheFolder, fillCache } from "./cache.js";
import { findFlashInfer } from "./flashinfer.js";
import { findProgram, reasonOf, say } from "./programs.js";
import { fetchNvidiaWheels } from "./wheel.js";

/** @param {string} libtorch */
export function hasCuda(libtorch) {
  return existsSync(join(libtorch, "lib/libtorch_cuda.so"));
}

/**
 * A header from the NVIDIA wheels that are unpacked in a folder.
 * @param {string} folder
 * @param {string} name
 */
function findHeader(folder, name) {
  const wheels = join(folder, "nvidia");
  const parts = existsSync(wheels) ? readdirSync(wheels) : [];
  return parts.map((part) => join(wheels, part, "include", name)).find(existsSync);
}

/**
 * The version of the CUDA runtime that is installed beside a libtorch, if there is one.
 * @param {string} libtorch
 */
export function runtimeVersion(libtorch) {
  const header = findHeader(join(libtorch, ".."), "cuda_runtime_api.h");
  const number = Number(header && readFileSync(header, "utf8").match(/#define CUDART_VERSION +(\d+)/)?.[1]);
  return number ? { major: Math.floor(number / 1000), minor: (number % 1000) / 10 } : undefined;
}

/**
 * The machine's own nvcc, if it has one for this CUDA.
 * @param {number} major
 */
function findNvcc(major) {
  const { CUDACXX, CUDA_HOME, CUDA_PATH } = process.env;
  const home = CUDA_HOME || CUDA_PATH;
  const places = [CUDACXX, home && join(home, "bin/nvcc"), findProgram("nvcc"), !home && "/usr/local/cuda/bin/nvcc"];
  return places
    .filter((place) => typeof place === "string")
    .find(
      (place) => place && spawnSync(place, ["--version"], { encoding: "utf8" }).stdout?.includes(`release ${major}.`),
    );
}

/**
 * NVIDIA's packages of one CUDA version, in the cache. They are pinned together, since they do not pin each other.
 * @param {string} name The name of their folder in the cache.
 * @param {string[]} packages
 * @param {{ major: number, minor: number }} version
 */
async function fetchPackages(name, packages, { major, minor }) {
  const target = join(cacheFolder(), `${name}-${major}.${minor}`);
  const isWhole = () => findHeader(target, "crt/host_defines.h") !== undefined;
  if (isWhole()) return target;
  const requirements = packages.map((each) => `nvidia-${each}==${major}.${minor}.*`);
  /** @type {Parameters<typeof fillCache>[1]} */
  const fill = async (contents, scratch) => {
    await fetchNvidiaWheels(requirements, contents, scratch);
    // nvcc looks for libraries in lib64, but the packages put them in lib.
    const toolkit = join(contents, `nvidia/cu${major}`);
    if (existsSync(join(toolkit, "bin/nvcc"))) symlinkSync("lib", join(toolkit, "lib64"));
  };
  try {
    await fillCache(target, fill, isWhole);
  } catch (error) {
    throw new Error(
      `There is no nvcc for CUDA ${major}, and pip could not fetch NVIDIA's packages: ${reasonOf(error)}. ` +
        `Install the CUDA ${major} toolkit, or set CUDACXX to its nvcc`,
    );
  }
  return target;
}

/**
 * The entries of CMake's cache that decide on CUDA.
 * @param {string} libtorch
 * @param {number | undefined} cuda The version that is wanted.
 * @returns {Promise<Record<string, string>>}
 */
export async function cudaSettings(libtorch, cuda) {
  if (!hasCuda(libtorch)) {
    if (cuda) say(`${libtorch} is a CPU libtorch, so no GPU will be used. To get a CUDA one: unset LIBTORCH`);
    return {};
  }
  if (!cuda) return { COHORT_CUDA: "OFF" };
  const version = runtimeVersion(libtorch);
  const own = findNvcc(version?.major ?? cuda);
  /** @param {string} NVCC */
  const compiledBy = async (NVCC) => ({
    COHORT_CUDA: "ON",
    CUDA_HEADERS: "",
    NVCC,
    FLASHINFER: await findFlashInfer(),
  });
  if (own) return compiledBy(own);
  if (!version) return { COHORT_CUDA: "ON", CUDA_HEADERS: "" };
  if (version.major >= 13) {
    const folder = await fetchPackages("nvcc", ["cuda-nvcc", "nvvm", "cuda-crt", "cuda-cccl", "cuda-runtime"], version);
    return compiledBy(join(folder, `nvidia/cu${version.major}/bin/nvcc`));
  }
  // For CUDA 12, the package of that name has headers but no compiler.
  say(
    "There is no nvcc for CUDA 12, so the fused CUDA kernels are left out, with paged attention and CUDA graphs. The CUDA 12 toolkit has one.",
  );
  const headers = await fetchPackages("cuda-headers", ["cuda-nvcc-cu12", "cuda-cccl-cu12"], version);
  return { COHORT_CUDA: "ON", CUDA_HEADERS: headers };
}
