// The reports that the command prints: of a run as it starts, of a dry run, and of a profile.

import type { WorkPlan } from "../../bindings/types.js";
import { algorithmOf } from "../algorithms/index.js";
import { counted, excerpt, formatBytes, formatNumber } from "../common/format.js";
import { at } from "../common/values.js";
import { type RunConfig, trainerCount } from "../config/schema.js";
import type { Score } from "../rollout/rewards/scorer.js";
import type { DryRunReport, ProfileReport, RunSummary } from "../runs/events.js";

export const batchLine = (config: RunConfig) => algorithmOf(config).describeStep(config);
const samples = (config: RunConfig) => algorithmOf(config).learnsFrom !== "examples";

function processesLine({ config, plan, training }: RunSummary): string {
  if (!training) return String(config.processes);
  const ahead = config.max_staleness > 0 ? " a step ahead" : "";
  const samplers = config.sampler_processes > 0 ? `, ${config.sampler_processes} sampling${ahead}` : "";
  return `${trainerCount(config)} training (ZeRO stage ${plan.zeroStage}${config.offload ? ", offloaded" : ""})${samplers}`;
}

function samplingLine({ config, plan }: RunSummary): string {
  if (!samples(config)) return "";
  const isScattered = plan.zeroStage === 3 && (config.offload || trainerCount(config) > 1);
  const fromShards = isScattered && config.sampler_processes === 0 && !plan.gatherForSampling;
  return `up to ${counted(plan.decodeRows, "row")} at once${fromShards ? ", from shards, which is slow" : ""}`;
}

function towerLine({ tower, adapter, training }: RunSummary): string {
  if (!tower || !training) return "";
  const role = tower.isTrained ? (adapter ? "adapted" : "trained") : "frozen";
  return `the tower's ${counted(tower.parameters, "parameter")} are ${role}`;
}

export function passText({ passTokens, recompute, keptTokens }: WorkPlan): string {
  const reusing =
    keptTokens > 0 ? `; sampling is the forward pass for up to ${counted(keptTokens, "token")} a step` : "";
  return `up to ${counted(passTokens, "token")}${recompute ? ", recomputing activations" : ""}${reusing}`;
}

const { format: compact } = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const modelLine = (config: RunConfig, { family, parameters }: Pick<RunSummary, "family" | "parameters">) =>
  `${config.model} (${family}, ${compact(parameters)} parameters)`;

/** A line with no value is left out. */
export function labelled(lines: readonly [name: string, value: string][]): string {
  return lines
    .filter(([, value]) => value !== "")
    .map(([name, value]) => `${`${name}:`.padStart(10)} ${value}`)
    .join("\n");
}

export function summaryText(summary: RunSummary): string {
  const { config, training, plan, adapter } = summary;
  const weightOf = (index: number) => (config.reward_weights ? ` × ${config.reward_weights[index]}` : "");
  const lines: [string, string][] = [
    ["model", modelLine(config, summary)],
    [
      "adapter",
      adapter
        ? `LoRA of rank ${adapter.settings.r} on ${[...adapter.settings.targetModules, ...(adapter.settings.targetParameters ?? [])].join(", ")} (${compact(adapter.parameters)} parameters)`
        : "",
    ],
    ["vision", towerLine(summary)],
    ["device", `${summary.device} (${summary.kernels}; ${counted(summary.threads, "thread")})`],
    [
      "precision",
      summary.dtype === "float32" || !training ? summary.dtype : `${summary.dtype}, with float32 master weights`,
    ],
    ["data", `${summary.data.name} (${counted(summary.data.rows, "row")})`],
    ["episodes", config.environment === null ? "" : `in ${config.environment}`],
    ["agent", typeof config.agent === "string" ? config.agent : ""],
    ["rewards", summary.rewards.map((name, index) => name + weightOf(index)).join(" + ")],
  ];
  if (config.processes > 1) lines.push(["processes", processesLine(summary)]);
  if (training) {
    const held = Object.entries(training.memory).filter(([, bytes]) => bytes > 0);
    const algorithm = [config.algorithm, algorithmOf(config).variant?.(config) ?? []].flat().join(", ");
    const resumed = training.resumedFrom ? `, resumed from ${training.resumedFrom}` : "";
    lines.push(
      [
        "training",
        `${algorithm}, learning rate ${config.learning_rate.toExponential()}, ${counted(training.totalSteps, "step")}${resumed}`,
      ],
      ["each step", batchLine(config)],
      ["each pass", passText(plan)],
      ["sampling", samplingLine(summary)],
      ["memory", held.map(([part, bytes]) => `${part} ${formatBytes(bytes)}`).join(", ")],
    );
  } else if (samples(config)) {
    lines.push([
      "each row",
      `${counted(config.num_generations_eval, "completion")} at temperature ${config.temperature}`,
    ]);
  }
  lines.push(["output", config.output_dir]);
  return labelled(lines);
}

