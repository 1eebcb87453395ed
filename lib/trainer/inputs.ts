// Opens and checks everything that a run reads. No weights are loaded here, so a mistake costs seconds.

import type { WorkPlan } from "../../bindings/types.js";
import type { Models } from "../algorithms/algorithm.js";
import { algorithmOf, usesReference } from "../algorithms/index.js";
import type { Tokenizer } from "../chat/tokenizer.js";
import { CohortError } from "../common/errors.js";
import type { Resources } from "../common/resources.js";
import { flagOf } from "../config/names.js";
import type { RunConfig } from "../config/schema.js";
import type { Dataset } from "../data/dataset.js";
import { SINGLE_RANK, World } from "../distributed/world.js";
import { openTokenizer, withEos } from "../models/chat-setup.js";
import { type ModelFolder, type ModelShape, towerParametersOf } from "../models/folder.js";
import { type ModelRequest, type OpenOptions, openModel } from "../models/open.js";
import { routeShapeOf } from "../policy/balancing.js";
import { agreeOnHardware, type Hardware } from "../policy/hardware.js";
import type { FrozenBytes, Job } from "../policy/memory-sizes.js";
import { TokenPolicy } from "../policy/policy.js";
import { checkRow } from "../rollout/prompt-set.js";
import type { RunSummary } from "../runs/events.js";
import type { Counters } from "../runs/window.js";
import { modelRequestOf, workloadOf } from "./config.js";
import { findFrozen, loadFrozen, type PlannedFrozen } from "./frozen-models.js";
import type { RunHooks } from "./hooks.js";
import { openRunData } from "./run-data.js";
import { endOfTurnIn, longestIn, maxImageTokensIn, openScoring, openTask, rewardNamesOf, type Task } from "./task.js";

/** The rows and the rewards, checked against a model. */
export interface Rows<Model> {
  model: Model;
  tokenizer: Tokenizer;
  dataset: Dataset;
  evalDataset: Dataset | undefined;
  task: Task;
}

export interface Inputs extends Rows<ModelFolder> {
  world: World;
  hardware: Hardware;
  frozen: PlannedFrozen[];
}

/** A run's inputs, with its models loaded. */
export interface Session extends Inputs, Models {
  counters: Counters | undefined;
}

type ModelOpener<Model> = (request: ModelRequest, options: OpenOptions) => Promise<Model>;

export function worldFor(config: RunConfig, trains: boolean, { comm = SINGLE_RANK, signal }: RunHooks): World {
  if (config.dry_run) return new World(comm, 0, signal);
  if (comm.size !== config.processes) {
    throw new CohortError(
      "BAD_OPTION",
      `processes is ${config.processes}, but this work cannot be shared among several.`,
    );
  }
  return new World(comm, trains ? config.sampler_processes : 0, signal);
}

async function modelFor<Model extends ModelShape>(
  config: RunConfig,
  trains: boolean,
  { emit, signal, recipe }: RunHooks,
  open: ModelOpener<Model>,
): Promise<Model> {
  const request = {
    ...modelRequestOf(config),
    ...(recipe?.model !== undefined && { model: recipe.model, revision: undefined, adapter: undefined }),
    // A new adapter would change nothing in an evaluation.
    ...(!trains && { lora: undefined, hasValueHead: false }),
  };
  const model = await open(request, {
    onProgress: (progress) => emit({ type: "download", ...progress }),
    onNotice: (message) => emit({ type: "notice", message }),
    signal,
  });
  const refusal = (reason: string) => new CohortError("BAD_OPTION", reason);
  if (recipe?.needsVision && !model.vision) {
    const families = "Give a vision model, such as qwen2_5_vl, qwen3_vl or qwen3_5";
    throw new CohortError(
      "BAD_MODEL",
      `${config.model} has the model_type ${model.family}, which takes only text. ${families}.`,
    );
  }
  const forExperts = (["router_aux_loss_coef", "router_replay"] as const).find((name) => config[name]);
  if (trains && forExperts && !routeShapeOf(model.spec))
    throw refusal(`${flagOf(forExperts)} is for a mixture of experts, and ${config.model} has none.`);
  if (trains && config.merge_lora && !model.adapter)
    throw refusal("--merge-lora needs an adapter to merge; give --lora-r.");
  if (trains && config.sync_ref_model && model.adapter)
    throw refusal("--sync-ref-model cannot go with LoRA, whose reference is frozen.");
  return model;
}

