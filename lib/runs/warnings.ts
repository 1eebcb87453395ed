// Detects the usual ways in which a run fails to learn, from its metrics. A run and its report use the same rules.
import { algorithmOf } from "../algorithms/index.js";
import { counted } from "../common/format.js";
import type { Metrics } from "../common/statistics.js";
import { sum } from "../common/values.js";
import type { RunConfig } from "../config/schema.js";
import type { ObserverOpener } from "./observer.js";
import { type Change, Trend } from "./trend.js";

/** A report reads these from run_config.json, which may lack some. */
export type WarningSettings = Partial<RunConfig>;

/** The minimum window. With a smaller one, noise would eventually trigger a warning in a healthy run. */
const WINDOW_STEPS = 5;
const WINDOW_GROUPS = 32;
/** A run that ends before it has filled a window is checked on what there is, if that is this many steps. */
const FEWEST_STEPS = 3;
const EQUAL_SHARE = 0.95;
const CUT_OFF_SHARE = 0.9;
/** Entropy has collapsed when it is under this share of where it began, and under this many nats. */
const ENTROPY_SHARE = 0.1;
const ENTROPY_NATS = 0.08;
/** A run is checked for a flat loss or reward at its end, and once after this many steps beyond its warmup. */
const TREND_STEPS = 200;

/** Means over one step or several. */
interface Span {
  steps: number;
  metrics: Metrics;
}

const stepsIn = (spans: readonly Span[]) => sum(spans.map(({ steps }) => steps));
const percent = (share: number) => `${Math.round(100 * share)}%`;

function meanOver(spans: readonly Span[], read: (metrics: Metrics) => number | undefined): number {
  const known = spans.filter(({ metrics }) => Number.isFinite(read(metrics)));
  return sum(known.map(({ steps, metrics }) => steps * Number(read(metrics)))) / stepsIn(known);
}

/** In a run of only a few steps, the threshold is 100%. */
const isNearlyAll = (share: number, least: number, window: readonly Span[]) =>
  share >= (stepsIn(window) < WINDOW_STEPS ? 1 : least);

function allZero(window: readonly Span[], settings: WarningSettings): string | undefined {
  const isZero = ({ metrics }: Span) => metrics.reward === 0 && !metrics.reward_std;
  if (algorithmOf(settings).learnsFrom !== "rewards" || !window.every(isZero)) return undefined;
  return (
    `every reward in the last ${counted(stepsIn(window), "step")} was 0, and equal rewards teach nothing. Check the ` +
    "reward with --dry-run, and read some completions with --log-completions. If the model never succeeds, give it a " +
    "warm start: train on worked examples with --algorithm sft, and use that run as --model."
  );
}

function equalRewards(window: readonly Span[], settings: WarningSettings): string | undefined {
  const algorithm = algorithmOf(settings);
  if (algorithm.learnsFromEqualRewards?.(settings)) return undefined;
  // PPO has no groups, and RLOO's own share is of rewards less their KL penalty.
  const share = meanOver(window, (metrics) => (metrics.reward_std === 0 ? 1 : (metrics.frac_reward_zero_std ?? 0)));
  if (!isNearlyAll(share, EQUAL_SHARE, window)) return undefined;
  const hasNoGroups = !algorithm.comparesGroups;
  const reward = meanOver(window, (metrics) => metrics.reward).toFixed(2);
  const options = ["--temperature", ...(hasNoGroups ? [] : ["--num-generations"])].join(" or ");
  return (
    `${percent(share)} of the ${hasNoGroups ? "batches" : "groups"} in the last ${counted(stepsIn(window), "step")} had equal rewards ` +
    `(${reward} on average), and those teach nothing. The rows are too hard or too easy, or the reward cannot tell ` +
    `completions apart. Read some with --log-completions, and raise ${options}` +
    `${hasNoGroups || settings.dynamic_sampling ? "" : ", or add --dynamic-sampling"}.`
  );
}

function cutOff(window: readonly Span[], settings: WarningSettings): string | undefined {
  const share = meanOver(window, (metrics) => metrics["completions/clipped_ratio"]);
  // A one-token completion has no room for an EOS, so truncation is expected.
  if (settings.max_completion_length === 1 || !isNearlyAll(share, CUT_OFF_SHARE, window)) return undefined;
  // With no reward, as in distillation, an unfinished completion teaches as much as a finished one.
  if (!settings.mask_truncated_completions && !window.some(({ metrics }) => "reward" in metrics)) return undefined;
  const effect = settings.mask_truncated_completions
    ? "--mask-truncated-completions leaves them out of training"
    : "the rewards see unfinished text";
  const now = settings.max_completion_length ? ` from ${settings.max_completion_length}` : "";
  return (
    `${percent(share)} of the completions in the last ${counted(stepsIn(window), "step")} were cut off before their end, ` +
    `so ${effect}. Unless that is meant, raise --max-completion-length${now}` +
    `${settings.max_turn_length ? " or --max-turn-length" : ""}, or end them with --stop-strings.`
  );
}

function collapse(window: readonly Span[], first: readonly Span[], settings: WarningSettings): string | undefined {
  const before = meanOver(first, ({ entropy }) => entropy);
  const now = meanOver(window, ({ entropy }) => entropy);
  if (!(now < Math.min(ENTROPY_SHARE * before, ENTROPY_NATS))) return undefined;
  const flags = algorithmOf(settings).explorationFlags;
  return (
    `entropy has collapsed, from ${before.toPrecision(2)} to ${now.toPrecision(2)}: the model writes nearly the same ` +
    `every time, and has stopped exploring. Unless it has learned the task, lower --learning-rate, or raise ${flags}.`
  );
}