/** A picture is hundreds of the same token. */
const withoutRepeats = (text: string) =>
  text.replace(/(<\|\w+\|>)\1{3,}/g, (all, token: string) => `${token}×${all.length / token.length}`);

function scoreText(score: Score | undefined): string {
  if (!score) return "not scored, as it needs a model's weights";
  if (score.failure !== undefined) return "failed";
  return score.value === null ? "null" : formatNumber(score.value);
}

export function dryRunText(report: DryRunReport): string {
  const { config, steps, samples, trainedText } = report;
  const what = trainedText ? "example" : "prompt";
  const summary = labelled([
    ["model", modelLine(config, report.model)],
    ["data", `${report.dataName} (${counted(report.rows, "row")}, of up to ${counted(report.longestTokens, "token")})`],
    ["training", steps === undefined ? "" : `${config.algorithm}, ${counted(steps, "step")}`],
    ["each step", steps === undefined ? "" : batchLine(config)],
    ["output", config.output_dir],
  ]);
  const scored = samples.flatMap(({ completion, scores }) => [
    `  ${excerpt(completion, 80)}`,
    ...scores.map(([name, score]) => `    ${name}: ${scoreText(score)}`),
  ]);
  const first = [
    `\nThe first ${what}, as the model reads it (${counted(report.promptTokens, "token")}):`,
    ...["-".repeat(40), withoutRepeats(report.prompt), "-".repeat(40)],
  ];
  return [
    "A dry run: no weights are loaded, and nothing is written.",
    summary,
    ...(config.agent === null ? first : ["\nThe agent loads. It makes its own prompts, so none can be shown."]),
    ...(trainedText ? ["\nWhat carries loss:", ...trainedText.map((text) => `  ${excerpt(text, 400)}`)] : []),
    ...(scored.length > 0 ? ["\nThe rewards, on made-up completions of it:", ...scored] : []),
  ].join("\n");
}

const percent = (share: number) => `${(100 * share).toFixed(1)}%`;

export function profileText({ ranks, trace, traceIsCut }: ProfileReport): string {
  const { seconds, phases, trained_tokens: trained, reused_tokens: reused } = at(ranks, 0);
  const rows = Object.entries(phases)
    .sort(([, a], [, b]) => b - a)
    .map(([name, own]) => `  ${name.padEnd(20)}${own.toFixed(2).padStart(10)} s${percent(own / seconds).padStart(8)}`);
  return [
    `time by phase${ranks.length > 1 ? " on rank 0" : ""}, of ${seconds.toFixed(2)} s:`,
    ...rows,
    ...(trained > 0
      ? [`sampling was the forward pass for ${percent(reused / trained)} of ${counted(trained, "trained token")}`]
      : []),
    `open ${trace} in Perfetto${traceIsCut ? "; it holds only the first part of the run" : ""}`,
  ].join("\n");
}
