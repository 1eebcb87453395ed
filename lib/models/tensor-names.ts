// Each tensor's name in a checkpoint and its place in the engine. The engine's blocks give the shapes.
import type { ModelSpec, Parameter, TowerSpec } from "../../bindings/model.js";
import type { Place } from "../../bindings/types.js";
import { addon } from "../common/addon.js";
import { at, sum } from "../common/values.js";
import { elementsOf } from "./safetensors.js";

/** A parameter that is no module's weight, or that is stored in another shape than the engine's. */
interface OwnTensor {
  tensor: string;
  transposed?: boolean;
  shapeOf?(shape: number[]): number[];
}

/** The modules of each expert under the path `experts`, and the one tensor that holds them all in a fused layout. */
interface ExpertTensors {
  experts: string;
  modules: string[];
  fused: string;
}

/**
 * Module paths as transformers names them, by the engine's slot. A list names the modules that the slot stacks. The order
 * is that of the tensors in saved files and in a model's fingerprint.
 */
type ModuleNames = Record<string, string | string[] | OwnTensor | ExpertTensors>;

/** A tensor for each expert's module, or one for a whole layer's: [experts, out, in], or [experts, in, out]. */
export type ExpertLayout = "separate" | "fused" | "transposed";

export interface TensorNames {
  /** The prefix of every name but the LM head's. A checkpoint of the bare base model omits it. */
  prefix: string;
  root: { embedding: string; positions?: string; finalNorm: string };
  layers: string;
  layer: ModuleNames;
  /** The layers' projections are stored [in, out]. */
  transposed?: boolean;
  /** The published one. A folder may have any, and is saved as it came. */
  expertLayout?: ExpertLayout;
  /** Tensors that the model does not use, which saved models keep. */
  carried?: RegExp;
  tower?: { prefix: string; patches: ModuleNames; block: ModuleNames; merger: ModuleNames };
  /** The name to save a tensor under, from any published layout. */
  savedName?(stored: string): string;
}

const HEAD = "lm_head";
export const HEAD_NAME = `${HEAD}.weight`;

/** A tensor as a checkpoint has it, and its place in the engine. */
export interface NamedTensor {
  name: string;
  shape: number[];
  place: Place;
  /** Whether LoRA can adapt it. */
  isProjection?: boolean;
  /** For experts, the fused parameter that it is or is part of, which is how transformers and PEFT hold it. */
  fused?: { path: string; experts: number; outputs: number };
}

export const parametersIn = (tensors: NamedTensor[]) => sum(tensors.map(({ shape }) => elementsOf(shape)));

interface BucketNames {
  path: string;
  modules: ModuleNames;
  transposed?: boolean;
  expertLayout?: ExpertLayout;
}

function expertTensors(
  bucket: number,
  weight: Parameter,
  names: ExpertTensors,
  { path, expertLayout }: BucketNames,
): NamedTensor[] {
  const { slot, shape, modules, experts = 1 } = weight;
  const [outputs, inputs] = [sum(modules), at(shape, 1)];
  const common = { isProjection: true, fused: { path: `${path}${names.experts}.${names.fused}`, experts, outputs } };
  if (expertLayout !== "separate") {
    const transposed = expertLayout === "transposed";
    const place = { bucket, slot, firstRow: 0, rows: experts * outputs, transposed, matrices: experts };
    return [
      {
        ...common,
        name: common.fused.path,
        shape: transposed ? [experts, inputs, outputs] : [experts, outputs, inputs],
        place,
      },
    ];
  }
  return Array.from({ length: experts }, (_, expert) =>
    modules.map((rows, index) => ({
      ...common,
      name: `${path}${names.experts}.${expert}.${names.modules[index]}.weight`,
      shape: [rows, inputs],
      place: { bucket, slot, firstRow: expert * outputs + sum(modules.slice(0, index)), rows, transposed: false },
    })),
  ).flat();
}

function bucketTensors(bucket: number, parameters: Parameter[], bucketNames: BucketNames) {
  const { path, modules, transposed } = bucketNames;
  const find = (slot: string) => parameters.filter((parameter) => parameter.slot === slot);
  function part(name: string, { slot, shape, isProjection }: Parameter, firstRow: number, rows: number): NamedTensor {
    const [flipped, own] = [transposed === true && isProjection, shape.with(0, rows)];
    const place = { bucket, slot, firstRow, rows, transposed: flipped };
    return { name: path + name, shape: flipped ? own.toReversed() : own, place, isProjection };
  }
  return Object.entries(modules).flatMap(([slot, names]) =>
    find(slot).flatMap((weight): NamedTensor[] => {
      if (typeof names === "object" && "experts" in names) return expertTensors(bucket, weight, names, bucketNames);
      if (typeof names === "object" && "tensor" in names) {
        const place = { bucket, slot, firstRow: 0, rows: at(weight.shape, 0), transposed: names.transposed ?? false };
        return [{ name: path + names.tensor, shape: names.shapeOf?.(weight.shape) ?? weight.shape, place }];
      }
      const sizes = Array.isArray(names) ? weight.modules : weight.shape;
      return [names].flat().flatMap((name, index) => {
        const [firstRow, rows] = [sum(sizes.slice(0, index)), at(sizes, index)];
        const biases = find(`${slot}Bias`).map((bias) => part(`${name}.bias`, bias, firstRow, rows));
        return [part(`${name}.weight`, weight, firstRow, rows), ...biases];
      });
    }),
  );
}

