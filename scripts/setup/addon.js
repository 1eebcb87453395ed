import { existsSync, readFileSync, rmSync } from "node:fs";
import { availableParallelism, totalmem } from "node:os";
import { join } from "node:path";
import { findProgram, run } from "./programs.js";

const BYTES_PER_JOB = 1.5 * 2 ** 30;
/** CMake writes one of these last, when it has configured without an error. */
const BUILD_FILES = ["build.ninja", "Makefile"];

export function checkBuildTools() {
  const missing = [
    { what: "a C++ compiler", programs: ["g++", "clang++"], apt: "g++", mac: "xcode-select --install" },
    { what: "CMake", programs: ["cmake"], apt: "cmake", mac: "brew install cmake" },
    { what: "Ninja or Make", programs: ["ninja", "make"], apt: "ninja-build", mac: "brew install ninja" },
  ].filter(({ programs }) => !findProgram(...programs));
  if (missing.length === 0) return;
  const command =
    process.platform === "darwin"
      ? missing.map(({ mac }) => mac).join(" && ")
      : `sudo apt-get install ${missing.map(({ apt }) => apt).join(" ")}`;
  throw new Error(`Missing from the PATH: ${missing.map(({ what }) => what).join(", ")}. To install: ${command}`);
}

/**
 * @param {number} cores
 * @param {number} memoryBytes
 */
export function jobCount(cores, memoryBytes) {
  return Math.max(1, Math.min(cores, Math.floor(memoryBytes / BYTES_PER_JOB)));
}

/**
 * @param {string} build
 * @param {Record<string, string>} wanted Entries of CMake's cache.
 */
function isConfigured(build, wanted) {
  const cache = join(build, "CMakeCache.txt");
  if (!existsSync(cache) || !BUILD_FILES.some((name) => existsSync(join(build, name)))) return false;
  const entries = [...readFileSync(cache, "utf8").matchAll(/^(\w+):\w+=(.*)$/gm)];
  const found = new Map(entries.map(([, name, value]) => [name, value]));
  return found.has("CMAKE_JS_INC") && Object.entries(wanted).every(([name, value]) => found.get(name) === value);
}

/**
 * @param {string} root
 * @param {Record<string, string>} settings
 */
async function configure(root, settings) {
  // The old cache would keep the paths of the libraries that it found in another libtorch.
  for (const name of ["CMakeCache.txt", "CMakeFiles", ...BUILD_FILES]) {
    rmSync(join(root, "build", name), { recursive: true, force: true });
  }
  const ccache = findProgram("ccache");
  const options = Object.entries({ ...settings, CMAKE_CXX_COMPILER_LAUNCHER: ccache })
    .filter(([, value]) => value)
    .map(([name, value]) => `--CD${name}=${value}`);
  // cmake-js picks Ninja by itself when it is there.
  const command = [
    process.execPath,
    "node_modules/cmake-js/bin/cmake-js",
    "configure",
    "--log-level=error",
    ...options,
  ];
  if (!(await run("Configuring the native build", command, root))) {
    throw new Error("CMake could not configure the build. Mend what it reports above, then run: npm run setup");
  }
}

/**
 * @param {string} root
 * @param {Record<string, string>} settings Entries of CMake's cache, LIBTORCH among them.
 * @param {boolean} withTests
 */
export async function buildAddon(root, settings, withTests) {
  const build = join(root, "build");
  if (!isConfigured(build, { ...settings, CMAKE_HOME_DIRECTORY: root })) await configure(root, settings);
  const memory = Math.min(totalmem(), process.constrainedMemory() || Number.POSITIVE_INFINITY);
  const jobs = process.env.CMAKE_BUILD_PARALLEL_LEVEL || String(jobCount(availableParallelism(), memory));
  const targets = withTests ? ["all", "native_tests"] : ["all"];
  const command = ["cmake", "--build", build, "--parallel", jobs, "--target", ...targets];
  if (!(await run("Building the native engine", command, root))) {
    throw new Error(
      "The native engine did not build; the errors are above. It needs a C++20 compiler, such as g++ 12. " +
        "To start clean, one job at a time: rm -rf build && CMAKE_BUILD_PARALLEL_LEVEL=1 npm run setup",
    );
  }
}
