// The sub-agents of a role: its calls of `neighbors`, dealt out within the swarm's limits, and a count of what they did.
import type { ChatMessage, ToolCall } from "../../index.js";
import { chunks, isRecord, parseTurn, sum } from "../kit.js";
import { type Edge, type Graph, keyOf } from "./graph.js";
import type { Swarm } from "./settings.js";

const TOOL = "neighbors";
const MOST_EDGES_SHOWN = 24;

export const callsPerTurn = (swarm: Swarm) => Math.min(swarm.max_agents, swarm.max_breadth) * swarm.tools_per_agent;
export const callText = (node: string) =>
  `<tool_call>${JSON.stringify({ name: TOOL, arguments: { node } })}</tool_call>`;
export const callsIn = (text: string) => parseTurn(text, "tagged").calls;
export const factLine = ({ src, rel, dst }: Edge) => `${src} ${rel} ${dst}`;

/** The edges that lead away from `node` within `depth` hops, nearest first, and then those into it. */
export function neighbors(graph: Graph, node: string, depth: number): Edge[] {
  const hops = new Map([[node, 0]]);
  const edges: Edge[] = [];
  for (const [reached, distance] of hops) {
    if (distance === depth) break;
    for (const edge of graph.from(reached)) {
      edges.push(edge);
      if (!hops.has(edge.dst)) hops.set(edge.dst, distance + 1);
    }
  }
  return [...new Set([...edges, ...graph.into(node)])];
}

/** The node that a call asks about, or what is wrong with it. */
function readCall(graph: Graph, { name, arguments: { node }, error }: ToolCall): { node: string } | { error: string } {
  if (error !== undefined) return { error };
  if (name !== TOOL || typeof node !== "string") return { error: `the one tool is ${TOOL}, and it takes a node` };
  return graph.nodes.has(node) ? { node } : { error: `the graph has no node ${JSON.stringify(node)}` };
}

/** What a turn's calls bring. An edge is shown once. */
export function lookUp(graph: Graph, swarm: Swarm, calls: readonly ToolCall[]): { text: string; failed: boolean } {
  const [limit, shown] = [callsPerTurn(swarm), new Set<string>()];
  const read = calls.slice(0, limit).map((call) => readCall(graph, call));
  const lines = read.flatMap((call) => {
    if ("error" in call) return `Error: ${call.error}.`;
    const edges = neighbors(graph, call.node, swarm.max_depth).filter((edge) => !shown.has(keyOf(edge)));
    const some = edges.slice(0, MOST_EDGES_SHOWN);
    for (const edge of some) shown.add(keyOf(edge));
    return [...some.map(factLine), ...(edges.length > some.length ? [`(${edges.length - some.length} more)`] : [])];
  });
  if (calls.length > limit) lines.push(`Error: only the first ${limit} calls of a turn run.`);
  return {
    text: ["Facts:", ...lines].join("\n"),
    failed: calls.length > limit || read.some((call) => "error" in call),
  };
}

export interface Counters {
  calls: number;
  spawn_count: number;
  finished_subtasks: number;
  critical_steps: number;
  breadth: number;
  depth: number;
}

/** A turn keeps its calls as text if one of them is malformed. */
function callsOf({ tool_calls: calls, content }: ChatMessage): ToolCall[] {
  if (!Array.isArray(calls)) return callsIn(String(content ?? ""));
  return calls.flatMap((call: unknown) => {
    const { name, arguments: given } = isRecord(call) && isRecord(call.function) ? call.function : ({} as ToolCall);
    return isRecord(given) ? { name: String(name), arguments: given } : [];
  });
}

/** A sub-agent takes `tools_per_agent` of a turn's calls. It finishes if each names a node that none has asked for. */
export function countersOf(graph: Graph, swarm: Swarm, messages: readonly ChatMessage[] = []): Counters {
  const asked = new Set<string>();
  const isUseful = (call: ToolCall) => {
    const read = readCall(graph, call);
    return "node" in read && asked.size < asked.add(read.node).size;
  };
  const answered = messages.slice(0, -1).filter(({ role }) => role === "assistant");
  const turns = answered.map((turn) =>
    chunks(callsOf(turn).slice(0, callsPerTurn(swarm)).map(isUseful), swarm.tools_per_agent),
  );
  const agents = turns.flat();
  return {
    calls: sum(agents.map(({ length }) => length)),
    spawn_count: agents.length,
    finished_subtasks: agents.filter((calls) => calls.every(Boolean)).length,
    critical_steps: turns.length + 1,
    breadth: Math.max(0, ...turns.map(({ length }) => length)),
    depth: turns.length,
  };
}

export function teamwork({ spawn_count: spawned, finished_subtasks: finished }: Counters, { max_agents }: Swarm) {
  return {
    parallel: Math.tanh(spawned / 4) * (0.7 + 0.3 * Math.min(1, spawned / max_agents)),
    finish: spawned === 0 ? 0 : Math.min(1, finished / spawned),
  };
}
