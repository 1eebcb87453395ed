import type { RunConfig } from "./schema.js";

/** The processes that train. Batch sizes count these, and not the dedicated samplers. */
export function trainerCount(config: Pick<RunConfig, "processes" | "sampler_processes">): number {
  return config.processes - config.sampler_processes;
}
