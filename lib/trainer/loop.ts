// The one training loop: roll out, update, log, evaluate, save.
//
// A step makes a new `Progress` and leaves the old one as it was, so a step that is interrupted has not happened.

import type { WorkPlan } from "../../bindings/types.js";
import type { StepData, Update, UpdateContext } from "../algorithms/algorithm.js";
import { algorithmOf } from "../algorithms/index.js";
import { CohortError } from "../common/errors.js";
import { counted } from "../common/format.js";
import { appendLines } from "../common/json-lines.js";
import type { Metrics } from "../common/statistics.js";
import { sum } from "../common/values.js";
import type { RunConfig } from "../config/schema.js";
import { scoredLength } from "../policy/batch.js";
import type { ExampleSet } from "../rollout/example-set.js";
import { samplesOf } from "../rollout/groups.js";
import { failuresIn, faultNotices, outcomeOf } from "../rollout/metrics.js";
import type { OutputFolder } from "../runs/output-folder.js";
import type { Progress } from "../runs/state.js";
import { forWindow, type MetricWindow, meansOf, sumCounts, sumsIn, withMetrics, withRates } from "../runs/window.js";
import { evaluate } from "./evaluation.js";
import type { StepListener } from "./hooks.js";
import type { Session } from "./inputs.js";
import type { Profiled } from "./profiler.js";
import { batchMetrics, batchRecords, type SampledBatch, StepSampler } from "./sampling.js";
import type { Selection } from "./selection.js";
import { rewardNamesOf, type Task } from "./task.js";
import { learningRate, type Timeline } from "./timeline.js";

export interface LoopContext extends Session, Profiled {
  timeline: Timeline;
  output: OutputFolder;
  onStep: StepListener | undefined;
  selection: Selection | undefined;
  saveCheckpoint(progress: Progress): Promise<void>;
}

/** What one step has done. */
interface StepReport extends Omit<Update<unknown>, "state"> {
  progress: Progress;
  batches: SampledBatch[];
  /** Those that were sampled or, in supervised training, read. */
  tokens: number;
}

/** A reward whose every call fails for this many steps in a row is broken, not unlucky. */
const FAILED_STEPS_TO_STOP = 3;

export function firstProgress(config: RunConfig, task: Task): Progress {
  const counts = { step: 0, updates: 0, skippedUpdates: 0, promptsTaken: 0, tokens: 0 };
  const unfinishedLine = config.eval_on_start && task.evalData ? {} : null;
  return { ...counts, algorithm: null, sampledAhead: [], unfinishedLine, window: {} };
}

export class TrainingLoop {
  private failedSteps = new Map<string, number>();

  /** `savedStep` is the step of the checkpoint in the output folder that `progress` comes from, if any. */
  constructor(
    private readonly context: LoopContext,
    private progress: Progress,
    private savedStep: number | undefined,
  ) {}

  /** A signal, a broken reward or a bad row saves the last whole step. After any other failure the weights are suspect. */
  async run(): Promise<Progress> {
    const { timeline, world, task, selection } = this.context;
    try {
      await this.evaluateIfDue();
      // A checkpoint from another folder may have been stopped in its evaluation, and be the best.
      if (selection?.best?.step === this.progress.step) await this.save();
      while (this.progress.step < timeline.totalSteps && !this.progress.isStopped && !selection?.isOutOfPatience) {
        const started = performance.now();
        const report = await (task.kind === "examples" ? this.stepOnExamples(task.data) : this.stepOnRollouts(task));
        await this.announce(report, (performance.now() - started) / 1000);
        await this.log(report);
        await this.evaluateIfDue();
        if (this.isSaveDue()) await this.save();
        this.stopIfRewardIsBroken();
        await this.context.collectProfile();
      }
      return this.progress;
    } catch (error) {
      if (!world.isCollectiveError(error)) throw error;
      if (world.isStopping) await this.save();
      // A second failure here must not hide the first.
      else if (this.progress.step > 0) await this.save().catch(() => {});
      throw error;
    }
  }

