// Which tensors a LoRA adapter has, under PEFT's names, and their locations in the engine.
import type { AdapterSpec, ModelSpec, Rows } from "../../bindings/model.js";
import type { Region } from "../../bindings/types.js";
import { badOption } from "../common/errors.js";
import { sum } from "../common/values.js";
import { EXPERTS_WRAPPER, expertAdapter } from "./expert-adapter.js";
import { columnsOf, inModuleLayout, isInTower, type NamedTensor, parametersIn } from "./tensor-names.js";

export interface LoraSettings {
  r: number;
  alpha: number;
  dropout: number;
  /** Suffixes of module paths, or "all-linear". Null means PEFT's default for the family. */
  targetModules: readonly string[] | null;
  /** Suffixes of the experts' fused parameters. With them, null for `targetModules` means no module. */
  targetParameters?: readonly string[];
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
  /** Its target modules are the shortest suffixes that match exactly the adapted modules. */
  settings: LoraSettings & { targetModules: readonly string[] };
  spec: AdapterSpec;
  /** Present if the adapter also targets the vision tower's blocks. */
  towerSpec?: AdapterSpec;
  tensors: NamedTensor[];
  parameters: number;
  /** The base, as adapter_config.json names it. */
  base: { name: string; revision: string | null };
  /** Where its tensors are on disk, if it was loaded instead of initialised. */
  stored?: Region[];
}

/** `trainsTower` lets the targets match the tower's blocks. */
interface Adaptable {
  tensors: readonly NamedTensor[];
  spec: ModelSpec;
  trainsTower?: boolean;
}

/** One of a layer's linear modules. */
interface Module extends NamedTensor {
  path: string;
  /** The path from its layer on, such as "self_attn.q_proj". */
  role: string;
  /** The path of the list of layers that it is in. */
  stack: string;
}

const roleOf = (path: string) => path.replace(/^.*?\.\d+\./, "");
const stackOf = (path: string) => path.replace(/\.\d+\..*$/, "");
const ends = (path: string, target: string) => `.${path}`.endsWith(`.${target}`);

/** A vision model's tensors under PEFT's names, without those of its tower that cannot be adapted. */
function adaptableTensors({ tensors, spec, trainsTower }: Adaptable): readonly NamedTensor[] {
  if (!spec.tower) return tensors;
  return tensors
    .filter(({ name, place }) => !isInTower(spec, place) || (trainsTower && name.includes(".blocks.")))
    .map((tensor) => ({ ...tensor, name: inModuleLayout(tensor.name) }));
}

function modulesOf(tensors: readonly NamedTensor[]): Module[] {
  return tensors.flatMap((tensor) => {
    const path = tensor.name.replace(/\.weight$/, "");
    return tensor.isProjection && !tensor.fused ? [{ ...tensor, path, role: roleOf(path), stack: stackOf(path) }] : [];
  });
}

function chooseModules(
  all: readonly Module[],
  wanted: LoraSettings["targetModules"],
  refuse: (reason: string) => Error,
  hasExperts: boolean,
): Module[] {
  const roles = [...new Set(all.map(({ role }) => role))];
  const defaults = ["q_proj", "v_proj", "in_proj_qkv", "c_attn"].filter((target) =>
    roles.some((role) => ends(role, target)),
  );
  const targets = (wanted ?? defaults).flatMap((target) => (target === "all-linear" ? roles : target));
  const unexpected = targets.find((target) => !all.some(({ path }) => ends(path, target)));
  if (unexpected !== undefined || targets.length === 0) {
    throw refuse(
      `${JSON.stringify(unexpected ?? "")} is not a module that can be adapted. Those are ${roles.join(", ")}, or all-linear${hasExperts ? ". Experts are adapted with --lora-target-parameters" : ""}`,
    );
  }
  const isTarget = ({ path }: Module) => targets.some((target) => ends(path, target));
  const kindOf = ({ stack, role }: Module) => `${stack} ${role}`;
  const chosenKinds = new Set(all.filter(isTarget).map(kindOf));
  const chosen = all.filter((module) => chosenKinds.has(kindOf(module)));
  const left = chosen.find((module) => !isTarget(module));
  if (left) throw refuse(`${left.path} is left out, but every layer must adapt the same modules`);
  return chosen;
}

/** The modules that an adapter with tensors of these names is on. */
export function adaptedPaths(names: readonly string[]): string[] {
  const paths = names.flatMap((name) => /^(.*)\.lora_A\.weight$/.exec(name.replace(PEFT_PREFIX, ""))?.[1] ?? []);
  return paths.filter((path) => !EXPERTS_WRAPPER.test(path));
}

