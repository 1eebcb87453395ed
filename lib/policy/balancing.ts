// The balancing loss of a mixture of experts (Fedus et al., "Switch Transformers", 2021), as TRL adds it: for each
// micro-batch, E × the sum over experts of f × P, pooled over layers and tokens. f is how often a token picks the expert,
// and P its mean probability.
//
// f has no gradient and follows from the routes, so like any normaliser it is worked out here, as a weight for each
// expert's probability. The engine can then pack and split rows freely.
import type { ModelSpec } from "../../bindings/model.js";
import { groupBy } from "../common/values.js";
import type { TrainingRow } from "./batch.js";

export function routeShapeOf({ layers }: ModelSpec) {
  const own = layers.flatMap(({ feedForward }) => (feedForward.kind === "experts" ? [feedForward] : []));
  const [first] = own;
  return first && { layers: own.length, experts: first.experts, perToken: first.perToken };
}

/** A row's prompt counts once for each of its completions. Every row needs its routes and its prompt's. */
export function withBalancing<Row extends TrainingRow>(
  rows: readonly Row[],
  spec: ModelSpec,
  coefficient: number,
): Row[] {
  const { experts = 0, perToken = 0 } = routeShapeOf(spec) ?? {};
  const microBatches = groupBy(rows, ({ microBatch }) => microBatch);
  const weightsOf = new Map<unknown, Float32Array>();
  for (const [microBatch, own] of microBatches) {
    const counts = new Float64Array(experts);
    let picks = 0;
    const all = own.flatMap(({ promptRoutes, routes }) => [promptRoutes, routes]);
    for (const [bytes = new Uint8Array(), { length: times }] of groupBy(all, (bytes) => bytes)) {
      const chosen = experts > 256 ? new Uint16Array(Uint8Array.from(bytes).buffer) : bytes;
      for (const expert of chosen) counts[expert] = (counts[expert] ?? 0) + times;
      picks += times * chosen.length;
    }
    const scale = (coefficient * experts) / microBatches.size / (picks / perToken) ** 2;
    weightsOf.set(
      microBatch,
      Float32Array.from(counts, (count) => scale * count),
    );
  }
  return rows.map((row) => ({ ...row, balancing: weightsOf.get(row.microBatch) }));
}