  private async stepOnRollouts(task: Extract<Task, { kind: "prompts" }>): Promise<StepReport> {
    const { config, world, emit, onStep } = this.context;
    const before = this.progress;
    const context = { ...this.context, ...task, prompts: task.data };
    emit({ type: "activity", activity: "sampling" });
    const sampler = new StepSampler(context, before);
    const batches = await sampler.batches();
    const groups = batches.flatMap(({ sampled }) => sampled);
    const lengths = groups.flatMap((group) =>
      samplesOf(group).map(
        ({ tokens, branches = [{ prompt: group.source.ids }] }) =>
          sum(branches.map(({ prompt }) => prompt.length)) + tokens.length,
      ),
    );
    const taken = { promptsTaken: before.promptsTaken + groups.length, tokens: before.tokens + sum(lengths) };
    const sampling = { batches, tokens: sum(groups.flatMap(samplesOf).map(scoredLength)) };
    const observations = batches.map(({ sampled }) => batchMetrics(context, sampled));

    // A recipe may end the run here, with a last step that has no update.
    const verdict = batches.length > 0 && onStep?.(batchRecords(before.step + 1, batches, task.scorer.names));
    if (verdict && (await world.gatherOrStop(verdict)).includes("stop"))
      return { ...sampling, observations, progress: { ...before, ...taken, step: before.step + 1, isStopped: true } };

    // A step's only update waits for the samplers, so a signal can interrupt both. Epochs of updates run beside them.
    const { updatesInEpochs } = algorithmOf(config);
    const finishAhead = await sampler.startAhead(updatesInEpochs ? world.uninterruptible() : world);
    const update = await this.update({ batches, examples: [] }, updatesInEpochs ? undefined : finishAhead);
    const sampledAhead = await finishAhead();
    await this.context.policy.syncSamplers();
    return {
      ...update,
      ...sampling,
      observations: [...observations, ...update.observations],
      progress: { ...update.progress, ...taken, sampledAhead },
    };
  }

  private async stepOnExamples(data: ExampleSet): Promise<StepReport> {
    const { timeline, world, policy } = this.context;
    const { promptsTaken, tokens: tokensBefore } = this.progress;
    const length = timeline.rowsInBatch(promptsTaken);
    const reading = Array.from({ length }, (_, offset) => data.get(timeline.rowAfter(promptsTaken + offset)));
    const examples = await world.replicated(() => Promise.all(reading));
    const update = await this.update({ batches: [], examples });
    await policy.syncSamplers();
    const tokens = sum(examples.flat().map((example) => example.tokens.length));
    const progress = { ...update.progress, promptsTaken: promptsTaken + length, tokens: tokensBefore + tokens };
    return { ...update, progress, batches: [], tokens };
  }

  private async update(data: Pick<StepData, "batches" | "examples">, beforeStep?: () => Promise<unknown>) {
    const { config, timeline, policy, task, hardware, emit } = this.context;
    const { step: stepsDone, algorithm: state } = this.progress;
    emit({ type: "activity", activity: "updating" });
    const optimizer = {
      learningRate: learningRate(config, stepsDone, timeline.totalSteps),
      beta1: config.adam_beta1,
      beta2: config.adam_beta2,
      epsilon: config.adam_epsilon,
      weightDecay: config.weight_decay,
      maxGradNorm: config.max_grad_norm,
    };
    const context: UpdateContext = {
      ...this.context,
      learningRate: optimizer.learningRate,
      samplerIsExact:
        hardware.dtype === "float32" && config.max_staleness === 0 && !config.vllm_importance_sampling_correction,
      picturesAt: async (position) => (task.kind === "prompts" ? (await task.data.get(position)).pictures : undefined),
      step: () => Promise.resolve(beforeStep?.()).then(() => policy.step(optimizer)),
    };
    const microSteps = timeline.microSteps(stepsDone);
    const keepsBatch = !timeline.microSteps(stepsDone + 1)[0]?.samples;
    const update = await algorithmOf(config).update(context, { ...data, stepsDone, microSteps, keepsBatch }, state);
    const { updates, skippedUpdates } = policy;
    return {
      ...update,
      progress: { ...this.progress, step: stepsDone + 1, updates, skippedUpdates, algorithm: update.state },
      latest: { learning_rate: optimizer.learningRate, ...update.latest, skipped_updates: skippedUpdates },
    };
  }

  /** Takes the step into the run's progress, and reports it and whatever went wrong in it. */
  private async announce(report: StepReport, seconds: number): Promise<void> {
    const { timeline, emit, policy, task, counters } = this.context;
    const names = rewardNamesOf(task);
    const outcomes = report.batches.flatMap(({ sampled }) => sampled.flatMap(samplesOf).map(outcomeOf));
    const observations = [
      ...report.observations,
      forWindow(sumCounts(counters, names, outcomes)),
      { step_time: seconds },
    ];
    const hasSkipped = report.progress.skippedUpdates > this.progress.skippedUpdates;
    this.progress = { ...report.progress, window: withMetrics(report.progress.window, observations) };

    const { step } = this.progress;
    const metrics = this.metricsIn(withMetrics({}, observations), report);
    emit({ type: "step", step, totalSteps: timeline.totalSteps, seconds, sampledTokens: report.tokens, metrics });
    const { plan } = policy;
    await policy.updatePlan();
    const failures = failuresIn(outcomes, names);
    for (const message of [
      hasSkipped && "the loss or its gradient is not finite, so the weights were left as they were.",
      ...shrunkNotices(plan, policy.plan),
      report.notice,
      ...failures.map((failure) => failure.message),
      ...faultNotices(outcomes),
    ])
      if (message) emit({ type: "notice", message: `Step ${step}: ${message}` });
    if (outcomes.length === 0) return;
    const broken = failures.filter(({ all }) => all);
    this.failedSteps = new Map(broken.map(({ name }) => [name, (this.failedSteps.get(name) ?? 0) + 1]));
  }

