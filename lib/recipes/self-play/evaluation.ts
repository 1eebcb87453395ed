// Evaluates both roles on the held-out paths, before and after training.
import { join } from "node:path";
import { at, pairedDifference, sum } from "../../utils.js";
import { scoreAnswer } from "./answerer.js";
import { finalText } from "./completions.js";
import { type Generated, generatorMetrics, named, numbered, propose, taskCounts } from "./generation.js";
import { type Job, type Models, sample, save } from "./job.js";
import { TOP_FILES } from "./output.js";
import { QuestionSet, type Task } from "./questions.js";
import { swarmOf } from "./settings.js";
import type { PromptedPath, PromptedTask } from "./task-pool.js";

const MIN_TOKENS = 16;

export interface EvalSet {
  pathPrompts: PromptedPath[];
  prompted: PromptedTask[];
}

export async function evalSetOf({ pool }: Job): Promise<EvalSet> {
  const paths = pool.heldOutPaths;
  return {
    pathPrompts: await pool.promptsForPaths(paths, ["held out"]),
    prompted: await pool.templateTasks(paths, "held_out"),
  };
}

/** A question that repeats one in `trainedOn` is invalid. Every generator is sampled with the same seed. */
function evaluateGenerator(
  job: Job,
  model: string,
  { pathPrompts }: EvalSet,
  trainedOn: readonly Task[],
  maxTries?: number,
) {
  const rules = { asked: job.pool.askedBefore(trainedOn), heldOut: new QuestionSet() };
  return propose(job, { model, pathPrompts, wanted: pathPrompts.length, ...rules, maxTries, key: ["evaluation"] });
}

/** Decodes each distinct prompt once, greedily. Returns a function that scores any subset of the tasks. */
async function evaluateAnswerer(job: Job, model: string, all: readonly PromptedTask[]) {
  const { pool, settings } = job;
  const prompts = new Map(all.map(({ prompt }) => [JSON.stringify(prompt), prompt]));
  const turnTokens = Math.max(MIN_TOKENS, settings.post_training_eval_answer_max_new_tokens);
  const records = await sample(job, [...prompts.values()], {
    role: "answerer",
    model,
    turnTokens,
    temperature: 0,
    key: [],
  });
  const replies = new Map([...prompts.keys()].map((key, place) => [key, at(records, place)]));
  return (prompted: readonly PromptedTask[]) => {
    const episodes = prompted.map(({ task, prompt }) => {
      const reply = replies.get(JSON.stringify(prompt)) ?? { completion: "" };
      const { reward, answer, isRight, cited, f1 } = scoreAnswer(
        pool.graph,
        swarmOf(settings, "answerer"),
        task,
        reply,
      );
      return {
        task_id: task.task_id,
        task_type: task.task_type,
        source: task.metadata.source,
        question: task.question,
        task_answer: task.answer,
        agent_answer: answer,
        success: Number(isRight),
        reward,
        graph_f1: f1,
        completion_length: [...finalText(reply)].length,
        pred_edges: cited,
        truth_edges: task.supporting_edges,
        predicted_edge_count: cited.length,
        support_edge_count: task.supporting_edges.length,
      };
    });
    const mean = (name: "success" | "reward" | "graph_f1" | "completion_length") =>
      sum(episodes.map((episode) => episode[name])) / episodes.length;
    const summary = {
      episodes: episodes.length,
      task_success_rate: mean("success"),
      avg_reward: mean("reward"),
      avg_graph_f1: mean("graph_f1"),
      avg_completion_length: mean("completion_length"),
    };
    return { model_path: model, summary, episodes };
  };
}
type Scorer = Awaited<ReturnType<typeof evaluateAnswerer>>;

function compared(original: Scorer, finetuned: Scorer, prompted: readonly PromptedTask[]) {
  const [before, after] = [original(prompted), finetuned(prompted)];
  const gains = (["task_success_rate", "avg_reward", "avg_graph_f1"] as const).map((name) => [
    name,
    after.summary[name] - before.summary[name],
  ]);
  return {
    model_evaluations: { finetuned_answerer: after, original_answerer: before },
    summary: {
      compared_models: ["finetuned_answerer", "original_answerer"],
      finetuned_answerer: after.summary,
      original_answerer: before.summary,
      delta_vs_original: Object.fromEntries(gains),
    },
  };
}

const changesIn = (before: readonly number[], after: readonly number[]) =>
  pairedDifference(after.map((score, place) => score - at(before, place)));

/** Whether each prompt's first try was valid. */
const firstTries = ({ reports }: Generated) =>
  reports.filter(({ attempt }) => attempt === 1).map(({ validation }) => Number(validation.is_valid));

function pairedScores(before: Generated, after: Generated, answerers: ReturnType<typeof compared>) {
  const { original_answerer: original, finetuned_answerer: finetuned } = answerers.model_evaluations;
  const ofAnswers = (name: "success" | "graph_f1") => {
    const scoresIn = ({ episodes }: typeof original) => episodes.map((episode) => episode[name]);
    return changesIn(scoresIn(original), scoresIn(finetuned));
  };
  return {
    generator_valid_rate: changesIn(firstTries(before), firstTries(after)),
    task_success_rate: ofAnswers("success"),
    avg_graph_f1: ofAnswers("graph_f1"),
  };
}

