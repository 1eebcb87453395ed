// What a run learns from: prompts with their rewards and environment, or examples to imitate.

import { algorithmOf } from "../algorithms/index.js";
import type { Tokenizer } from "../chat/tokenizer.js";
import { CohortError } from "../common/errors.js";
import { counted } from "../common/format.js";
import type { Resources } from "../common/resources.js";
import type { RunConfig } from "../config/schema.js";
import { hasRewards } from "../config/usage.js";
import type { Dataset } from "../data/dataset.js";
import { Decoders } from "../data/media/decoders.js";
import { PictureReader } from "../data/media/picture-reader.js";
import { pictureColumnOf } from "../data/media/sources.js";
import { hasColumn } from "../data/prompts.js";
import { badData } from "../data/row-index.js";
import type { ModelShape } from "../models/folder.js";
import { type OpenAgent, openAgent } from "../rollout/agents/open.js";
import { agentPromptLimit, openAgentRows } from "../rollout/agents/rows.js";
import { AgentRunner } from "../rollout/agents/runner.js";
import { INLINE_TOOLS, openEnvironment, openInlineTools } from "../rollout/environments/environment.js";
import type { Environment } from "../rollout/environments/types.js";
import { type ExampleSet, openExampleSet } from "../rollout/example-set.js";
import { openPromptSet, type PromptSet } from "../rollout/prompt-set.js";
import { openScorer, type Scorer } from "../rollout/rewards/scorer.js";
import { Prompter } from "../serve/prompter.js";
import type { RunHooks } from "./hooks.js";

export interface Scoring {
  /** Its names begin with the environment's, if that gives a reward, and end with the agent's. Its scores leave those out. */
  scorer: Scorer;
  environment: Environment | undefined;
  agent?: OpenAgent;
}

export type ScoredPrompts = Scoring & { data: PromptSet; evalData: PromptSet | undefined; agentRunner?: AgentRunner };

export type Task = (
  | ({ kind: "prompts" } & ScoredPrompts)
  /** With rewards, `scored` has the held-out rows again as prompts, in both of its sets. */
  | { kind: "examples"; data: ExampleSet; evalData: ExampleSet | undefined; scored?: ScoredPrompts }
) & {
  /** The files of the main rows' pictures. */
  pictureFiles: string[];
};

async function environmentOf(config: RunConfig, source: string, tools: unknown): Promise<Environment> {
  const options = {
    options: config.environment_options ?? {},
    timeout: config.environment_timeout ?? undefined,
    workers: config.environment_workers ?? undefined,
  };
  return source === INLINE_TOOLS && tools !== undefined
    ? openInlineTools(tools, options)
    : openEnvironment(source, options);
}

/** Needs no model, so that a mistake in a user's file shows before any download. */
export async function openScoring(
  config: RunConfig,
  resources: Resources,
  { recipe, tools }: Pick<RunHooks, "recipe" | "tools"> = {},
): Promise<Scoring | undefined> {
  const algorithm = algorithmOf(config);
  if (algorithm.learnsFrom === "examples" && !hasRewards(config)) return undefined;
  const rewards = config.reward.map((source) => {
    const own = typeof source === "string" ? recipe?.rewards?.get(source) : undefined;
    // A recipe's function is logged under the name that the option gives it, and not that of its variable.
    return typeof own === "function"
      ? Object.defineProperty(own.bind(null), "name", { value: source })
      : (own ?? source);
  });
  const scorer = resources.hold(
    await openScorer(rewards, {
      timeoutSeconds: config.reward_timeout,
      workers: config.reward_workers ?? undefined,
      answerColumn: config.answer_column,
      rewardPattern: config.reward_pattern ?? undefined,
      targetLength: config.target_length ?? undefined,
      maxCompletionLength: config.max_completion_length,
      judge: {
        model: config.judge_model ?? undefined,
        url: config.judge_url ?? undefined,
        rubric: config.judge_rubric ?? undefined,
      },
    }),
  );
  function checked(names: readonly string[], environment?: Environment): Scoring {
    algorithm.checkRewards?.(config, names);
    return { scorer: { ...scorer, names }, environment };
  }
  function checkNames(names: readonly string[], source: string): void {
    const refusal = (reason: string) => new CohortError("BAD_OPTION", `${source} ${reason}.`);
    if (names.length === 0 && algorithm.learnsFrom !== "rollouts")
      throw refusal("has only tools, and gives no reward; add --reward");
    if (new Set(names).size < names.length)
      throw refusal("has the name of a reward, so their metrics would be mixed; rename one");
    if ((config.reward_weights ?? names).length !== names.length)
      throw refusal(`makes the rewards ${names.join(", ")}, and --reward-weights needs a weight for each`);
  }
  if (config.agent !== null) {
    const agent = resources.hold(
      await openAgent(config.agent, {
        timeoutSeconds: config.agent_timeout,
        workers: config.agent_workers ?? undefined,
        mustScore: rewards.length === 0 && algorithm.learnsFrom === "rewards",
      }),
    );
    const names = [...scorer.names, agent.name];
    checkNames(names, `The agent ${agent.name}`);
    return { ...checked(names), agent };
  }
  if (config.environment === null) return checked(scorer.names);
  const environment = resources.hold(await environmentOf(config, config.environment, tools));
  const names = [...(environment.hasStep ? [environment.name] : []), ...scorer.names];
  checkNames(names, `--environment ${config.environment}`);
  return checked(names, environment);
}

interface Rows {
  dataset: Dataset;
  limit: number | null;
  /** Such rows may have larger pictures. */
  isHeldOut?: boolean;
}

interface TaskContext {
  config: RunConfig;
  model: ModelShape;
  tokenizer: Tokenizer;
  resources: Resources;
}

