// The environment `self-play`: it answers a role's lookups. The rewards are given once the episode is over.
import type { StepInput, StepResult } from "../../index.js";
import { Graph } from "./graph.js";
import { lookUp } from "./lookups.js";
import type { Swarm } from "./settings.js";

type LookupOptions = { graph: string; swarm: Swarm };

/** Workers get the graph that the run has read, whatever becomes of its file. As text it is one line of run_config.json. */
export function lookupOptions({ edges, nodes }: Graph, swarm: Swarm): LookupOptions {
  return { graph: JSON.stringify({ edges, nodes: [...nodes] }), swarm };
}

let graph: Graph | undefined;

/** The tool is described in the prompt and answered as the user, so that the judge can hold the very same chat. */
export function step({ calls, options }: StepInput<undefined, LookupOptions>): StepResult {
  if (calls.length === 0) return { done: true };
  if (!graph) {
    const { edges, nodes } = JSON.parse(options.graph);
    graph = new Graph(edges, nodes);
  }
  const { text, failed } = lookUp(graph, options.swarm, calls);
  return { observation: [{ role: "user", content: text }], failed };
}
