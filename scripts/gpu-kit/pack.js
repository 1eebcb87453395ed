// Packs all that a GPU machine without Node or a network needs: npm run gpu-kit -- FOLDER
import { execFileSync } from "node:child_process";
import {
  copyFileSync,
  cpSync,
  existsSync,
  mkdirSync,
  mkdtempSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
} from "node:fs";
import { tmpdir } from "node:os";
import { basename, dirname, join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { cacheFolder } from "../setup/cache.js";
import { fetchFlashInfer } from "../setup/flashinfer.js";
import { reasonOf, say } from "../setup/programs.js";
import { pipDownload, unpack } from "../setup/wheel.js";

const root = dirname(dirname(dirname(fileURLToPath(import.meta.url))));
/** Keeps the kit small enough to upload together with a checkout, within 64 MiB. */
const MAX_MIB = 54;
/** The linters, the compiler, types, and what only S3 and the recipes' scoring use. */
const UNNEEDED_PACKAGES =
  /^node_modules\/(\.|@biomejs|@?typescript|@types|@aws|@smithy|@photostructure|playwright|katex|lightningcss-)/;
/** Duplicate builds of packages, in formats that Node does not load. */
const OTHER_FORMS = /^node_modules\/(esbuild\/bin|zod\/src|.*\/umd-min|.*\.wasm\.base64-.*)$/;
const UNNEEDED_FILES = /\.(map|md|d\.[cm]?ts|tsbuildinfo)$/;
/** TRL, and those of its requirements that a machine with transformers, PEFT and accelerate lacks. All are pure Python. */
const PINNED_WHEELS = ["trl", "datasets"];
const OTHER_WHEELS = ["dill==0.4.1", "multiprocess==0.70.19"];

/** @param {string} path Relative to the package root. */
function isNeeded(path) {
  const isOtherPlatform = /^tokenizers\..*\.node$/.test(basename(path)) && !path.endsWith(".linux-x64-gnu.node");
  return !(
    UNNEEDED_PACKAGES.test(path) ||
    OTHER_FORMS.test(path) ||
    UNNEEDED_FILES.test(path) ||
    isOtherPlatform ||
    path.includes("musl")
  );
}

/** @param {string} target */
function copyProject(target) {
  const listed = execFileSync("git", ["ls-files", "-z", "--cached", "--others", "--exclude-standard"], { cwd: root });
  const files = String(listed)
    .split("\0")
    .filter((name) => name && !name.startsWith("docs/") && existsSync(join(root, name)));
  for (const name of files) cpSync(join(root, name), join(target, name));
  for (const name of ["dist", "node_modules"]) {
    cpSync(join(root, name), join(target, name), {
      recursive: true,
      filter: (path) => isNeeded(path.slice(root.length + 1)),
    });
  }
}

/**
 * @param {string} target A folder for PYTHONPATH.
 * @param {string} scratch
 */
async function unpackWheels(target, scratch) {
  const pins = readFileSync(join(root, "test/oracles/requirements.txt"), "utf8").split("\n");
  const pinned = pins.filter((pin) => PINNED_WHEELS.some((name) => pin.startsWith(`${name}==`)));
  const request = [...pinned, ...OTHER_WHEELS, "--no-deps", "--python-version=3.12"];
  for (const wheel of await pipDownload(request, scratch)) await unpack(wheel, /^(.*[^/])$/, target);
}

/**
 * @param {string} folder
 * @param {string} scratch
 */
async function pack(folder, scratch) {
  if (`${process.platform}-${process.arch}` !== "linux-x64") throw new Error("it has to be packed on Linux on x64");
  const kit = join(scratch, "kit");
  copyProject(join(kit, "cohort"));
  cpSync(process.execPath, join(kit, "bin/node"), { dereference: true });
  execFileSync("strip", [join(kit, "bin/node")]);
  await unpackWheels(join(kit, "python"), mkdtempSync(join(scratch, "wheels-")));
  // run.js gives the build this cache.
  const flashInfer = await fetchFlashInfer(cacheFolder());
  cpSync(flashInfer, join(kit, "cache", basename(flashInfer)), { recursive: true });

  say("Compressing...");
  const archive = join(folder, "kit.tar.xz");
  mkdirSync(folder, { recursive: true });
  const xz = "xz --threads=0 --x86 --lzma2=preset=6";
  execFileSync("tar", ["--create", "--owner=0", "--group=0", "-I", xz, "-f", archive, "-C", kit, ...readdirSync(kit)]);
  copyFileSync(join(root, "scripts/gpu-kit/run.sh"), join(folder, "run.sh"));
  const mebibytes = statSync(archive).size / 2 ** 20;
  if (mebibytes > MAX_MIB) throw new Error(`${archive} is ${mebibytes.toFixed(1)} MiB, and may be ${MAX_MIB}`);
  say(
    `Packed ${mebibytes.toFixed(1)} MiB. Copy ${folder} to the GPU machine, and there run: bash ${basename(folder)}/run.sh RESULTS_FOLDER`,
  );
}

const [named, ...rest] = process.argv.slice(2);
if (!named || named.startsWith("-") || rest.length > 0) {
  say("Usage: npm run gpu-kit -- FOLDER");
  process.exit(2);
}
const scratch = mkdtempSync(join(tmpdir(), "cohort-kit-"));
try {
  // npm runs scripts in the package's folder, so resolve against the folder where the user ran it.
  await pack(resolve(process.env.INIT_CWD ?? "", named), scratch);
} catch (error) {
  say(`The kit was not packed: ${reasonOf(error)}`);
  process.exitCode = 1;
} finally {
  rmSync(scratch, { recursive: true, force: true });
}