/** A tower's buckets, in execution order. */
function towerNames(tower: TowerSpec, names: NonNullable<TensorNames["tower"]>): BucketNames[] {
  const stage = (path: string, modules: ModuleNames) => ({ path: names.prefix + path, modules });
  const blocks = tower.layers.flatMap((_, block) => {
    const level = tower.deepstackLayers.indexOf(block);
    const mergers = level < 0 ? [] : [stage(`deepstack_merger_list.${level}.`, names.merger)];
    return [stage(`blocks.${block}.`, names.block), ...mergers];
  });
  return [stage("", names.patches), ...blocks, stage("merger.", names.merger)];
}

/** Every tensor of the model, bucket by bucket. */
export function tensorsOf(spec: ModelSpec, names: TensorNames): NamedTensor[] {
  const { prefix, root, layers, layer, transposed, expertLayout } = names;
  const modules = {
    embedding: prefix + root.embedding,
    positions: prefix + root.positions,
    head: HEAD,
    finalNorm: prefix + root.finalNorm,
  };
  const buckets: BucketNames[] = [
    { path: "", modules },
    ...spec.layers.map((_, index) => ({
      path: `${prefix}${layers}.${index}.`,
      modules: layer,
      transposed,
      expertLayout,
    })),
    ...(spec.tower && names.tower ? towerNames(spec.tower, names.tower) : []),
  ];
  const tensors = addon()
    .describeModel(spec)
    .flatMap(({ parameters }, bucket) => bucketTensors(bucket, parameters, at(buckets, bucket)));
  // The patch embedding is stored as a convolution, with the same elements in the same order.
  const patches = tensors.find(({ place }) => isInTower(spec, place));
  if (patches && spec.tower)
    Object.assign(patches, {
      shape: [spec.tower.width, 3, 2, spec.tower.patch, spec.tower.patch],
      isProjection: false,
    });
  return tensors;
}

/** The layout of the experts in a folder whose tensors have these shapes. */
export function expertLayoutIn(
  stored: ReadonlyMap<string, { shape: number[] }>,
  spec: ModelSpec,
  names: TensorNames,
): ExpertLayout | undefined {
  if (!names.expertLayout) return undefined;
  const fused = tensorsOf(spec, { ...names, expertLayout: "fused" }).filter((tensor) => tensor.fused);
  if (!fused.some(({ name }) => stored.has(name))) return "separate";
  // One of a layer's two may be square, but not both.
  const isTransposed = ({ name, shape }: NamedTensor) =>
    shape[1] !== shape[2] && stored.get(name)?.shape[1] === shape[2];
  return fused.some(isTransposed) ? "transposed" : "fused";
}

export const columnsOf = ({ shape, place }: NamedTensor) => elementsOf(shape) / place.rows;

export const isInTower = (spec: ModelSpec, { bucket }: Place) => bucket > spec.layers.length;

/** Maps a name in either checkpoint layout to transformers' module path, which PEFT uses too. */
export function inModuleLayout(name: string): string {
  return name.replace(/^visual\./, "model.visual.").replace(/^model\.(?=layers|norm|embed)/, "model.language_model.");
}

/** In a folder of its own, so that the model beside it loads anywhere as a plain language model. */
export const VALUE_HEAD_FILE = "value_head/value_head.safetensors";

function headTensor(name: string, shape: number[], slot: string, rows: number): NamedTensor {
  return { name, shape, place: { bucket: 0, slot, firstRow: 0, rows, transposed: false } };
}

/** PPO's value head, under TRL's names. */
export const valueHeadTensors = ({ width }: ModelSpec) => [
  headTensor("v_head.summary.weight", [1, width], "value", width),
  headTensor("v_head.summary.bias", [1], "valueBias", 1),
];

/** The head of a reward model, which the engine treats as a value head. */
export const classifierTensors = ({ width }: ModelSpec) => [headTensor("score.weight", [1, width], "value", width)];

export function isClassifier({ architectures }: Record<string, unknown>): boolean {
  return [architectures].flat().some((name) => String(name).endsWith("ForSequenceClassification"));
}
