import type { ClusterAddon } from "../../bindings/cluster-types.js";
import type { Addon } from "../../bindings/types.js";
import { addon } from "../shared/addon.js";

export const clusterAddon = () => addon() as Addon & ClusterAddon;
