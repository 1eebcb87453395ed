import { createRequire } from "node:module";
import type { Addon } from "./types.js";

/** Finds the addon under `root`, in `build/Release` or `prebuilds/`. Node loads it only once. */
export function loadAddon(root: string): Addon {
  const findAndLoad: (folder: string) => Addon = createRequire(import.meta.url)("node-gyp-build");
  return findAndLoad(root);
}
