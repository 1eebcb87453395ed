// Shows a run's events: on a terminal with one live line at the bottom, and otherwise as plain lines.

import { createLogUpdate } from "log-update";
import {
  counted,
  excerpt,
  formatBytes,
  formatDuration,
  formatNumber,
  printable,
  progressBar,
} from "../common/format.js";
import { withInterval } from "../common/intervals.js";
import { withoutSecrets } from "../common/secrets.js";
import { mean } from "../common/statistics.js";
import { at, sum } from "../common/values.js";
import type { RunEvent, RunSummary } from "../runs/events.js";
import { dryRunText, profileText, summaryText } from "./summary.js";

type EventOf<Type> = Extract<RunEvent, { type: Type }>;

/** The live line averages over this many steps. */
const LIVE_STEPS = 10;
/** The speed and the time left come from this many, since one batch of samples may serve several steps. */
const RECENT_STEPS = 64;
/** Where steps are quick, plain lines come no more often than this. */
const QUIET_MILLISECONDS = 5000;

/** The first of these that a step has. Supervised training has only a loss, as has a step on earlier completions. */
const headline = (...all: object[]) =>
  ["reward", "teacher_kl"].find((name) => all.some((metrics) => name in metrics)) ?? "loss";

/** The score is the mean over `steps`, and the pace that of `recent`. */
function stepText(steps: readonly EventOf<"step">[], recent: readonly EventOf<"step">[], bar: boolean): string {
  const last = at(recent, recent.length - 1);
  const seconds = sum(recent.map((step) => step.seconds));
  const average = (name: string) => mean(steps.map(({ metrics }) => metrics[name] ?? Number.NaN));
  const shown = headline(...steps.map(({ metrics }) => metrics));
  return [
    `step ${last.step}/${last.totalSteps}${bar ? ` ${progressBar(last.step / last.totalSteps)}` : ""}`,
    `${shown} ${formatNumber(average(shown))}`,
    `${Math.round(sum(recent.map((step) => step.sampledTokens)) / seconds)} tokens/s`,
    `${formatDuration((seconds / recent.length) * (last.totalSteps - last.step))} left`,
  ].join("  ");
}

function evaluationText({ step, rows, metrics }: EventOf<"evaluation">, summary: RunSummary | undefined): string {
  const parts = (summary?.rewards ?? []).map((name) => `${name} ${formatNumber(metrics[`rewards/${name}/mean`])}`);
  const passes = Object.keys(metrics).filter((name) => name.startsWith("pass@"));
  return [
    `evaluation${summary?.training ? ` at step ${step}` : ""}, ${counted(rows, "row")}:`,
    `${headline(metrics)} ${withInterval(metrics, headline(metrics))}${parts.length > 1 ? ` (${parts.join(", ")})` : ""}`,
    ...("loss" in metrics && "reward" in metrics ? [`loss ${formatNumber(metrics.loss)}`] : []),
    ...passes.map((name) => `${name} ${formatNumber(metrics[name])}`),
  ].join("  ");
}

export class Display {
  private readonly live: ReturnType<typeof createLogUpdate> | undefined;
  private summary: RunSummary | undefined;
  private recent: EventOf<"step">[] = [];
  private unprinted: EventOf<"step">[] = [];
  private printedAt = Number.NEGATIVE_INFINITY;
  private downloading = "";

  constructor(
    private readonly out: NodeJS.WriteStream,
    private readonly errors: NodeJS.WriteStream,
  ) {
    // The cursor stays visible: hiding it would take signal handlers to bring it back.
    this.live = out.isTTY && process.env.TERM !== "dumb" ? createLogUpdate(out, { showCursor: true }) : undefined;
  }

  print(text: string): void {
    this.write(this.out, text);
  }

  warn(text: string): void {
    this.write(this.errors, text);
  }

  close(): void {
    this.live?.clear();
  }

  readonly show = (event: RunEvent): void => {
    if (event.type === "notice") this.warn(`${event.isWarning ? "warning" : "note"}: ${event.message}`);
    else if (event.type === "download") this.showDownload(event);
    else if (event.type === "activity" || event.type === "transfer") this.showLive(event.activity);
    else if (event.type === "step") this.showStep(event);
    else if (event.type === "completions") this.showCompletions(event);
    else if (event.type === "breakdown") this.print(event.text);
    else if (event.type === "evaluation") this.print(evaluationText(event, this.summary));
    else if (event.type === "dry run") this.print(dryRunText(event.report));
    else if (event.type === "profile") this.print(profileText(event));
    else if (event.type === "saved") this.print(`saved the ${event.what} in ${event.folder}`);
    else if (event.type === "start") {
      this.summary = event.summary;
      this.recent = [];
      this.print(`${summaryText(event.summary)}\n`);
    }
  };

  private write(stream: NodeJS.WriteStream, text: string): void {
    this.live?.clear();
    stream.write(`${printable(withoutSecrets(text))}\n`);
  }

  private showLive(activity: string): void {
    const { recent } = this;
    const progress = recent.length > 0 ? `${stepText(recent.slice(-LIVE_STEPS), recent, true)}  ` : "";
    this.live?.(printable(progress + activity));
  }

  private showDownload({ file, received, total }: EventOf<"download">): void {
    const isNew = file !== this.downloading;
    this.downloading = file;
    if (!this.live && isNew) this.print(`downloading ${file} (${formatBytes(total)})`);
    if (!isNew && received < total && performance.now() - this.printedAt < 100) return;
    if (this.live) this.printedAt = performance.now();
    this.showLive(
      `downloading ${file} ${progressBar(received / total)} ${formatBytes(received)} of ${formatBytes(total)}`,
    );
  }

  private showStep(event: EventOf<"step">): void {
    this.recent = [...this.recent.slice(1 - RECENT_STEPS), event];
    this.unprinted.push(event);
    // A terminal has the live line, and keeps ten lines for the record.
    const isDue = this.live
      ? event.step % Math.ceil(event.totalSteps / 10) === 0
      : performance.now() - this.printedAt >= QUIET_MILLISECONDS;
    if (!isDue && event.step < event.totalSteps) return;
    this.print(stepText(this.unprinted, this.recent, false));
    this.unprinted = [];
    this.printedAt = performance.now();
  }

  private showCompletions({ records }: EventOf<"completions">): void {
    for (const record of records.slice(0, this.summary?.config.num_completions_to_print ?? undefined)) {
      const scores = `reward ${formatNumber(record.reward)}  advantage ${formatNumber(record.advantage)}`;
      this.print(`  group ${record.group}  ${scores}  ${excerpt(record.completion, 200)}`);
    }
  }
}
