// Makes a fresh clone or an installed package ready to run. In a clone it starts before any package is installed, so
// those are imported only when used.
import { checkBuildTools } from "./addon.js";
import { compileEngine, mustCompile, usePrebuilt } from "./engine.js";
import { wantedCuda } from "./gpu.js";
import { isCheckout } from "./package-root.js";
import { checkCompiled, checkNode, compileTypeScript, installPackages } from "./packages.js";
import { reasonOf, say } from "./programs.js";

/** @param {boolean} inCheckout */
const usage = (inCheckout) =>
  `Usage: cohort setup [--from-source]${inCheckout ? " [--tests]" : ""}

Finds or fetches libtorch and, unless a prebuilt engine suits this machine, compiles one.

  --from-source  Compile even if there is a prebuilt engine.${inCheckout ? "\n  --tests        Build the native tests too." : ""}`;

/**
 * @param {string} root
 * @param {string[]} args
 * @returns {Promise<number>} The exit status.
 */
export async function setUp(root, args) {
  const inCheckout = isCheckout(root);
  if (args.includes("--help") || args.includes("-h")) {
    console.log(usage(inCheckout));
    return 0;
  }
  if (args.some((arg) => arg !== "--from-source" && !(inCheckout && arg === "--tests"))) {
    say(usage(inCheckout));
    return 2;
  }
  const withTests = args.includes("--tests");
  const fromSource = withTests || args.includes("--from-source") || mustCompile(root);
  try {
    // The cheap checks come first, so that nobody waits for a download to learn that CMake is missing.
    checkNode(process.versions.node);
    if (fromSource) checkBuildTools();
    const cuda = wantedCuda();
    if (inCheckout) await installPackages(root);
    else checkCompiled(root);
    if (fromSource || !(await usePrebuilt(root, cuda))) await compileEngine(root, cuda, withTests);
    if (inCheckout) await compileTypeScript(root);
    return 0;
  } catch (error) {
    say(`Set-up failed. ${reasonOf(error)}`);
    return 1;
  }
}
