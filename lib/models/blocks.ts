// What a model's blocks declare, summed for the memory planner.
import type { Declaration, ModelSpec } from "../../bindings/model.js";
import { addon } from "../common/addon.js";
import { at, sum } from "../common/values.js";
import { elementsOf } from "./safetensors.js";

type Quantity = Exclude<keyof Declaration, "parameters">;

/** Elements for each token, and parameters. */
export type Sizes = Record<Quantity | "parameters", number>;

/** Some consecutive buckets. */
export interface Stack {
  count: number;
  all: Sizes;
  /** The most that any one of them has, of each. */
  most: Sizes;
}

function stackOf(buckets: Declaration[]): Stack {
  function sizes(combine: (values: number[]) => number): Sizes {
    const of = (name: Quantity) => combine(buckets.map((bucket) => bucket[name]));
    return {
      parameters: combine(buckets.map(({ parameters }) => sum(parameters.map(({ shape }) => elementsOf(shape))))),
      saved: of("saved"),
      savedFloats: of("savedFloats"),
      cached: of("cached"),
      forwardScratch: of("forwardScratch"),
      backwardScratch: of("backwardScratch"),
      flopsPerKey: of("flopsPerKey"),
    };
  }
  return { count: buckets.length, all: sizes(sum), most: sizes((values) => Math.max(0, ...values)) };
}

const known = new WeakMap<ModelSpec, { root: Sizes; layers: Stack; tower: Stack }>();

/** The planner asks this for every plan that it tries, so the answer is cached. */
export function blocksOf(spec: ModelSpec) {
  const cached = known.get(spec);
  if (cached) return cached;
  const buckets = addon().describeModel(spec);
  const end = 1 + spec.layers.length;
  const blocks = {
    root: stackOf([at(buckets, 0)]).all,
    layers: stackOf(buckets.slice(1, end)),
    tower: stackOf(buckets.slice(end)),
  };
  known.set(spec, blocks);
  return blocks;
}
