// `cohort symbolic-regression`: a model writes formulas, and is rewarded for how well each fits a table that it never
// sees. After seriguela, by augustocsc.
import { join } from "node:path";
import { CohortError } from "../../index.js";
import {
  at,
  type CompletionRecord,
  jsonText,
  type Recipe,
  type RecipeHost,
  type RunConfig,
  readTextFile,
  writeSynced,
} from "../kit.js";
import { algorithmDefaults } from "./defaults.js";
import { Findings } from "./findings.js";
import { type SymbolicSettings, symbolicOptions } from "./options.js";
import { type Problem, promptRows, REWARD, readProblem, rewardsOf } from "./problem.js";
import { reportOf, reportText, stepText } from "./report.js";
import { generateTool, scoreTool } from "./tools.js";
import { WARM_START, warmStart } from "./warm-start/stage.js";

const PLAIN_GPT2 = "openai-community/gpt2";
const LOG = "expressions.jsonl";
const RESULT = "formulas.json";
/** A variable and the operator after it, as GPT-2 spells them. */
const TOKENS_PER_INPUT = 4;
/** In eval, these share one computation of the prompt. */
const GROUP_SIZE = 64;

interface Job {
  config: RunConfig;
  own: SymbolicSettings;
  problem: Problem;
  host: RecipeHost;
}

function mentionInvalid({ invalid, samples }: Findings, { host }: Job): void {
  if (invalid <= 0.9 * samples) return;
  const remedy = "search with --warm-start, or give an earlier search's warm-start folder as --model";
  host.notice(`${invalid} of ${samples} formulas are invalid. If the model has not learned to write them, ${remedy}.`);
}

async function startingModel({ config, own, problem, host }: Job, rows: Parameters<RecipeHost["check"]>[1]) {
  if (own.warm_start ?? ([PLAIN_GPT2, "gpt2"].includes(config.model) && config.lora_adapter === null)) {
    await host.check(config, rows);
    return warmStart(config, own, host, problem.table.inputs.length);
  }
  for (const name of ["warm_start_examples", "warm_start_learning_rate"] as const)
    if (own[name] !== symbolicOptions[name].default)
      host.notice(`${name} is ignored: it has no effect without warm_start`);
  return undefined;
}

/** The log and the result of one problem must not be continued with another, even in a run that has finished. */
async function checkSameProblem({ problem, host }: Job): Promise<void> {
  // A new run has no such file, and one that was killed may have half of it.
  const saved = await readTextFile(join(host.folder, RESULT))
    .then(JSON.parse)
    .catch(() => undefined);
  if ((saved?.fingerprint ?? problem.fingerprint) === problem.fingerprint) return;
  const other = "other rows, another split of them, or other settings of the reward";
  throw new CohortError("BAD_CHECKPOINT", `The search in ${host.folder} had ${other}. Choose another --output-dir.`);
}

async function search(job: Job): Promise<void> {
  const { config, own, problem, host } = job;
  if (own.samples !== symbolicOptions.samples.default) host.notice("samples is ignored: max_steps limits a search");
  const rows = {
    data: promptRows(problem, config.generation_batch_size / config.num_generations),
    rewards: rewardsOf(problem),
  };
  await host.once(() => checkSameProblem(job));
  const model = await startingModel(job, rows);

  // Only the leading process has these.
  let findings: Findings | undefined;
  const findingsUpTo = async (step: number) =>
    (findings ??= await Findings.open(problem, join(host.folder, LOG), step));
  async function saveReport(found: Findings) {
    const report = reportOf(problem, found);
    await writeSynced(join(host.folder, RESULT), jsonText({ format_version: 1, ...report }));
    return report;
  }
  async function record(records: CompletionRecord[]): Promise<boolean> {
    const { step } = at(records, 0);
    const found = await findingsUpTo(step - 1);
    const solutionsBefore = found.solutions;
    const draws = await found.add(records);
    if (step % Math.ceil(config.logging_steps) === 0) host.print(stepText(draws));
    if (step === 1) mentionInvalid(found, job);
    // After every step, so that a run that is stopped leaves its best formulas.
    await saveReport(found);
    return found.solutions > solutionsBefore;
  }
  const watch = async (records: CompletionRecord[]) =>
    records.length > 0 && (await host.once(() => record(records))) ? ("stop" as const) : undefined;

  await host.train(config, { ...rows, model, watch });
  host.print(reportText(await host.once(async () => saveReport(await findingsUpTo(Number.POSITIVE_INFINITY)))));
}

/** The same search with no learning. It draws all its samples, so that the solutions among them give a rate. */
async function evaluate(job: Job): Promise<void> {
  const { config, own, problem, host } = job;
  const size = Math.min(GROUP_SIZE, own.samples);
  const records: Pick<CompletionRecord, "step" | "completion">[] = [];
  await host.evaluate(
    { ...config, num_generations: size, num_generations_eval: size },
    promptRows(problem, Math.ceil(own.samples / size)),
    ({ step, completion }) => records.push({ step, completion }),
    rewardsOf(problem),
  );
  const report = await host.once(async () => {
    const findings = await Findings.open(problem, join(host.folder, LOG), 0);
    await findings.add(records.slice(0, own.samples));
    mentionInvalid(findings, job);
    return reportOf(problem, findings);
  });
  await host.report({ model: config.model, ...report });
  host.print(reportText(report));
}

export const symbolicRegression: Recipe<typeof symbolicOptions> = {
  summary: "Search for a formula that fits a table of numbers, or with eval, draw formulas without learning.",
  options: symbolicOptions,
  aliases: { output: "output_dir" },
  required: ["data"],
  defaults: { model: PLAIN_GPT2, reward: [REWARD], max_completion_length: 30, logging_steps: 1 },
  following: algorithmDefaults,
  evaluatesWith: {},
  stages: [WARM_START],
  tools: { score: scoreTool, generate: generateTool },

  async run(command, config, own, host) {
    if (config.algorithm === "sft" || config.environment !== null)
      throw new CohortError("BAD_OPTION", "symbolic-regression takes no environment, and has --warm-start for sft.");
    if (!config.reward.includes(REWARD))
      throw new CohortError("BAD_OPTION", `--reward replaces the recipe's own; add --reward ${REWARD} to keep it.`);
    if (command === "train" && config.eval_data !== null)
      throw new CohortError("BAD_OPTION", "In place of --eval-data, give a table as --held-out-data or --test-data.");
    const problem = await readProblem(config, own);
    const inputs = problem.table.inputs.length;
    if (config.max_completion_length < TOKENS_PER_INPUT * inputs)
      host.notice(
        `A formula with all ${inputs} inputs may not fit in --max-completion-length ${config.max_completion_length}.`,
      );
    await (command === "train" ? search : evaluate)({ config, own, problem, host });
  },
};