/** Gives each set of rows its reader of pictures, if the model takes any. */
function pictureReaders({ config, model: { vision }, tokenizer, resources }: TaskContext) {
  const decoders = vision && resources.hold(new Decoders(config.page_size, config.media_workers ?? undefined));
  return ({ dataset, isHeldOut }: Rows) => {
    const settings = {
      minPixels: config.min_pixels,
      maxPixels: (isHeldOut ? config.eval_max_pixels : null) ?? config.max_pixels,
      videoFrames: config.video_frames,
      videoFps: config.video_fps,
      secondsPerGrid: config.seconds_per_grid,
    };
    const folderOf = dataset.folderOf ?? (() => dataset.folder ?? ".");
    return vision && decoders && new PictureReader({ vision, tokenizer }, decoders, settings, folderOf);
  };
}

function runnerOf(
  { config, model, tokenizer, resources }: TaskContext,
  agent: OpenAgent,
  pictures: PictureReader | undefined,
) {
  const prompter = new Prompter(tokenizer, pictures, {
    chat: true,
    systemPrompt: config.system_prompt,
    variables: config.chat_template_kwargs,
    maxTokens: agentPromptLimit(config, model),
  });
  return resources.hold(new AgentRunner(agent, prompter, config.agent_concurrency));
}

/** A supervised row may have its answer as the last turn of its prompt, which the model would then be shown. */
async function checkAnswerIsHidden(config: RunConfig, prompts: PromptSet, dataset: Dataset): Promise<void> {
  const { prompt, row, index } = await prompts.get(0);
  if (typeof prompt === "string" || prompt.at(-1)?.role !== "assistant" || hasColumn(row, config.completion_column))
    return;
  const advice = 'Keep whole chats in a column "messages", and leave out --prompt-column';
  throw badData(dataset.locate(index), `the prompt ends with its answer, so rewards cannot evaluate it. ${advice}`);
}

/** Checks every row. `scoring` is undefined in supervised training without rewards. */
export async function openTask(
  context: TaskContext,
  scoring: Scoring | undefined,
  [main, heldOut]: [Rows, Rows | undefined],
  { emit, signal, comm }: Pick<RunHooks, "emit" | "signal" | "comm">,
): Promise<Task> {
  const { config, model, tokenizer } = context;
  const readerFor = pictureReaders(context);
  const notice = (message: string) => emit({ type: "notice", message });
  const mainReader = readerFor(main);
  const pictureFiles = () => [...(mainReader?.files ?? [])];
  const checkOf = (rows: Rows) => ({
    config,
    tokenizer,
    pictures: rows === main ? mainReader : readerFor(rows),
    signal,
    comm,
    notice,
  });
  async function opened<Set extends { skipped: number; truncated?: number }>(
    rows: Rows,
    open: (rows: Rows) => Promise<Set>,
  ): Promise<Set> {
    const { dataset } = rows;
    const unseen = model.vision || scoring?.agent ? undefined : pictureColumnOf(await dataset.row(0));
    if (unseen) notice(`The model takes only text, so it is not shown column "${unseen}" of ${dataset.name}.`);
    const set = await open(rows);
    if (set.skipped > 0) notice(`Skipping ${counted(set.skipped, "row")} of ${dataset.name} with too long a prompt.`);
    if (set.truncated)
      notice(`Cutting the end off ${counted(set.truncated, "row")} of ${dataset.name}; see --max-length.`);
    return set;
  }
  if (!scoring || algorithmOf(config).learnsFrom === "examples") {
    const open = (rows: Rows) => openExampleSet({ ...checkOf(rows), model }, rows.dataset, rows.limit);
    const [data, evalData] = [await opened(main, open), heldOut && (await opened(heldOut, open))];
    const task = { kind: "examples" as const, data, evalData, pictureFiles: pictureFiles() };
    if (!scoring || !heldOut) return task;
    // A completion that is a chat makes a chat of its prompt, without --chat.
    const asTrained = { ...config, chat: config.chat || evalData?.endOfTurn !== undefined };
    const check = { ...checkOf(heldOut), ...scoring, config: asTrained, spec: model.spec };
    const prompts = await opened(heldOut, ({ dataset, limit }) => openPromptSet(check, dataset, limit));
    await checkAnswerIsHidden(config, prompts, heldOut.dataset);
    return { ...task, scored: { ...scoring, data: prompts, evalData: prompts } };
  }
  const { agent } = scoring;
  const open = (rows: Rows) =>
    (agent ? openAgentRows : openPromptSet)(
      { ...checkOf(rows), ...scoring, model, spec: model.spec },
      rows.dataset,
      rows.limit,
    );
  return {
    kind: "prompts",
    ...scoring,
    agentRunner: agent && runnerOf(context, agent, mainReader),
    data: await opened(main, open),
    evalData: heldOut && (await opened(heldOut, open)),
    pictureFiles: pictureFiles(),
  };
}

export const endOfTurnIn = ({ data, evalData }: Task) => data.endOfTurn ?? evalData?.endOfTurn;
export const maxImageTokensIn = ({ data, evalData }: Task) =>
  Math.max(data.maxImageTokens, evalData?.maxImageTokens ?? 0);
export const longestIn = ({ data, evalData }: Task) => Math.max(data.longest, evalData?.longest ?? 0);
export const scoredPartOf = (task: Task): ScoredPrompts | undefined => (task.kind === "prompts" ? task : task.scored);
export const rewardModelsOf = (task: Task) => scoredPartOf(task)?.scorer.models ?? [];
export const rewardNamesOf = (task: Task) => scoredPartOf(task)?.scorer.names ?? [];
