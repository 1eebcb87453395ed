// Acts on a run's evaluations: which checkpoint is the best, and whether to stop early. All ranks decide alike.

import { badOption } from "../common/errors.js";
import { counted, formatNumber } from "../common/format.js";
import type { RunConfig } from "../config/schema.js";
import type { BestCheckpoint, OutputFolder } from "../runs/output-folder.js";
import {
  bestOf,
  type Criterion,
  criterionOf,
  type Evaluation,
  evaluationsWithoutGain,
  readEvaluations,
} from "../runs/ranking.js";
import type { RunHooks } from "./hooks.js";
import type { Session } from "./inputs.js";
import { rewardNamesOf } from "./task.js";

type Context = Pick<Session, "world" | "task"> & Pick<RunHooks, "emit"> & { config: RunConfig };

export class Selection {
  private constructor(
    private readonly context: Context,
    private readonly criterion: Criterion,
    private readonly evaluations: Evaluation[],
    /** Among the evaluations that have a checkpoint, or are about to get one. */
    public best: BestCheckpoint | undefined,
  ) {}

  /** Undefined for a run that does not compare its evaluations. The logs must be cut back to the resumed step. */
  static async open(context: Context, output: OutputFolder): Promise<Selection | undefined> {
    const criterion = criterionOf(context.config);
    if (!criterion) return undefined;
    const { evaluations, steps } = await context.world.onRankZero(async () => ({
      evaluations: await readEvaluations(output),
      steps: await output.checkpointSteps(),
    }));
    const [best, ever] = [bestOf(evaluations, criterion, steps), bestOf(evaluations, criterion)];
    if (ever && ever.step !== best?.step && context.config.save_strategy !== "no") {
      const message = `Step ${ever.step} has the best ${ever.metric} so far, but no checkpoint, so it cannot be chosen.`;
      context.emit({ type: "notice", message });
    }
    return new Selection(context, criterion, evaluations, best);
  }

  add(evaluation: Evaluation): void {
    const { criterion, evaluations, context } = this;
    const { step, metrics } = evaluation;
    if (!Number.isFinite(metrics[criterion.metric])) this.reportMissing(evaluation);
    evaluations.push(evaluation);
    if (context.config.save_strategy !== "no")
      this.best = bestOf(evaluations, criterion, [this.best?.step ?? step, step]);
  }

  get isOutOfPatience(): boolean {
    const { early_stopping_patience: patience, early_stopping_threshold: threshold } = this.context.config;
    return patience !== null && evaluationsWithoutGain(this.evaluations, this.criterion, threshold) >= patience;
  }

  /** Tells how the run has ended. */
  conclude(isEarly: boolean): void {
    const { best, criterion, evaluations } = this;
    const { config, emit } = this.context;
    const notice = (message: string, isWarning = false) => emit({ type: "notice", message, isWarning });
    const metric = `eval_${criterion.metric}`;
    if (isEarly)
      notice(
        `Stopping early: ${metric} has not improved in ${counted(config.early_stopping_patience ?? 0, "evaluation")}.`,
      );
    if (!best) {
      if (config.load_best_model_at_end)
        notice(`No checkpoint has a value of ${metric}, so the last model is saved.`, true);
      return;
    }
    const role = config.load_best_model_at_end ? " It becomes the run's model." : "";
    notice(`The best checkpoint is that of step ${best.step}, with ${metric} ${formatNumber(best.value)}.${role}`);
    const before = evaluations.find(({ step }) => step === 0)?.metrics[criterion.metric] ?? Number.NaN;
    if (criterion.sign * (best.value - before) <= 0)
      notice(
        `No checkpoint is better than the model before training, whose ${metric} was ${formatNumber(before)}.`,
        true,
      );
  }

  /** A reward may return a metric only for some completions. Any other name that is missing is a mistake. */
  private reportMissing({ step, metrics }: Evaluation): void {
    const { task, world, emit } = this.context;
    const { metric } = this.criterion;
    const mayCome = metric in metrics || rewardNamesOf(task).some((name) => metric.startsWith(`rewards/${name}/`));
    const names = `The evaluation has ${Object.keys(metrics)
      .filter((name) => Number.isFinite(metrics[name]))
      .join(", ")}.`;
    if (!mayCome) throw world.markCollective(badOption(`--metric-for-best-model ${metric} is not a metric. ${names}`));
    emit({
      type: "notice",
      message: `Step ${step}: eval_${metric} has no value, so this evaluation is not ranked. ${names}`,
    });
  }
}
