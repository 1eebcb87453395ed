import type { RunConfig } from "../config/index.js";
import { counted } from "../shared/units.js";
import type { RunSummary } from "../training/events.js";

function batchLine(config: RunConfig): string {
  const shape = (completions: number) =>
    `${counted(completions / config.num_generations, "prompt")} × ${counted(config.num_generations, "completion")}`;
  const perStep = config.per_device_train_batch_size * config.gradient_accumulation_steps;
  const limit = `of up to ${counted(config.max_completion_length, "token")}`;
  if (perStep % config.generation_batch_size === 0 && config.num_iterations === 1) return `${shape(perStep)} ${limit}`;
  const passes = config.num_iterations > 1 ? `, each used ${config.num_iterations} times` : "";
  return `${counted(perStep, "completion")} ${limit}, from batches of ${shape(config.generation_batch_size)}${passes}`;
}

export function summaryText(summary: RunSummary): string {
  const { config, training, plan } = summary;
  const size = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format(
    summary.parameters,
  );
  const weightOf = (index: number) => (config.reward_weights ? ` × ${config.reward_weights[index]}` : "");
  const lines: [string, string][] = [
    ["model", `${config.model} (${summary.family}, ${size} parameters)`],
    ["device", `${summary.device} (${summary.kernels}; ${counted(summary.threads, "thread")})`],
    ["precision", summary.dtype],
    ["data", `${summary.data.name} (${counted(summary.data.rows, "row")})`],
    ["rewards", summary.rewards.map((name, index) => name + weightOf(index)).join(" + ")],
  ];
  if (training) {
    const algorithm = config.algorithm === "grpo" ? `grpo, ${config.loss_type} loss` : config.algorithm;
    const resumed = training.resumedFrom ? `, going on from ${training.resumedFrom}` : "";
    lines.push(
      [
        "training",
        `${algorithm}, learning rate ${config.learning_rate.toExponential()}, ${counted(training.totalSteps, "step")}${resumed}`,
      ],
      ["each step", batchLine(config)],
      ["each pass", `up to ${counted(plan.passTokens, "token")}${plan.recompute ? ", recomputing activations" : ""}`],
    );
  } else {
    lines.push([
      "each row",
      `${counted(config.num_generations_eval, "completion")} at temperature ${config.temperature}`,
    ]);
  }
  lines.push(["output", config.output_dir]);
  return lines.map(([name, value]) => `${`${name}:`.padStart(10)} ${value}`).join("\n");
}
