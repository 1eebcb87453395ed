// Which tensors a LoRA adapter has, under PEFT's names, and where they lie in the engine.
import { type AdapterSpec, PROJECTIONS, type Projection, type Region } from "../../bindings/types.js";
import { CohortError } from "../shared/errors.js";
import { sum } from "../shared/values.js";
import { elementsOf } from "./safetensors.js";
import type { NamedTensor } from "./tensor-names.js";

export interface LoraSettings {
  r: number;
  alpha: number;
  dropout: number;
  /** Ends of module paths, or "all-linear". Null is PEFT's choice for the family. */
  targetModules: readonly string[] | null;
  bias: AdapterSpec["biases"];
  rslora: boolean;
}

export const PEFT_DEFAULTS: LoraSettings = {
  r: 8,
  alpha: 8,
  dropout: 0,
  targetModules: null,
  bias: "none",
  rslora: false,
};
export const PEFT_PREFIX = "base_model.model.";

export interface Adapter {
  /** Its target modules are the shortest names that mean just these modules. */
  settings: LoraSettings & { targetModules: readonly string[] };
  spec: AdapterSpec;
  tensors: NamedTensor[];
  parameters: number;
  /** The base, as adapter_config.json names it. */
  base: { name: string; revision: string | null };
  /** Where its tensors lie, if it was loaded and does not start afresh. */
  stored?: Region[];
}

/** One of a layer's linear modules. */
interface Module extends NamedTensor {
  path: string;
  /** The path from its layer on, such as "self_attn.q_proj". */
  role: string;
  projection: Projection;
}

const roleOf = (path: string) => path.replace(/^.*?\.\d+\./, "");
const ends = (path: string, target: string) => `.${path}`.endsWith(`.${target}`);

function modulesOf(tensors: readonly NamedTensor[]): Module[] {
  return tensors.flatMap((tensor) => {
    const projection = PROJECTIONS.find((name) => name === tensor.place.slot);
    const path = tensor.name.replace(/\.weight$/, "");
    return projection ? [{ ...tensor, path, role: roleOf(path), projection }] : [];
  });
}

function chooseModules(
  all: readonly Module[],
  wanted: LoraSettings["targetModules"],
  refuse: (reason: string) => Error,
): Module[] {
  const roles = [...new Set(all.map(({ role }) => role))];
  const usual = ["q_proj", "v_proj", "c_attn"].filter((target) => roles.some((role) => ends(role, target)));
  const targets = (wanted ?? usual).flatMap((target) => (target === "all-linear" ? roles : target));
  const stray = targets.find((target) => !all.some(({ path }) => ends(path, target)));
  if (stray !== undefined || targets.length === 0) {
    throw refuse(
      `${JSON.stringify(stray ?? "")} is not a module that can be adapted. Those are ${roles.join(", ")}, or all-linear`,
    );
  }
  const isTarget = ({ path }: Module) => targets.some((target) => ends(path, target));
  const chosenRoles = new Set(all.filter(isTarget).map(({ role }) => role));
  const chosen = all.filter(({ role }) => chosenRoles.has(role));
  const left = chosen.find((module) => !isTarget(module));
  if (left) throw refuse(`${left.path} is left out, but every layer must adapt the same modules`);
  return chosen;
}

function shortestNames(all: readonly Module[], chosen: readonly Module[]): string[] {
  const roles = new Set(chosen.map(({ role }) => role));
  const names = [...roles].map((role) => {
    const last = role.replace(/^.*\./, "");
    return all.every((module) => roles.has(module.role) || !ends(module.role, last)) ? last : role;
  });
  return [...new Set(names)];
}

/** A and B of a module. Those of one projection are stacked, so it takes the modules that come before it there. */
function lowRankTensors(
  { path, projection, place, shape }: Module,
  earlier: readonly Module[],
  r: number,
): NamedTensor[] {
  const { bucket, rows } = place;
  const firstOfB = sum(earlier.map((module) => module.place.rows));
  return [
    {
      name: `${PEFT_PREFIX}${path}.lora_A.weight`,
      shape: [r, elementsOf(shape) / rows],
      place: { bucket, slot: `${projection}A`, firstRow: earlier.length * r, rows: r, transposed: false },
    },
    {
      name: `${PEFT_PREFIX}${path}.lora_B.weight`,
      shape: [rows, r],
      place: { bucket, slot: `${projection}B`, firstRow: firstOfB, rows, transposed: false },
    },
  ];
}

function biasTensors(
  tensors: readonly NamedTensor[],
  chosen: readonly Module[],
  bias: LoraSettings["bias"],
): NamedTensor[] {
  const adapted = new Set(chosen.map(({ path }) => `${path}.bias`));
  return tensors
    .filter(({ name }) => (bias === "all" ? name.endsWith(".bias") : bias === "lora_only" && adapted.has(name)))
    .map((tensor) => ({
      ...tensor,
      name: PEFT_PREFIX + (adapted.has(tensor.name) ? tensor.name.replace(/bias$/, "base_layer.bias") : tensor.name),
    }));
}

const badTargets = (reason: string) => new CohortError("BAD_OPTION", `--lora-target-modules: ${reason}.`);

/** `tensors` are the base's. */
export function adapterFor(
  tensors: readonly NamedTensor[],
  settings: LoraSettings,
  base: Adapter["base"],
  refuse: (reason: string) => Error = badTargets,
): Adapter {
  const all = modulesOf(tensors);
  const chosen = chooseModules(all, settings.targetModules, refuse);
  const stackOf = (bucket: number, projection: Projection) =>
    chosen.filter((module) => module.place.bucket === bucket && module.projection === projection);
  const lowRank = chosen.flatMap((module) => {
    const stack = stackOf(module.place.bucket, module.projection);
    return lowRankTensors(module, stack.slice(0, stack.indexOf(module)), settings.r);
  });
  const own = [...lowRank, ...biasTensors(tensors, chosen, settings.bias)].sort(
    (a, b) => a.place.bucket - b.place.bucket,
  );
  const outputsOf = (projection: Projection) =>
    stackOf(1, projection).map(({ place: { firstRow, rows } }) => ({ firstRow, rows }));
  return {
    settings: { ...settings, targetModules: shortestNames(all, chosen) },
    spec: {
      rank: settings.r,
      scale: settings.alpha / (settings.rslora ? Math.sqrt(settings.r) : settings.r),
      dropout: settings.dropout,
      biases: settings.bias,
      outputs: { qkv: outputsOf("qkv"), output: outputsOf("output"), up: outputsOf("up"), down: outputsOf("down") },
    },
    tensors: own,
    parameters: sum(own.map(({ shape }) => elementsOf(shape))),
    base,
  };
}

/** What to read into an adapter. It holds a stacked bias whole, so the base's comes first, for the part that is frozen. */
export function startingRegions(adapter: Adapter, baseRegions: readonly Region[]): Region[] {
  const slots = new Set(adapter.tensors.map(({ place }) => place.slot));
  return [...baseRegions.filter(({ slot }) => slots.has(slot)), ...(adapter.stored ?? [])];
}
