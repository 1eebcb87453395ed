// Makes a fresh clone ready to run. It starts before any package is installed, so those are imported only when used.
import { dirname } from "node:path";
import { fileURLToPath } from "node:url";
import { buildAddon, checkBuildTools } from "./setup/addon.js";
import { cudaSettings } from "./setup/cuda.js";
import { wantedCuda } from "./setup/gpu.js";
import { findLibtorch } from "./setup/libtorch.js";
import { checkNode, compileTypeScript, installPackages } from "./setup/packages.js";
import { reasonOf, say } from "./setup/programs.js";
import { chooseVariant } from "./setup/variants.js";

const root = dirname(dirname(fileURLToPath(import.meta.url)));
const args = process.argv.slice(2);

if (args.some((arg) => arg !== "--tests")) {
  say("Usage: node scripts/setup.js [--tests]");
  process.exit(2);
}

try {
  // The cheap checks come first, so that nobody waits for a download to learn that CMake is missing.
  checkNode(process.versions.node);
  checkBuildTools();
  const cuda = wantedCuda();
  await installPackages(root);
  const libtorch = await findLibtorch(chooseVariant(cuda));
  await buildAddon(root, { LIBTORCH: libtorch, ...(await cudaSettings(libtorch, cuda)) }, args.includes("--tests"));
  await compileTypeScript(root);
} catch (error) {
  say(`Set-up failed. ${reasonOf(error)}`);
  process.exitCode = 1;
}
