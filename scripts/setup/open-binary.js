// Loads a prebuilt binary, which has no RPATH, against a libtorch that may lie anywhere.
import { createRequire } from "node:module";
import { constants } from "node:os";
import { join } from "node:path";
import { reasonOf } from "./programs.js";

const IS_MAC = process.platform === "darwin";
/** Node does not name this flag. */
const RTLD_NODELETE = IS_MAC ? 0x80 : 0x1000;

/**
 * Node opens any library, finds that it is no addon, and closes it. The flag keeps it in the process all the same.
 * @param {string} path
 */
function preload(path) {
  try {
    process.dlopen({ exports: {} }, path, constants.dlopen.RTLD_LAZY | RTLD_NODELETE);
  } catch (error) {
    if (!reasonOf(error).includes("did not self-register")) throw error;
  }
}

/**
 * The system's linker looks first among the libraries that are loaded already, and so the binary gets these.
 * @param {import("./binaries.js").Prebuilt} binary
 * @param {string} libtorch
 * @returns {unknown} The addon.
 */
export function openBinary({ path, record }, libtorch) {
  for (const name of ["c10", "torch_cpu", ...(record.cuda ? ["torch_cuda"] : [])]) {
    preload(join(libtorch, "lib", `lib${name}.${IS_MAC ? "dylib" : "so"}`));
  }
  return createRequire(import.meta.url)(path);
}
