// Runs a job inside another program. It prints nothing, handles no signals and never ends the process.

import { onAbortDuring } from "../common/deferred.js";
import { badOption, CohortError, withCode } from "../common/errors.js";
import { isRecord, type Row } from "../common/values.js";
import { compiledModule } from "../common/workers/worker-process.js";
import { readConfigFile } from "../config/config-file.js";
import type { Layer } from "../config/layers.js";
import type { TrainOptions as RunOptions } from "../config/train-options.js";
import { launchRanks } from "../distributed/launcher.js";
import { isStopSignal } from "../distributed/outcome.js";
import { INLINE_TOOLS } from "../rollout/environments/environment.js";
import type { Tool, ToolSet } from "../rollout/environments/types.js";
import { resolveConfig } from "./config.js";
import { type HostEvent, hostEventOf, type TrainEvent } from "./events.js";
import { checkNotImporting, type Job, jobRequest, resolveJob, runJob } from "./job.js";
import { checkRecipeOf, type RecipeCall } from "./recipe-options.js";
import type { RecipeDefinition, WithTypedRewards } from "./recipe-types.js";
import type { TrainResult } from "./run.js";

/** What `train` and every recipe take besides the options of a run. */
export interface CallOptions {
  /** A JSON, YAML or TOML file of options. Options given beside it win, and so does a later file. */
  config?: string | readonly string[];
  /** Aborting saves the last whole step, and then the call rejects with the signal's reason. */
  signal?: AbortSignal;
  /** A listener that throws stops the run as an abort does, with its error as the reason. */
  onProgress?: (event: TrainEvent) => void;
  /** Receives what the command would print as a note: an ignored option, a reward that failed, a skipped update. */
  onNotice?: (message: string) => void;
}

export type TrainOptions<R extends object = Row> = RunOptions<R> &
  CallOptions & {
    /** Tools that run in this process, in place of an `environment` file. */
    tools?: readonly Tool<NoInfer<R> & Row>[] | ToolSet;
  };

/** The first message to each rank. A recipe is sent as the URL of its module, which the rank imports. */
export type RankJob = Omit<Job, "recipe"> & { recipe?: Omit<RecipeCall, "definition"> & { name: string; url: string } };
/** What rank 0 sends back. */
export type RankMessage = { event: HostEvent } | { result: unknown };

function rankJobOf({ recipe, ...job }: Job): RankJob {
  const { data, eval_data, reward, environment, agent, processes } = job.config;
  const refusal = (reason: string) => badOption(`With processes ${processes}, ${reason}.`);
  const given = Object.entries({
    data: [data].flat(),
    eval_data: [eval_data ?? ""].flat(),
    reward,
    agent: [agent ?? ""],
  });
  const [inMemory] = given.find(([, sources]) => sources.some((source) => typeof source !== "string")) ?? [];
  if (inMemory) throw refusal(`${inMemory} must be a file: other processes cannot see this one's values`);
  if (environment === INLINE_TOOLS)
    throw refusal("tools must be in a file, given as environment: other processes cannot call this one's functions");
  if (!recipe) return job;
  const { definition, ...call } = recipe;
  const { name, url } = definition;
  if (!url) throw refusal(`the recipe ${name} needs url: import.meta.url, so that other processes can import it`);
  return { ...job, recipe: { ...call, name, url } };
}

