// --dry-run: all that can be checked of a run without its weights, with its rewards called on made-up completions. It
// writes nothing, and needs one process only.

import type { Tokenizer } from "../chat/tokenizer.js";
import { findAnswerCells } from "../common/columns.js";
import { untilAborted } from "../common/deferred.js";
import { CohortError, located } from "../common/errors.js";
import { Resources } from "../common/resources.js";
import type { RewardInput } from "../common/reward-types.js";
import { at } from "../common/values.js";
import type { RunConfig } from "../config/schema.js";
import type { ModelFolder, ModelShape } from "../models/folder.js";
import { openWithoutDownload } from "../models/open.js";
import { chooseHardware } from "../policy/hardware.js";
import { slowPlanNotices } from "../policy/plan-advice.js";
import { planFrozen, planWork } from "../policy/planner.js";
import type { Environment } from "../rollout/environments/types.js";
import type { PromptRow } from "../rollout/prompt-set.js";
import type { Score } from "../rollout/rewards/scorer.js";
import { openCheckpoint } from "../runs/checkpoint.js";
import type { DryRun, ScoredSample } from "../runs/events.js";
import { OutputFolder } from "../runs/output-folder.js";
import { runConfigJson } from "../runs/run-config.js";
import { fingerprintsOf } from "./fingerprints.js";
import { checkRewardModel, checkTeacher } from "./frozen-models.js";
import type { RunHooks } from "./hooks.js";
import { jobFor, openRows, type Rows } from "./inputs.js";
import { alreadyFinished, checkDiskSpace, checkFinished, checkResume, findCheckpoint } from "./resume.js";
import { longestIn, rewardModelsOf, type ScoredPrompts, scoredPartOf, type Task } from "./task.js";
import { Timeline } from "./timeline.js";

/** One that should be right, if the row has an answer, and one that should be wrong. */
function completionsFor({ answer_column: column }: RunConfig, { row }: PromptRow): string[] {
  const [answer] = [findAnswerCells(row, column)[0]?.value].flat();
  const isText = ["string", "number", "bigint", "boolean"].includes(typeof answer);
  return [isText ? String(answer) : "The answer is 42.", "I do not know."];
}

async function stepScore(environment: Environment, { row, state }: PromptRow, text: string): Promise<Score> {
  const { reward, metrics, faults } = await environment.step(row, {
    state,
    text,
    thinking: "",
    reply: text,
    calls: [],
    turn: 1,
    isCut: false,
  });
  if (faults.length === 0) return { value: reward, metrics };
  return { value: null, metrics: {}, failure: `environment "${environment.name}": ${faults[0]}` };
}

async function scoreSamples(
  config: RunConfig,
  { data, scorer, environment, agent }: ScoredPrompts,
  tokenizer: Tokenizer,
  signal: AbortSignal | undefined,
): Promise<ScoredSample[]> {
  const source = await data.get(0);
  const completions = completionsFor(config, source);
  const inputs = completions.map(
    async (completion): Promise<RewardInput> => ({
      prompt: source.prompt,
      completion,
      thinking: "",
      reply: completion,
      completionIds: [...(await tokenizer.encode(completion)), ...[tokenizer.eosTokenId ?? []].flat()],
      finishReason: "stop",
      row: source.row,
      ...((environment ?? agent) && { messages: [{ role: "assistant", content: completion }] }),
    }),
  );
  const results = await untilAborted(scorer.scoreGroup(inputs), signal);
  const needsModel = (name: string) => scorer.models.some(({ reward }) => reward === name);
  const samples = completions.map(async (completion, member): Promise<ScoredSample> => {
    const own = environment?.hasStep ? [await stepScore(environment, source, completion)] : [];
    const all = [...own, ...at(results, member)];
    return { completion, scores: scorer.names.map((name, index) => [name, needsModel(name) ? undefined : all[index]]) };
  });
  return untilAborted(Promise.all(samples), signal);
}

/** Throws if every call of a reward has failed, which would stop a run. Gives notices of less than that. */
function checkSamples(samples: readonly ScoredSample[]): string[] {
  return (samples[0]?.scores ?? []).flatMap(([name], index) => {
    const scores = samples.flatMap((sample) => at(sample.scores, index)[1] ?? []);
    const failures = scores.flatMap(({ failure }) => failure ?? []);
    if (scores.length === 0) return [];
    if (failures.length === scores.length)
      throw new CohortError(
        "BAD_REWARD",
        `Reward ${name} failed on every sample completion. The first: ${failures[0]}`,
      );
    if (failures.length > 0) return [`Reward ${name} failed on a sample completion: ${failures[0]}`];
    return scores.every(({ value }) => value === null)
      ? [`Reward ${name} returned null, "does not apply", for every sample completion of the first row.`]
      : [];
  });
}

