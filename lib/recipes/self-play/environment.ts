// The environment `self-play`: it answers a role's lookups. The rewards are given once the episode is over.
import type { StepInput, StepResult } from "../../index.js";
import type { Graph } from "./graph.js";
import { readGraph } from "./graph-file.js";
import type { Swarm } from "./settings.js";
import { lookUp } from "./swarm.js";

export type LookupOptions = { graph_path: string; swarm: Swarm };

let graph: Promise<Graph> | undefined;

/** The tool is described in the prompt and answered as the user, so that the judge can hold the very same chat. */
export async function step({ calls, options }: StepInput<undefined, LookupOptions>): Promise<StepResult> {
  if (calls.length === 0) return { done: true };
  graph ??= readGraph(options.graph_path).then((read) => read.graph);
  const { text, failed } = lookUp(await graph, options.swarm, calls);
  return { observation: [{ role: "user", content: text }], failed };
}
