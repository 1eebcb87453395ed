import { spawnSync } from "node:child_process";
import { existsSync, readdirSync, readFileSync, renameSync } from "node:fs";
import { join, resolve } from "node:path";
import { cacheFolder, fillCache } from "./cache.js";
import { hasCuda, runtimeVersion } from "./cuda.js";
import { findProgram, reasonOf } from "./programs.js";
import { SUPPORTED } from "./variants.js";
import { downloadWheel, fetchNvidiaWheels, pipWheel, unpackLibtorch } from "./wheel.js";

/** @typedef {import("./variants.js").Variant} Variant */

const VERSION_HEADERS = ["include/torch/headeronly/version.h", "include/torch/csrc/api/include/torch/version.h"];
const LOCATE_TORCH = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])";

/**
 * Why a folder is no libtorch that we can build against, if it is not.
 * @param {string} folder
 */
function faultOf(folder) {
  const header = VERSION_HEADERS.map((name) => join(folder, name)).find(existsSync);
  const hasLibrary = ["so", "dylib"].some((ending) => existsSync(join(folder, "lib", `libtorch_cpu.${ending}`)));
  if (!header || !hasLibrary) return "does not hold libtorch's lib and include folders";
  const text = readFileSync(header, "utf8");
  const version = ["MAJOR", "MINOR"].map((part) => Number(text.match(`TORCH_VERSION_${part} (\\d+)`)?.[1]));
  const [foundMajor, minor = 0] = version;
  const { major, oldestMinor, newestMinor } = SUPPORTED;
  if (foundMajor === major && minor >= oldestMinor && minor <= newestMinor) return undefined;
  return `holds libtorch ${version.join(".")}, and Cohort needs ${major}.${oldestMinor} to ${major}.${newestMinor}`;
}

/** @param {Variant} variant */
function installedPyTorch({ cuda }) {
  const python = findProgram("python3", "python");
  const folder = python && spawnSync(python, ["-c", LOCATE_TORCH], { encoding: "utf8" }).stdout?.trim();
  if (!folder) throw new Error("none was found");
  // Its libtorch needs a newer C++ library than the one that Node loads.
  const condaRecords = join(folder, "../../../../conda-meta");
  if (existsSync(condaRecords) && readdirSync(condaRecords).some((name) => name.startsWith("libtorch-"))) {
    throw new Error(`${folder} is conda's build, which Node cannot load`);
  }
  const fault = faultOf(folder);
  if (fault) throw new Error(`${folder} ${fault}`);
  if (cuda && !hasCuda(folder)) throw new Error(`${folder} is for the CPU only`);
  const runtime = runtimeVersion(folder)?.major ?? 0;
  if (cuda && runtime > cuda) throw new Error(`${folder} is for CUDA ${runtime}, and this machine needs ${cuda}`);
  return folder;
}

/**
 * The libtorch in a folder of the cache. A CUDA one lies one level down, where it finds `nvidia` beside it.
 * @param {string} entry
 */
function libtorchIn(entry) {
  return [entry, join(entry, "torch")].find((folder) => !faultOf(folder));
}

/**
 * @param {Variant} variant
 * @param {string} target
 * @param {(folder: string) => Promise<string>} getWheel
 */
async function install(variant, target, getWheel) {
  /** @type {Parameters<typeof fillCache>[1]} */
  const fill = async (contents, scratch) => {
    const unpacked = join(scratch, "torch");
    const requirements = await unpackLibtorch(await getWheel(scratch), unpacked);
    const fault = faultOf(unpacked);
    if (fault) throw new Error(`the wheel ${fault}`);
    if (!hasCuda(unpacked)) {
      if (variant.cuda) throw new Error("the wheel is for the CPU only");
      return renameSync(unpacked, contents);
    }
    // Even its CPU library needs NVIDIA's.
    if (requirements.length === 0) throw new Error("the wheel has libtorch_cuda.so, and names no NVIDIA libraries");
    await fetchNvidiaWheels(requirements, contents, scratch);
    renameSync(unpacked, join(contents, "torch"));
  };
  await fillCache(target, fill, () => libtorchIn(target) !== undefined);
  return libtorchIn(target) ?? target;
}

/**
 * Finds libtorch, or fetches it into the cache.
 * @param {Variant} variant
 * @returns {Promise<string>} The folder that holds lib and include.
 */
export async function findLibtorch(variant) {
  if (process.env.LIBTORCH) {
    const folder = resolve(process.env.LIBTORCH);
    const fault = faultOf(folder);
    if (fault) throw new Error(`LIBTORCH is ${folder}, which ${fault}. Correct it, or run: unset LIBTORCH`);
    return folder;
  }
  const cached = join(cacheFolder(), variant.name);
  const known = libtorchIn(cached);
  if (known) return known;

  const { archive, requirement, index } = variant;
  const sources = {
    "an installed PyTorch": () => installedPyTorch(variant),
    "the official archive": archive && (() => install(variant, cached, (folder) => downloadWheel(archive, folder))),
    pip: () => install(variant, cached, (folder) => pipWheel(requirement, folder, index)),
  };
  const tried = [];
  for (const [name, source] of Object.entries(sources)) {
    try {
      if (source) return await source();
    } catch (error) {
      tried.push(`  ${name}: ${reasonOf(error)}\n`);
    }
  }
  throw new Error(
    `libtorch is missing. Tried:\n${tried.join("")}` +
      `Set LIBTORCH to a folder with libtorch's lib and include, or run: pip install ${requirement}` +
      (index ? ` --extra-index-url ${index}` : "") +
      (variant.cuda ? "\nTo build for the CPU instead, set COHORT_CUDA=0" : ""),
  );
}