async function firstText(task: Task, { decodeWhole }: Tokenizer) {
  if (task.kind === "prompts") {
    const { ids } = await task.data.get(0);
    return { prompt: await decodeWhole(ids), promptTokens: ids.length };
  }
  const { tokens, mask } = at(await task.data.get(0), 0);
  const stretches = [...mask.join("").matchAll(/1+/g)].map((ones) =>
    tokens.subarray(ones.index, ones.index + ones[0].length),
  );
  return {
    prompt: await decodeWhole(tokens),
    promptTokens: tokens.length,
    trainedText: await Promise.all(stretches.map(decodeWhole)),
  };
}

/** The number of steps, unless the run would be refused. */
async function checkTraining(
  config: RunConfig,
  rows: Rows<ModelShape | ModelFolder>,
  output: OutputFolder,
  resumeFolder: string | undefined,
  { emit, signal, recipe }: RunHooks,
): Promise<number> {
  const { model, dataset, task } = rows;
  const timeline = new Timeline(config, task.data.length, dataset.name);
  const checkpoint = resumeFolder === undefined ? undefined : await openCheckpoint(resumeFolder);
  const isFinished = (await alreadyFinished(config, output, timeline, checkpoint)) !== undefined;
  if ((checkpoint || isFinished) && "regions" in model) {
    const fingerprints = await fingerprintsOf(config, { ...rows, model }, undefined, signal);
    const run = { config, runConfig: runConfigJson(config, recipe?.settings), model, fingerprints };
    const notices = checkpoint && !isFinished ? checkResume(checkpoint, run) : checkFinished(output, checkpoint, run);
    for (const message of await notices) emit({ type: "notice", message });
  }
  await checkDiskSpace(config, output, timeline, checkpoint?.state.progress.step ?? 0, model);
  return timeline.totalSteps;
}

export async function dryRun(config: RunConfig, trains: boolean, hooks: RunHooks): Promise<DryRun> {
  const { emit, signal, comm } = hooks;
  const output = new OutputFolder(config.output_dir, hooks.recipe?.phases);
  if (!trains) await output.check(false, "Choose another folder");
  const resumeFolder = trains ? await findCheckpoint(config, output, emit) : undefined;
  await using resources = new Resources();
  const opened = await openRows(config, trains, resources, hooks, openWithoutDownload);
  const { model, tokenizer, dataset, task } = opened;
  const steps = trains ? await checkTraining(config, opened, output, resumeFolder, hooks) : undefined;
  for (const wanted of rewardModelsOf(task)) {
    await located(`The model of reward ${wanted.reward}`, async () =>
      checkRewardModel(await openWithoutDownload({ model: wanted.source, mayClassify: true }, { signal }), [wanted]),
    );
  }
  const lengths = { longestPrompt: longestIn(task), longestCompletion: config.max_completion_length };
  const teacher = await located(`--teacher ${config.teacher}`, async () => {
    if (config.teacher === null) return undefined;
    const shape = await openWithoutDownload({ model: config.teacher }, { signal });
    await checkTeacher(shape, opened, lengths.longestPrompt + lengths.longestCompletion);
    return shape;
  });

  emit({ type: "activity", activity: "calling the rewards" });
  const first = await firstText(task, tokenizer);
  const scored = scoredPartOf(task);
  const samples = scored?.scorer.names.length ? await scoreSamples(config, scored, tokenizer, signal) : [];
  const found = { rows: task.kind === "examples" ? task.data.rows : task.data.length, steps };
  const about = { config, model, dataName: dataset.name, longestTokens: task.data.longest };
  emit({ type: "dry run", report: { ...about, ...found, ...first, samples } });
  for (const message of checkSamples(samples)) emit({ type: "notice", message });

  // Last, so that a machine too small for the run still shows all the above.
  const place = comm?.size === config.processes ? comm : { localRank: 0, localSize: config.processes };
  const hardware = await chooseHardware(config, place);
  for (const message of hardware.notices) emit({ type: "notice", message });
  const frozen = teacher ? [planFrozen(teacher, hardware, lengths, true)] : [];
  const job = jobFor(config, { hardware, model, task, frozen }, trains);
  for (const message of slowPlanNotices(job, planWork(job))) emit({ type: "notice", message });
  return {
    ...found,
    prompt: first.prompt,
    promptTokens: first.promptTokens,
    samples: samples.map(({ completion, scores }) => ({
      completion,
      rewards: Object.fromEntries(scores.flatMap(([name, score]) => (score ? [[name, score.value]] : []))),
    })),
  };
}