/** target_modules as a regular expression, since in PEFT a bare name could also match a tower or the experts. */
export function targetPattern({ tensors }: Adapter): string {
  const paths = adaptedPaths(tensors.map(({ name }) => name));
  return [...new Set(paths.map((path) => path.replaceAll(".", "\\.").replace(/\.\d+/, ".\\d+")))].join("|");
}

function shortestNames(all: readonly Module[], chosen: readonly Module[]): string[] {
  const roles = new Set(chosen.map(({ role }) => role));
  const names = [...roles].map((role) => {
    const last = role.replace(/^.*\./, "");
    return all.every((module) => roles.has(module.role) || !ends(module.role, last)) ? last : role;
  });
  return [...new Set(names)];
}

/** lora_A and lora_B of a module. Modules of one fused projection are stacked, so `earlier` gives the offsets. */
function lowRankTensors(module: Module, earlier: readonly Module[], r: number): NamedTensor[] {
  const { path, place } = module;
  const { bucket, slot, rows } = place;
  const firstOfB = sum(earlier.map(({ place }) => place.rows));
  return [
    {
      name: `${PEFT_PREFIX}${path}.lora_A.weight`,
      shape: [r, columnsOf(module)],
      place: { bucket, slot: `${slot}A`, firstRow: earlier.length * r, rows: r, transposed: false },
    },
    {
      name: `${PEFT_PREFIX}${path}.lora_B.weight`,
      shape: [rows, r],
      place: { bucket, slot: `${slot}B`, firstRow: firstOfB, rows, transposed: false },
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

const badTargets = (reason: string, flag = "--lora-target-modules") => badOption(`${flag}: ${reason}.`);

export function adapterFor(
  model: Adaptable,
  settings: LoraSettings,
  base: Adapter["base"],
  refuse: (reason: string, flag?: string) => Error = badTargets,
): Adapter {
  const tensors = adaptableTensors(model);
  const all = modulesOf(tensors);
  const experts = expertAdapter(tensors, settings, (reason) => refuse(reason, "--lora-target-parameters"));
  const onlyExperts = experts.targets.length > 0 && !settings.targetModules?.length;
  const chosen = onlyExperts
    ? []
    : chooseModules(
        all,
        settings.targetModules,
        refuse,
        tensors.some(({ fused }) => fused),
      );
  const chosenIn = (bucket: number) => chosen.filter(({ place }) => place.bucket === bucket);
  const lowRank = chosen.flatMap((module) => {
    const stacked = chosenIn(module.place.bucket).filter(({ place }) => place.slot === module.place.slot);
    return lowRankTensors(module, stacked.slice(0, stacked.indexOf(module)), settings.r);
  });
  const inTower = ({ place }: NamedTensor) => isInTower(model.spec, place);
  const adaptsTower = chosen.some(inTower);
  const withBiases = tensors.filter((tensor) => adaptsTower || !inTower(tensor));
  const ofExperts = experts.tensors.map((tensor) => ({ ...tensor, name: PEFT_PREFIX + tensor.name }));
  const own = [...lowRank, ...ofExperts, ...biasTensors(withBiases, chosen, settings.bias)].sort(
    (a, b) => a.place.bucket - b.place.bucket,
  );
  function specOf(modules: Module[], dropout: number, more: Rows[] = []): AdapterSpec {
    const targets = new Map(
      modules.map(({ role, place: { slot, firstRow, rows } }) => [role, { slot, firstRow, rows }]),
    );
    return {
      rank: settings.r,
      scale: settings.alpha / (settings.rslora ? Math.sqrt(settings.r) : settings.r),
      dropout,
      biases: settings.bias,
      targets: [...targets.values(), ...more],
    };
  }
  return {
    settings: { ...settings, targetModules: shortestNames(all, chosen), targetParameters: experts.names },
    spec: specOf(
      chosen.filter((module) => !inTower(module)),
      settings.dropout,
      experts.targets,
    ),
    towerSpec: adaptsTower ? specOf(chosen.filter(inTower), 0) : undefined,
    tensors: own,
    parameters: parametersIn(own),
    base,
  };
}

/** The regions to load. An adapter stores a fused bias whole, so the base's is loaded first for the frozen part. */
export function startingRegions(adapter: Adapter, baseRegions: readonly Region[]): Region[] {
  const slots = new Set(adapter.tensors.map(({ place }) => `${place.bucket} ${place.slot}`));
  return [...baseRegions.filter(({ bucket, slot }) => slots.has(`${bucket} ${slot}`)), ...(adapter.stored ?? [])];
}