/** Returns the contents of post_training_evaluation.json. `original` holds the models from before round 1. */
export async function evaluateRun(
  job: Job,
  evalSet: EvalSet,
  original: Models,
  final: Models,
  trainedOn: readonly Task[],
) {
  const { context, settings } = job;
  context.print("\nevaluating on the held-out paths");
  const before = await evaluateGenerator(job, original.generator, evalSet, trainedOn, 1);
  const after = await evaluateGenerator(job, final.generator, evalSet, trainedOn);
  const fallbacks = evalSet.prompted.map(({ task, prompt }) => ({
    task: { ...task, metadata: { ...task.metadata, source: "fallback" as const } },
    prompt,
  }));
  const generated = named(job, after.prompted.length > 0 ? after.prompted : fallbacks, settings.rounds + 1);
  const all = [...evalSet.prompted, ...generated];
  const answerers = [
    await evaluateAnswerer(job, original.answerer, all),
    await evaluateAnswerer(job, final.answerer, all),
  ] as const;
  const [onGenerated, onHeldOut] = [compared(...answerers, generated), compared(...answerers, evalSet.prompted)];
  const [tasksPath, reportsPath] = [join(context.folder, TOP_FILES.tasks), join(context.folder, TOP_FILES.reports)];
  await save(
    job,
    tasksPath,
    generated.map(({ task }) => task),
  );
  await save(job, reportsPath, numbered(after.reports));
  const generators = {
    original_generator: generatorMetrics(before.reports),
    finetuned_generator: generatorMetrics(after.reports),
  };
  return {
    skipped: false,
    rounds: settings.rounds,
    pipeline_mode: settings.pipeline_mode,
    generator_model: final.generator,
    answerer_models: { finetuned_answerer: final.answerer, original_answerer: original.answerer },
    generated_tasks_path: tasksPath,
    validation_reports_path: reportsPath,
    summary: { ...onGenerated.summary, ...taskCounts(generated), ...generators.finetuned_generator },
    model_evaluations: onGenerated.model_evaluations,
    held_out: {
      summary: { ...onHeldOut.summary, ...generators },
      paired: pairedScores(before, after, onHeldOut),
      model_evaluations: onHeldOut.model_evaluations,
    },
  };
}
export type Evaluation = Awaited<ReturnType<typeof evaluateRun>>;

type RoleMetrics = [ReturnType<typeof generatorMetrics>, ReturnType<Scorer>["summary"]];

function metricsText(title: string, [generator, answerer]: RoleMetrics): string {
  const share = (count: number, all: number) => `${((100 * count) / all).toFixed(1)}% (${Math.round(count)} of ${all})`;
  const valid = share(generator.generator_valid_first_tries, generator.generator_first_tries);
  const right = share(answerer.task_success_rate * answerer.episodes, answerer.episodes);
  return `${`${title}:`.padStart(10)} generator valid ${valid}, answerer right ${right}, edge F1 ${answerer.avg_graph_f1.toFixed(3)}`;
}

const PAIRED_TITLES = [
  ["generator_valid_rate", "generator valid"],
  ["task_success_rate", "answerer right"],
  ["avg_graph_f1", "edge F1"],
] as const;

function pairedText({ value, low, high, rose, fell }: ReturnType<typeof pairedDifference>): string {
  const points = (share: number) => `${share > 0 ? "+" : ""}${(100 * share).toFixed(1)}`;
  const interval = Number.isFinite(low) ? ` [${points(low)}, ${points(high)}]` : "";
  return `${points(value)} points${interval}: ${rose} rose and ${fell} fell`;
}

export function evaluationText({ held_out: { summary, paired } }: Evaluation): string {
  return [
    metricsText("before", [summary.original_generator, summary.original_answerer]),
    metricsText("after", [summary.finetuned_generator, summary.finetuned_answerer]),
    // An evaluation that is read back from the folder may have no `paired`.
    ...(paired ? PAIRED_TITLES.map(([key, title]) => `   paired: ${title} ${pairedText(paired[key])}`) : []),
  ].join("\n");
}

/** The eval command. */
export async function evaluateModels(job: Job, evalSet: EvalSet, models: Models) {
  const { reports } = await evaluateGenerator(job, models.generator, evalSet, [], 1);
  const generator = generatorMetrics(reports);
  const answerer = (await evaluateAnswerer(job, models.answerer, evalSet.prompted))(evalSet.prompted);
  const report = await job.context.report({
    pipeline_mode: job.settings.pipeline_mode,
    generator: { model_path: models.generator, summary: generator, validation_reports: numbered(reports) },
    answerer,
  });
  job.context.print(metricsText("held out", [generator, answerer.summary]));
  return report;
}
