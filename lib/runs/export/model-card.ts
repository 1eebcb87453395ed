// README.md of an exported model: where it comes from, how it scored, and how to prompt it.
// Cards get published, so this names no local folder, and shows users' text only as code.

import { basename, parse } from "node:path";
import { stringify } from "yaml";
import { jsonText } from "../../common/files.js";
import { withInterval } from "../../common/intervals.js";
import { withoutSecrets } from "../../common/secrets.js";
import { RepositoryCache } from "../../models/hub/cache.js";
import { cacheRoot } from "../../models/hub/client.js";
import { isHubId } from "../../models/hub/model-files.js";
import { OutputFolder, RUN_CONFIG } from "../output-folder.js";
import { readEvaluations } from "../ranking.js";
import { scoreNamesIn } from "../report/page/metric-names.js";
import type { ExportSettings } from "./settings.js";

export interface CardSubject {
  /** The folder or hub id that was exported. */
  source: string;
  runFolder: string | undefined;
  /** The base of its adapter, if it had one. */
  base: string | null | undefined;
  settings: ExportSettings;
}

/** Longer than any run of backticks in the text. */
const fenceFor = (text: string, least: number) =>
  "`".repeat(Math.max(least, ...[...text.matchAll(/`+/g)].map(([run]) => run.length + 1)));

function inline(text: string): string {
  const line = text.replace(/\s+/g, " ").replaceAll("|", "\\|");
  const padding = line.includes("`") ? " " : "";
  return [fenceFor(line, 1), line, fenceFor(line, 1)].join(padding);
}

const block = (language: string, text: string) => `${fenceFor(text, 3)}${language}\n${text}${fenceFor(text, 3)}`;
const table = (header: string[], rows: string[][]) =>
  [header, header.map(() => "---"), ...rows].map((cells) => `| ${cells.join(" | ")} |`).join("\n");

/** A folder such as "runs/warm" has the form of a hub id too, so only a model that was downloaded counts. */
const isFromHub = (name: string) =>
  isHubId(name) &&
  new RepositoryCache(cacheRoot(process.env), { type: "model", name, errorCode: "BAD_MODEL" }).exists();

async function runSections(output: OutputFolder, source: string): Promise<{ start: unknown; sections: string[] }> {
  const config = (await output.readRecord(RUN_CONFIG)) ?? {};
  const checkpoint = /^checkpoint-(\d+)$/.exec(basename(source))?.[1];
  const step = checkpoint === undefined ? (await output.finish())?.modelStep : Number(checkpoint);
  const names = (value: unknown) => [value ?? []].flat().map((name) => parse(String(name).replace(/\?.*/s, "")).base);
  const facts = {
    Algorithm: names(config.algorithm),
    Steps: names(step),
    "Learning rate": names(config.learning_rate),
    "LoRA rank": names(config.lora_r),
    Data: names(config.data),
    Rewards: names(config.reward),
    Environment: names(config.environment),
  };
  const rows = Object.entries(facts).flatMap(([name, values]) =>
    values.length > 0 ? [[name, values.map(inline).join(", ")]] : [],
  );
  const sections = ["## Training", table(["Setting", "Value"], rows)];

  const evaluations = await readEvaluations(output);
  const [before, after] = [0, step].map((wanted) => evaluations.find((evaluation) => evaluation.step === wanted));
  if (after) {
    const shown = before && before !== after ? [before, after] : [after];
    const scores = scoreNamesIn(Object.keys(after.metrics)).map((name) => [
      inline(name),
      ...shown.map(({ metrics }) => withInterval(metrics, name)),
    ]);
    sections.push(
      "## Evaluation",
      "These are the run's scores on its held-out rows, before the export. Brackets are 95% intervals.",
      table(
        ["Metric", ...shown.map((evaluation) => (evaluation === after ? "This model" : "Before training"))],
        scores,
      ),
    );
  }
  return { start: config.model, sections };
}

export async function modelCardOf({ source, runFolder, base, settings }: CardSubject): Promise<string> {
  const run = runFolder === undefined ? undefined : await runSections(new OutputFolder(runFolder), source);
  const origin = String(base ?? run?.start ?? source);
  const isOnHub = await isFromHub(origin);
  const metadata = { library_name: "transformers", ...(isOnHub && { base_model: origin }), tags: ["cohort"] };
  const prompting = settings.chat ? "through its chat template" : "as plain text, without a chat template";
  const card = [
    `---\n${stringify(metadata)}---`,
    "# Model card",
    `Cohort exported this model, which is based on ${inline(isOnHub ? origin : basename(origin))}. Check that model's licence before you share it.`,
    ...(run?.sections ?? []),
    "## Use",
    `Prompt it ${prompting}, with these settings. \`generation_config.json\` has those for sampling, and \`Modelfile\` has them for Ollama.`,
    block("json", jsonText(settings)),
    "To run it with Ollama, from this folder, if Ollama imports its architecture from safetensors:",
    block("sh", "ollama create my-model\nollama run my-model\n"),
  ];
  return withoutSecrets(`${card.join("\n\n")}\n`);
}