function flat(metric: string, { steps, from, to }: Change, settings: WarningSettings): string {
  const rate = settings.learning_rate ? ` from ${settings.learning_rate.toExponential()}` : "";
  const isAdapted = Boolean(settings.lora_r || settings.use_peft);
  const remedies = [
    `raise --learning-rate${rate}`,
    ...(isAdapted && !settings.lora_target_modules?.includes("all-linear")
      ? ["check that --lora-target-modules is all-linear"]
      : []),
    metric === "loss" ? "train for more steps" : "put more prompts in a step",
  ];
  return (
    `the ${metric} has stayed flat over ${counted(steps, "step")}, from ${from.toPrecision(3)} to ${to.toPrecision(3)}. ` +
    `Unless the model could do the task already, ${new Intl.ListFormat("en", { type: "disjunction" }).format(remedies)}.`
  );
}

const alwaysNull = (name: string) =>
  `reward ${name} has been null for every completion so far, so it teaches nothing. Null means "does not apply"; ` +
  "check that the rows have the columns that it reads. --dry-run shows what it returns.";

type Finding = [kind: string, message: string | undefined];

/** Gives each warning once. */
export class WarningMonitor {
  private readonly first: Span[] = [];
  private readonly window: Span[] = [];
  private readonly windowSteps: number;
  private readonly given = new Set<string>();
  /** For each reward, whether it has ever returned a number or failed. */
  private readonly hasAnswered = new Map<string, boolean>();

  private readonly trend = new Trend();

  /** A run that was resumed may have done its learning before, so its trend is not judged. */
  constructor(
    private readonly settings: WarningSettings,
    private readonly isResumed = false,
  ) {
    const groups = Number(settings.generation_batch_size) / Number(settings.num_generations) || 1;
    this.windowSteps = Math.max(WINDOW_STEPS, Math.ceil(WINDOW_GROUPS / groups));
  }

  /** `metrics` are means over `steps` steps, and NaN has no value. */
  add(metrics: Metrics, steps = 1): string[] {
    const { trend, settings } = this;
    const due = TREND_STEPS + Math.floor(settings.warmup_steps ?? 0);
    const wasDue = trend.steps >= due;
    const { learnsFrom } = algorithmOf(settings);
    if (!this.isResumed && learnsFrom !== "rollouts")
      trend.add(metrics[learnsFrom === "examples" ? "loss" : "reward"], steps);
    return [...this.addToWindow(metrics, steps), ...(!wasDue && trend.steps >= due ? this.checkTrend() : [])];
  }

  /** Steps that sampled nothing are ignored. */
  private addToWindow(metrics: Metrics, steps: number): string[] {
    if (!("reward" in metrics || "completions/clipped_ratio" in metrics)) return [];
    const span = { steps, metrics };
    if (stepsIn(this.first) < FEWEST_STEPS) this.first.push(span);
    this.window.push(span);
    while (stepsIn(this.window.slice(1)) >= this.windowSteps) this.window.shift();
    for (const [key, failures] of Object.entries(metrics)) {
      const name = /^rewards\/([^/]+)\/failures$/.exec(key)?.[1];
      if (name === undefined || this.hasAnswered.get(name)) continue;
      this.hasAnswered.set(name, failures > 0 || Number.isFinite(metrics[`rewards/${name}/mean`]));
    }
    return stepsIn(this.window) >= this.windowSteps ? this.check() : [];
  }

  /** For the end of a run. */
  finish(): string[] {
    return [...(stepsIn(this.window) >= FEWEST_STEPS ? this.check() : []), ...this.checkTrend()];
  }

  private checkTrend(): string[] {
    // Equal rewards explain a flat one, and need other remedies.
    if (this.given.has("equal")) return [];
    const metric = algorithmOf(this.settings).learnsFrom === "examples" ? "loss" : "reward";
    const change = metric === "loss" ? this.trend.flatLoss() : this.trend.flatReward();
    return this.once([["flat", change && flat(metric, change, this.settings)]]);
  }

  private check(): string[] {
    const { window, first, settings } = this;
    const found: Finding[] = [
      ["equal", allZero(window, settings) ?? equalRewards(window, settings)],
      ["cut off", cutOff(window, settings)],
      ["entropy", collapse(window.slice(-WINDOW_STEPS), first, settings)],
    ];
    for (const [name, has] of this.hasAnswered) if (!has) found.push([`null ${name}`, alwaysNull(name)]);
    return this.once(found);
  }

  private once(found: readonly Finding[]): string[] {
    return found.flatMap(([kind, message]) => {
      if (message === undefined || this.given.has(kind)) return [];
      this.given.add(kind);
      return [message];
    });
  }
}

export const atStep = (step: number, warning: string) => `Step ${step}: ${warning}`;

export const openWarnings: ObserverOpener = async ({ config, warn }) => {
  let monitor = new WarningMonitor(config);
  return {
    onEvent(event) {
      if (event.type === "start" && event.summary.training?.firstStep) monitor = new WarningMonitor(config, true);
      if (event.type !== "step") return;
      const { step, totalSteps, metrics } = event;
      for (const warning of [...monitor.add(metrics), ...(step === totalSteps ? monitor.finish() : [])])
        warn(atStep(step, warning));
    },
    async close() {},
  };
};
