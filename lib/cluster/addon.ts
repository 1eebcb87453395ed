import type { ClusterAddon } from "../../bindings/cluster-types.js";
import { loadAddon } from "../../bindings/load.js";
import { packageRoot } from "../shared/paths.js";

export function clusterAddon(): ClusterAddon {
  return loadAddon(packageRoot) as unknown as ClusterAddon;
}