/** The caller only launches the ranks, so a rank that crashes cannot take it down. */
async function runOnRanks(job: Job, signal: AbortSignal, emit: (event: HostEvent) => void): Promise<unknown> {
  const { processes } = job.config;
  const maxRestarts = job.command === "train" ? job.config.max_restarts : 0;
  const results: unknown[] = [];
  const stop = new AbortController();
  const launched = launchRanks({
    script: compiledModule("trainer/rank.js"),
    args: [],
    processes,
    maxRestarts,
    signal: stop.signal,
    onRestart: ({ message }, restart) =>
      emit({ type: "notice", message: `Restart ${restart} of ${maxRestarts}, after ${message}` }),
    host: {
      job: rankJobOf(job),
      onMessage(sent) {
        const message = sent as RankMessage | null;
        if (!message) return;
        if ("result" in message) results.push(message.result);
        else emit(message.event);
      },
    },
  });
  onAbortDuring(launched, signal, () => stop.abort("SIGTERM"));
  await launched.catch((error) => {
    if (!isStopSignal(error)) throw error;
    throw signal.aborted ? signal.reason : new CohortError("RUN_FAILED", `A rank was ended by ${error} as it started.`);
  });
  if (results.length === 0) throw new CohortError("RUN_FAILED", "The ranks ended without a result.");
  return results.at(-1);
}

export function checkCall(caller: string, options: unknown): asserts options is Row & CallOptions {
  if (!isRecord(options)) throw badOption(`${caller} takes an object of options.`);
  const { config, signal, onProgress, onNotice } = options;
  const refusal = (reason: string) => badOption(`${reason} (${caller}).`);
  if (signal !== undefined && !(signal instanceof AbortSignal)) throw refusal("signal must be an AbortSignal");
  for (const [name, listener] of Object.entries({ onProgress, onNotice }))
    if (typeof (listener ?? checkCall) !== "function") throw refusal(`${name} must be a function`);
  if ([config ?? []].flat().some((file) => typeof file !== "string"))
    throw refusal("config must be the path of a file, or a list of paths");
}

/** Does what the command would do for `train`, or for a recipe. */
export async function call(command: Job["command"], options: unknown, recipe?: RecipeDefinition): Promise<unknown> {
  const source = `${recipe?.name ?? "train"}()`;
  checkNotImporting();
  checkCall(source, options);
  const { config: files = [], signal, onProgress, onNotice, ...values } = options;
  const tools = recipe?.options?.tools ? undefined : (values.tools ?? undefined);
  if (tools !== undefined && values.environment)
    throw badOption(`tools and environment cannot both be given (${source}); put the tools in the environment's file.`);
  if (tools !== undefined) Object.assign(values, { tools: undefined, environment: INLINE_TOOLS });

  const stop = new AbortController();
  function emit(event: HostEvent | undefined): void {
    const fail = (error: unknown) => stop.abort(error);
    try {
      // An async listener's failure must not become the caller's unhandled rejection.
      Promise.resolve(event && (event.type === "notice" ? onNotice?.(event.message) : onProgress?.(event))).catch(fail);
    } catch (error) {
      fail(error);
    }
  }
  async function run(): Promise<unknown> {
    const layers: Layer[] = [{ source, values }];
    for (const file of [files ?? []].flat().reverse())
      layers.push({ source: file, values: await readConfigFile(file) });
    for (const layer of layers) checkRecipeOf(layer, recipe?.name, () => "give it to that recipe");
    const job = await resolveJob(jobRequest(command, layers, recipe), resolveConfig);
    for (const message of job.notices) emit({ type: "notice", message });
    if (job.config.processes > 1 && !job.config.dry_run) return runOnRanks(job, stop.signal, emit);
    return runJob(job, { signal: stop.signal, emit: (event) => emit(hostEventOf(event)), tools });
  }
  if (signal?.aborted) throw signal.reason;
  const running = run();
  onAbortDuring(running, signal, () => stop.abort(signal?.reason));
  return withCode(running, stop.signal);
}

/** Runs what `cohort train` runs, and prints nothing. For rows in files, the rewards say what type a row has. */
export function train<R extends object = Row>(
  options: WithTypedRewards<TrainOptions<R>, R> & { data?: string | readonly string[] },
): Promise<TrainResult>;
/** For rows in memory, the type of a reward's `row` is inferred from `data`. */
export function train<R extends object = Row>(options: TrainOptions<R>): Promise<TrainResult>;
export function train(options: unknown): Promise<TrainResult> {
  return call("train", options) as Promise<TrainResult>;
}
