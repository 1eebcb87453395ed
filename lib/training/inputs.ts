// Opens and checks everything that a run reads. No weights are loaded here, so a mistake costs seconds.

import type { WorkPlan } from "../../bindings/types.js";
import { Team } from "../cluster/team.js";
import { ALONE } from "../cluster/types.js";
import type { RunConfig } from "../config/index.js";
import { type Dataset, openDataset } from "../data/dataset.js";
import { resolveModel } from "../hub/resolve.js";
import { type ModelFolder, openModelFolder } from "../model/folder.js";
import { chooseHardware, type Hardware } from "../policy/hardware.js";
import { workloadOf } from "../policy/memory-job.js";
import { planWork } from "../policy/work-plan.js";
import { loadTokenizer, type Tokenizer } from "../prompt/tokenizer.js";
import { openScorer, type Scorer } from "../rewards/scorer.js";
import { checkRow, openPromptSet, type PromptSet } from "../rollout/prompt-set.js";
import { CohortError } from "../shared/errors.js";
import { counted } from "../shared/units.js";
import type { RunHooks, RunSummary } from "./events.js";

export interface RowSet {
  dataset: Dataset;
  prompts: PromptSet;
}

export interface Inputs {
  team: Team;
  hardware: Hardware;
  model: ModelFolder;
  tokenizer: Tokenizer;
  scorer: Scorer;
  data: RowSet;
  evalData: RowSet | undefined;
}

/** Things to close when a run ends, however it ends. */
export class Resources implements AsyncDisposable {
  private readonly held: { close(): Promise<void> }[] = [];

  hold<T extends { close(): Promise<void> }>(resource: T): T {
    this.held.push(resource);
    return resource;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await Promise.allSettled(this.held.map((resource) => resource.close()));
  }
}

export function teamFor(config: RunConfig, trains: boolean, { cluster = ALONE, signal }: RunHooks): Team {
  if (cluster.size !== config.processes) {
    throw new CohortError("BAD_OPTION", `processes is ${config.processes}, but only the command can start several.`);
  }
  return new Team(cluster, trains ? config.sampler_processes : 0, signal);
}

/** All ranks must come to one plan and one precision, so each goes by the least that any of them has. */
async function agreeOnHardware(config: RunConfig, { cluster }: Team): Promise<Hardware> {
  const own = await chooseHardware(config, cluster);
  const all = await cluster.allGather(own);
  return {
    ...own,
    dtype: all.every(({ dtype }) => dtype === own.dtype) ? own.dtype : "float32",
    memory: Math.min(...all.map(({ memory }) => memory)),
    hostMemory: Math.min(...all.map(({ hostMemory }) => hostMemory)),
  };
}

export async function openInputs(
  config: RunConfig,
  trains: boolean,
  team: Team,
  resources: Resources,
  { emit, signal }: RunHooks,
): Promise<Inputs> {
  const hardware = await agreeOnHardware(config, team);
  for (const message of hardware.notices) emit({ type: "notice", message });

  emit({ type: "activity", activity: "reading the data" });
  const dataset = resources.hold(await openDataset(config.data));
  const evalDataset =
    trains && config.eval_data !== null ? resources.hold(await openDataset(config.eval_data)) : undefined;
  const scorer = resources.hold(
    await openScorer(config.reward, {
      timeoutSeconds: config.reward_timeout,
      workers: config.reward_workers ?? undefined,
      answerColumn: config.answer_column,
      rewardPattern: config.reward_pattern ?? undefined,
      targetLength: config.target_length ?? undefined,
      maxCompletionLength: config.max_completion_length,
    }),
  );
  // The first row shows most mistakes, and is worth a look before a download of gigabytes.
  checkRow(config, scorer, await dataset.row(0), dataset.locate(0));

  const model = await openModelFolder(
    await resolveModel(config.model, {
      revision: config.model_revision ?? undefined,
      onProgress: (progress) => emit({ type: "download", ...progress }),
      signal,
    }),
  );
  const tokenizer = await loadTokenizer(model.path);
  if (config.stop_strings.length > 0) tokenizer.tokenBytes();

  emit({ type: "activity", activity: "checking the prompts" });
  async function rowSet(dataset: Dataset, limit: number | null): Promise<RowSet> {
    const prompts = await openPromptSet({ config, tokenizer, scorer, spec: model.spec }, dataset, limit, signal);
    if (prompts.skipped > 0) {
      emit({
        type: "notice",
        message: `Skipping ${counted(prompts.skipped, "row")} of ${dataset.name} with too long a prompt.`,
      });
    }
    return { dataset, prompts };
  }
  const data = await rowSet(dataset, trains ? null : config.max_eval_rows);
  const evalData = evalDataset && (await rowSet(evalDataset, config.max_eval_rows));
  const facts = await team.cluster.allGather(
    JSON.stringify([dataset.fingerprint, evalDataset?.fingerprint, model.parameters]),
  );
  const odd = facts.findIndex((fact) => fact !== facts[0]);
  if (odd > 0)
    throw new CohortError(
      "BAD_DATA",
      `Rank ${odd} has read other rows or another model than rank 0. Give all hosts the same files.`,
    );
  return { team, hardware, model, tokenizer, scorer, data, evalData };
}

/** The part of a run's summary that does not depend on training. */
export function summarize(config: RunConfig, inputs: Inputs, kernels: string, plan: WorkPlan): RunSummary {
  const { hardware, model, scorer, data } = inputs;
  return {
    config,
    family: model.family,
    parameters: model.parameters,
    device: hardware.device,
    dtype: hardware.dtype,
    kernels,
    threads: hardware.threads,
    plan,
    data: { name: data.dataset.name, rows: data.prompts.length },
    rewards: scorer.names,
  };
}

export function planFor(config: RunConfig, { hardware, model, data, evalData }: Inputs, trains: boolean): WorkPlan {
  const longestPrompt = Math.max(data.prompts.longest, evalData?.prompts.longest ?? 0);
  return planWork(workloadOf(config, model, longestPrompt, trains), hardware, config);
}