  /** Writes the step's completions, and its line of metrics unless that has to wait for an evaluation. */
  private async log(report: StepReport): Promise<void> {
    const { config, timeline, output, world, task, counters, emit } = this.context;
    const { step, isStopped, window } = this.progress;
    const logs = this.isDue(config.logging_strategy, config.logging_steps) || (step === 1 && config.logging_first_step);
    if (config.log_completions) {
      const records = batchRecords(step, report.batches, rewardNamesOf(task), report.credits);
      if (world.isRankZero) await appendLines(output.log("completions"), records);
      if (logs) emit({ type: "completions", records });
    }
    const isLast = step === timeline.totalSteps || isStopped;
    const evaluates = task.evalData && (isLast || this.isDue(config.eval_strategy, config.eval_steps));
    if (!logs && !evaluates) return;
    const line = this.metricsIn(window, report);
    const text = counters?.textOf(sumsIn(window));
    if (text) emit({ type: "breakdown", text });
    this.progress = { ...this.progress, window: {}, unfinishedLine: evaluates ? line : null };
    if (!evaluates) await this.writeLine(line);
  }

  /** If the evaluation is interrupted, the line is written without it, and a resume redoes both. */
  private async evaluateIfDue(): Promise<void> {
    const { config, output } = this.context;
    const { step, unfinishedLine } = this.progress;
    if (!unfinishedLine) return;
    const logFile = config.log_completions ? output.log("evalCompletions") : undefined;
    let metrics: Metrics = {};
    try {
      metrics = await evaluate(this.context, "evalData", step, logFile);
      this.progress = { ...this.progress, unfinishedLine: null };
    } finally {
      const named = Object.entries(metrics).map(([name, value]) => [`eval_${name}`, value]);
      await this.writeLine({ ...unfinishedLine, ...Object.fromEntries(named) });
    }
    this.context.selection?.add({ step, metrics });
  }

  private async save(): Promise<void> {
    if (this.savedStep === this.progress.step) return;
    this.savedStep = this.progress.step;
    await this.context.saveCheckpoint(this.progress);
  }

  private stopIfRewardIsBroken(): void {
    const [broken] = [...this.failedSteps].find(([, steps]) => steps >= FAILED_STEPS_TO_STOP) ?? [];
    if (broken === undefined) return;
    const message = `Every call of reward ${broken} has failed for ${FAILED_STEPS_TO_STOP} steps in a row. Fix it, then continue with --resume-from-checkpoint.`;
    throw this.context.world.markCollective(new CohortError("RUN_FAILED", message));
  }

  /** A new best is saved whenever it comes, and so is the step at which the run stops for want of one. */
  private isSaveDue(): boolean {
    const { config, selection } = this.context;
    if (config.save_strategy === "no") return false;
    const isSelected = selection?.best?.step === this.progress.step || selection?.isOutOfPatience;
    return isSelected || this.isDue(config.save_strategy, config.save_steps);
  }

  /** A run that is stopped early has its last step there. */
  private isDue(strategy: RunConfig["save_strategy"], steps: number): boolean {
    const { step, isStopped } = this.progress;
    return isStopped ? strategy !== "no" : this.context.timeline.isDue(step, strategy, steps);
  }

  private metricsIn(window: MetricWindow, { latest }: StepReport): Metrics {
    const { timeline, counters } = this.context;
    const { step, tokens } = this.progress;
    const means = withRates(meansOf(window), counters, sumsIn(window));
    return { epoch: timeline.epochsAfter(step), num_tokens: tokens, ...latest, ...means };
  }

  private async writeLine(metrics: Metrics): Promise<void> {
    const { world, output, emit } = this.context;
    const { step } = this.progress;
    if (world.isRankZero) await appendLines(output.log("metrics"), [{ step, ...metrics }]);
    emit({ type: "logged", step, metrics });
  }
}

function shrunkNotices(before: WorkPlan, now: WorkPlan): string[] {
  const changed = (...names: (keyof WorkPlan)[]) => names.some((name) => now[name] !== before[name]);
  const size = `${counted(now.passTokens, "token")}${now.recompute ? ", with recomputation" : ""}`;
  return [
    changed("passTokens", "headSlice", "recompute") &&
      `a pass ran out of memory, and was done again. From here a pass takes ${size}; the maths is the same.`,
    changed("decodeRows", "cacheTokens") &&
      `sampling ran out of memory, and went on with fewer rows. From here it decodes up to ${counted(now.decodeRows, "row")} at once; the maths is the same.`,
    changed("gatherForSampling") &&
      "there was no memory to gather the weights. From here sampling fetches each layer for each token, which is far slower.",
  ].filter((notice) => notice !== false);
}
