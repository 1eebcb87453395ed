// What a model's blocks declare, summed for the memory planner.
import type { Declaration, ModelSpec, Parameter, Quantization } from "../../bindings/model.js";
import { addon } from "../common/addon.js";
import { at, sum } from "../common/values.js";
import { elementsOf } from "./safetensors.js";

type Quantity = Exclude<keyof Declaration, "parameters">;

/** What a bucket's parameters come to. */
interface Weights {
  parameters: number;
  /** Those that one token uses, which leaves out the other experts. */
  active: number;
  /** Those that are quantised, and their bytes. */
  quantized: number;
  quantizedBytes: number;
  /** The largest stack of experts, the largest quantised parameter, and the largest matrix within one. */
  largestExperts: number;
  largestQuantized: number;
  largestQuantizedMatrix: number;
}

/** Elements for each token or sequence, and parameters. */
export type Sizes = Record<Quantity, number> & Weights;

/** Some consecutive buckets. */
export interface Stack {
  count: number;
  all: Sizes;
  /** The most that any one of them has, of each. */
  most: Sizes;
}

const bytesPerValue = ({ format, block }: Quantization) => (format === "nf4" ? 0.5 : 1) + 4 / block;

function sizesOf(spec: ModelSpec, { parameters, ...quantities }: Declaration, bucket: number): Sizes {
  const feedForward = spec.layers[bucket - 1]?.feedForward;
  const perToken = feedForward?.kind === "experts" ? feedForward.perToken : 1;
  const size = ({ shape }: Parameter) => elementsOf(shape);
  const quantized = parameters.flatMap((parameter) => {
    const own = spec.quantized?.find((entry) => entry.bucket === bucket && entry.slot === parameter.slot);
    return own ? [{ ...parameter, bytes: size(parameter) * bytesPerValue(own) }] : [];
  });
  return {
    ...quantities,
    parameters: sum(parameters.map(size)),
    active: sum(parameters.map((own) => size(own) * (own.experts ? perToken / own.experts : 1))),
    quantized: sum(quantized.map(size)),
    quantizedBytes: sum(quantized.map(({ bytes }) => bytes)),
    largestExperts: Math.max(0, ...parameters.filter(({ experts }) => experts).map(size)),
    largestQuantized: Math.max(0, ...quantized.map(size)),
    largestQuantizedMatrix: Math.max(0, ...quantized.map((own) => size(own) / (own.experts ?? 1))),
  };
}

function stackOf(buckets: Sizes[], like: Sizes): Stack {
  const names = Object.keys(like) as (keyof Sizes)[];
  const combined = (combine: (values: number[]) => number) =>
    Object.fromEntries(names.map((name) => [name, combine(buckets.map((bucket) => bucket[name]))])) as Record<
      keyof Sizes,
      number
    >;
  return { count: buckets.length, all: combined(sum), most: combined((values) => Math.max(0, ...values)) };
}

const known = new WeakMap<ModelSpec, { root: Sizes; layers: Stack; tower: Stack }>();

/** The planner asks this for every plan that it tries, so the answer is cached. */
export function blocksOf(spec: ModelSpec) {
  const cached = known.get(spec);
  if (cached) return cached;
  const buckets = addon()
    .describeModel(spec)
    .map((declared, bucket) => sizesOf(spec, declared, bucket));
  const [root, end] = [at(buckets, 0), 1 + spec.layers.length];
  const blocks = { root, layers: stackOf(buckets.slice(1, end), root), tower: stackOf(buckets.slice(end), root) };
  known.set(spec, blocks);
  return blocks;
}
