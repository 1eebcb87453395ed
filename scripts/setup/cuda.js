// What a CUDA build needs besides libtorch.
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { cacheFolder, fillCache } from "./cache.js";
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

/** In the places where native/cuda.cmake looks. */
function findNvcc() {
  const { CUDACXX, CUDA_HOME, CUDA_PATH } = process.env;
  const home = CUDA_HOME || CUDA_PATH || "/usr/local/cuda";
  return findProgram("nvcc") ?? [CUDACXX ?? "", join(home, "bin/nvcc")].find(existsSync);
}

/**
 * PyTorch's NVIDIA wheels lack a few headers that their own include, and which otherwise come with nvcc.
 * @param {{ major: number, minor: number }} version
 */
async function fetchHeaders({ major, minor }) {
  const target = join(cacheFolder(), `cuda-headers-${major}.${minor}`);
  const isWhole = (folder = target) => findHeader(folder, "crt/host_defines.h") !== undefined;
  if (isWhole()) return target;
  const names = major >= 13 ? ["crt", "cccl"] : ["nvcc-cu12", "cccl-cu12"];
  const requirements = names.map((name) => `nvidia-cuda-${name}==${major}.${minor}.*`);
  try {
    await fillCache(target, (contents, scratch) => fetchNvidiaWheels(requirements, contents, scratch), isWhole);
  } catch (error) {
    throw new Error(`CUDA's headers are missing, and pip could not fetch them: ${reasonOf(error)}. Install nvcc`);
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
  if (findNvcc() || !version) return { COHORT_CUDA: "ON", CUDA_HEADERS: "" };
  say("There is no nvcc, so the fused CUDA kernels are left out.");
  return { COHORT_CUDA: "ON", CUDA_HEADERS: await fetchHeaders(version) };
}
