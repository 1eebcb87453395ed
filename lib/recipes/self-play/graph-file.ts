// Reads a graph and its base tasks, in any of Trace Net's three layouts.
import { CohortError } from "../../index.js";
import { codeOf, isRecord, messageOf, parseJson, type Row, readTextFile, show } from "../kit.js";
import { distinct, type Edge, Graph } from "./graph.js";
import type { Difficulty, Task } from "./task.js";

const DIFFICULTIES = new Map<string, Difficulty>([
  ["easy", "easy"],
  ["mid", "medium"],
  ["medium", "medium"],
  ["high", "hard"],
  ["hard", "hard"],
]);
const TASKS_PER_LEVEL = 10;

const fault = (message: string) => new CohortError("BAD_DATA", message);

function textAt(row: Row, key: string, where: string): string {
  const value = row[key];
  const text = typeof value === "string" || typeof value === "number" ? String(value).trim() : "";
  if (text === "") throw fault(`${where}: expected text in "${key}", got ${show(value)}.`);
  return text;
}

function readList<T>(list: unknown, where: string, read: (row: Row, where: string, index: number) => T): T[] {
  const items = list ?? [];
  if (!Array.isArray(items)) throw fault(`${where}: expected a list, got ${show(list)}.`);
  return items.map((item: unknown, index) => {
    if (!isRecord(item)) throw fault(`${where}[${index}]: expected an object, got ${show(item)}.`);
    return read(item, `${where}[${index}]`, index);
  });
}

function edgeOf(row: Row, where: string): Edge {
  return { src: textAt(row, "src", where), rel: textAt(row, "rel", where), dst: textAt(row, "dst", where) };
}

function difficultyOf({ metadata }: Row, where: string, index: number): Difficulty {
  const given = isRecord(metadata) && metadata.difficulty ? textAt(metadata, "difficulty", where) : "";
  if (given === "") return (["easy", "medium"] as const)[Math.floor(index / TASKS_PER_LEVEL)] ?? "hard";
  const difficulty = DIFFICULTIES.get(given.toLowerCase());
  if (difficulty) return difficulty;
  throw fault(`${where}: expected a difficulty among ${[...DIFFICULTIES.keys()].join(", ")}, got ${show(given)}.`);
}

function taskOf(row: Row, where: string, index: number): Task {
  return {
    task_id: row.task_id ? textAt(row, "task_id", where) : `seed_task_${index}`,
    task_type: row.task_type ? textAt(row, "task_type", where) : "seeded",
    question: textAt(row, "question", where),
    answer: textAt(row, "answer", where),
    supporting_edges: distinct(readList(row.supporting_edges, `${where}.supporting_edges`, edgeOf)),
    metadata: { difficulty: difficultyOf(row, where, index), source: "base" },
  };
}

const LAYOUTS = [
  ["graph.nodes", "graph.edges", "questions"],
  ["canonical_graph.nodes", "canonical_graph.edges", "tasks"],
  ["seeding.seeded_nodes", "seeding.seeded_edges", "seeding.seeded_questions"],
  ["seeded_nodes", "seeded_edges", "seeded_questions"],
] as const;

/** The reader of config files says where a fault is, but is too slow for a large graph. */
function parsed(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return parseJson(text);
  }
}

async function contentsOf(path: string): Promise<unknown> {
  try {
    return parsed(await readTextFile(path));
  } catch (error) {
    const reason = codeOf(error) === "ENOENT" ? "there is no such file" : messageOf(error);
    throw fault(`cannot read the graph ${path}: ${reason}`);
  }
}

export async function readGraph(path: string): Promise<{ graph: Graph; tasks: Task[] }> {
  const contents = await contentsOf(path);
  const valueAt = (keys: string) =>
    keys.split(".").reduce((value, key) => (isRecord(value) ? value[key] : undefined), contents);
  const read = <T>(keys: string, item: (row: Row, where: string, index: number) => T) =>
    readList(valueAt(keys), `${path}, ${keys}`, item);
  for (const [nodeKeys, edgeKeys, taskKeys] of LAYOUTS) {
    const edges = read(edgeKeys, edgeOf);
    if (edges.length === 0) continue;
    const nodes = read(nodeKeys, (row, where) => textAt(row, "node_id", where));
    return { graph: new Graph(edges, nodes), tasks: read(taskKeys, taskOf) };
  }
  throw fault(`${path} has no edges under any of ${LAYOUTS.map(([, edges]) => edges).join(", ")}.`);
}
