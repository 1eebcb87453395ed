// What a run learns from: prompts with their rewards and environment, or examples to imitate.
import type { RunConfig } from "../config/index.js";
import type { Dataset } from "../data/dataset.js";
import { openEnvironment } from "../environments/environment.js";
import type { Environment } from "../environments/types.js";
import type { ModelShape } from "../model/folder.js";
import type { Tokenizer } from "../prompt/tokenizer.js";
import { openScorer, type Scorer } from "../rewards/scorer.js";
import { type Stage, setStage } from "../rollout/episode.js";
import { openPromptSet, type PromptSet } from "../rollout/prompt-set.js";
import { CohortError } from "../shared/errors.js";
import { counted } from "../shared/units.js";
import { type ExampleSet, openExampleSet } from "../supervised/example-set.js";
import type { RunHooks } from "./events.js";
import type { Resources } from "./resources.js";

export interface Judges {
  /** Its names begin with the environment's, if that gives a reward. Its scores leave that one out. */
  scorer: Scorer;
  environment: Environment | undefined;
}

export type Task =
  | { kind: "rewards"; scorer: Scorer; stage: Stage | undefined; data: PromptSet; evalData: PromptSet | undefined }
  | { kind: "examples"; data: ExampleSet; evalData: ExampleSet | undefined };

export function environmentOf(config: RunConfig, source: string): Promise<Environment> {
  return openEnvironment(source, {
    options: config.environment_options ?? {},
    timeout: config.environment_timeout ?? undefined,
    workers: config.environment_workers ?? undefined,
  });
}

/** Needs no model, so that a mistake in a user's file shows before any download. */
export async function openJudges(config: RunConfig, resources: Resources): Promise<Judges> {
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
  if (config.environment === null) return { scorer, environment: undefined };
  const environment = resources.hold(await environmentOf(config, config.environment));
  const names = [...(environment.hasStep ? [environment.name] : []), ...scorer.names];
  const refusal = (reason: string) => new CohortError("BAD_OPTION", `--environment ${config.environment} ${reason}.`);
  if (names.length === 0) throw refusal("has only tools, and gives no reward; add --reward");
  if (new Set(names).size < names.length)
    throw refusal("has the name of a reward, so their metrics would be mixed; rename one");
  if ((config.reward_weights ?? names).length !== names.length)
    throw refusal(`makes the rewards ${names.join(", ")}, and --reward-weights needs a weight for each`);
  return { scorer: { ...scorer, names }, environment };
}

interface Rows {
  dataset: Dataset;
  limit: number | null;
}

/** Checks every row. `judges` is undefined in supervised training. */
export async function openTask(
  context: { config: RunConfig; model: ModelShape; tokenizer: Tokenizer },
  judges: Judges | undefined,
  [main, heldOut]: [Rows, Rows | undefined],
  { emit, signal }: Pick<RunHooks, "emit" | "signal">,
): Promise<Task> {
  const { config, model, tokenizer } = context;
  async function opened<Set extends { skipped: number; truncated?: number }>(
    { dataset, limit }: Rows,
    open: (dataset: Dataset, limit: number | null) => Promise<Set>,
  ): Promise<Set> {
    const set = await open(dataset, limit);
    const notice = (message: string) => emit({ type: "notice", message });
    if (set.skipped > 0) notice(`Skipping ${counted(set.skipped, "row")} of ${dataset.name} with too long a prompt.`);
    if (set.truncated)
      notice(`Cutting the end off ${counted(set.truncated, "row")} of ${dataset.name}; see --max-length.`);
    return set;
  }
  if (!judges) {
    const open = (dataset: Dataset, limit: number | null) => openExampleSet(context, dataset, limit, signal);
    return { kind: "examples", data: await opened(main, open), evalData: heldOut && (await opened(heldOut, open)) };
  }
  const { scorer, environment } = judges;
  const stage = environment && (await setStage(environment, tokenizer, config));
  const open = (dataset: Dataset, limit: number | null) =>
    openPromptSet({ config, tokenizer, scorer, stage, spec: model.spec }, dataset, limit, signal);
  return {
    kind: "rewards",
    scorer,
    stage,
    data: await opened(main, open),
    evalData: heldOut && (await opened(heldOut, open)),
  };
}

export const longestIn = ({ data, evalData }: Task) => Math.max(data.longest, evalData?.longest ?? 0);
export const rewardNamesOf = (task: Task) => (task.kind === "rewards" ? task.scorer.names : []);