export async function openRows<Model extends ModelShape>(
  config: RunConfig,
  trains: boolean,
  resources: Resources,
  hooks: RunHooks,
  open: ModelOpener<Model>,
): Promise<Rows<Model>> {
  const { emit } = hooks;
  emit({ type: "activity", activity: "reading the data" });
  const { dataset, evalDataset } = await openRunData(config, trains, resources, hooks);
  const scoring = await openScoring(config, resources, hooks);
  // The first row shows most mistakes, and is worth a look before a download of gigabytes.
  const scored = algorithmOf(config).learnsFrom === "examples" ? evalDataset : dataset;
  if (scored && scoring && !scoring.environment && !scoring.agent)
    checkRow(config, scoring.scorer, await scored.row(0), scored.locate(0));

  const { model, tokenizer } = await openTokenizer(await modelFor(config, trains, hooks, open), config, {
    signal: hooks.signal,
  });
  if (config.stop_strings.length > 0) tokenizer.tokenBytes();

  emit({ type: "activity", activity: "checking the rows" });
  const limit = config.max_eval_rows;
  const task = await openTask(
    { config, model, tokenizer, resources },
    scoring,
    [{ dataset, limit: trains ? null : limit }, evalDataset && { dataset: evalDataset, limit, isHeldOut: true }],
    hooks,
  );
  // A base model's own EOS is not the one that its template ends a turn with.
  return { model: withEos(model, endOfTurnIn(task)), tokenizer, dataset, evalDataset, task };
}

export async function openInputs(
  config: RunConfig,
  trains: boolean,
  world: World,
  resources: Resources,
  hooks: RunHooks,
): Promise<Inputs> {
  const hardware = await agreeOnHardware(config, world.comm);
  for (const message of hardware.notices) hooks.emit({ type: "notice", message });
  const rows = await openRows(config, trains, resources, hooks, openModel);
  const { model, dataset, evalDataset } = rows;
  const frozen = await findFrozen(config, rows, { ...hooks, hardware });
  const facts = await world.comm.allGather(
    JSON.stringify([dataset.fingerprint, evalDataset?.fingerprint, model.parameters]),
  );
  const odd = facts.findIndex((fact) => fact !== facts[0]);
  if (odd > 0)
    throw new CohortError(
      "BAD_DATA",
      `Rank ${odd} has read other rows or another model than rank 0. Give all hosts the same files.`,
    );
  return { ...rows, world, hardware, frozen };
}

export async function openSession(
  config: RunConfig,
  inputs: Inputs,
  { plan, trains, saved }: { plan: WorkPlan; trains: boolean; saved?: ModelFolder },
  resources: Resources,
  hooks: RunHooks,
): Promise<Session> {
  // Ranks can gather their shards only together, and each rank's agents ask when they like.
  if (config.agent !== null && plan.zeroStage === 3 && config.processes > 1 && config.sampler_processes === 0) {
    const advice = "Give --sampler-processes 1, or a --zero-stage below 3";
    throw new CohortError("BAD_OPTION", `--agent needs whole weights, and ZeRO stage 3 shards them. ${advice}.`);
  }
  hooks.emit({ type: "activity", activity: "loading the model" });
  const placement = { offload: config.offload, float32Head: config.cast_lm_head_to_fp32, tf32: config.tf32 ?? false };
  const weights = { seed: config.seed, withReference: trains && usesReference(config), saved };
  const policy = resources.hold(await TokenPolicy.open({ ...inputs, ...placement, plan, trains }, weights));
  const teacher = await loadFrozen(config, inputs, resources);
  return { ...inputs, config, policy, teacher, counters: hooks.recipe?.counters };
}

/** The part of a run's summary that does not depend on training. */
export function summarize({ config, hardware, model, dataset, task, policy }: Session): RunSummary {
  return {
    config,
    family: model.family,
    parameters: model.parameters,
    adapter: model.adapter && { settings: model.adapter.settings, parameters: model.adapter.parameters },
    tower: model.vision && { parameters: towerParametersOf(model), isTrained: model.trainsTower ?? false },
    device: hardware.device,
    dtype: hardware.dtype,
    kernels: policy.engine.kernels,
    threads: hardware.threads,
    plan: policy.plan,
    data: { name: dataset.name, rows: task.kind === "examples" ? task.data.rows : task.data.length },
    rewards: rewardNamesOf(task),
  };
}

/** What the memory planner is told about a run. */
export function jobFor(
  config: RunConfig,
  { hardware, model, task, frozen }: Pick<Inputs, "hardware" | "task"> & { model: ModelShape; frozen: FrozenBytes[] },
  trains: boolean,
): Job {
  const work = workloadOf(config, model, longestIn(task), trains, maxImageTokensIn(task));
  return { work: { ...work, frozen }, hardware, options: config };
}
