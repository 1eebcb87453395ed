import { spawnSync } from "node:child_process";
import { existsSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, renameSync, rmSync, statSync } from "node:fs";
import { homedir } from "node:os";
import { dirname, join, resolve } from "node:path";
import { findProgram, reasonOf } from "./programs.js";
import { chooseVariant, SUPPORTED } from "./variants.js";
import { downloadWheel, pipWheel, unpackLibtorch } from "./wheel.js";

/** @typedef {import("./variants.js").Variant} Variant */

const STAGING_PREFIX = ".libtorch-partial-";
const ABANDONED_AFTER_MS = 24 * 60 * 60 * 1000;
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

function cacheFolder() {
  const { COHORT_CACHE_DIR, XDG_CACHE_HOME } = process.env;
  return resolve(COHORT_CACHE_DIR || join(XDG_CACHE_HOME || join(homedir(), ".cache"), "cohort"));
}

function installedPyTorch() {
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
  return folder;
}

/**
 * A folder to work in, beside the result so that a rename can finish the job. Clears away what killed runs left.
 * @param {string} cache
 */
function makeStaging(cache) {
  try {
    mkdirSync(cache, { recursive: true });
    for (const name of readdirSync(cache).filter((each) => each.startsWith(STAGING_PREFIX))) {
      const modified = statSync(join(cache, name), { throwIfNoEntry: false })?.mtimeMs ?? 0;
      if (Date.now() - modified > ABANDONED_AFTER_MS) rmSync(join(cache, name), { recursive: true, force: true });
    }
    return mkdtempSync(join(cache, STAGING_PREFIX));
  } catch (error) {
    throw new Error(`the cache cannot be written (${reasonOf(error)}); set COHORT_CACHE_DIR to another folder`);
  }
}

/**
 * @param {Variant} variant
 * @param {string} target Appears whole or not at all.
 * @param {(folder: string) => Promise<string>} getWheel
 */
async function install(variant, target, getWheel) {
  const staging = makeStaging(dirname(target));
  try {
    const unpacked = join(staging, "libtorch");
    await unpackLibtorch(await getWheel(staging), unpacked);
    const fault = faultOf(unpacked);
    if (fault) throw new Error(`the wheel ${fault}`);
    const unwanted = variant.unwanted.find((name) => existsSync(join(unpacked, "lib", name)));
    if (unwanted) throw new Error(`the wheel has ${unwanted}, which works only in a full install of PyTorch`);
    // Another set-up may have finished first.
    if (faultOf(target)) {
      rmSync(target, { recursive: true, force: true });
      renameSync(unpacked, target);
    }
    return target;
  } finally {
    rmSync(staging, { recursive: true, force: true });
  }
}

/**
 * Finds libtorch, or fetches it into the cache.
 * @param {Variant} variant
 * @returns {Promise<string>} The folder that holds lib and include.
 */
export async function findLibtorch(variant = chooseVariant()) {
  if (process.env.LIBTORCH) {
    const folder = resolve(process.env.LIBTORCH);
    const fault = faultOf(folder);
    if (fault) throw new Error(`LIBTORCH is ${folder}, which ${fault}. Correct it, or run: unset LIBTORCH`);
    return folder;
  }
  const cached = join(cacheFolder(), variant.name);
  if (!faultOf(cached)) return cached;

  const { archive, requirement } = variant;
  const sources = {
    "an installed PyTorch": installedPyTorch,
    "the official archive": archive && (() => install(variant, cached, (folder) => downloadWheel(archive, folder))),
    pip: () => install(variant, cached, (folder) => pipWheel(requirement, folder)),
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
      `Set LIBTORCH to a folder with libtorch's lib and include, or run: pip install ${requirement}`,
  );
}
