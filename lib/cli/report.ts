// `cohort report RUN...`
import { statSync } from "node:fs";
import { mkdir } from "node:fs/promises";
import { dirname, join } from "node:path";
import { parseArgs } from "node:util";
import { badOption, messageOf } from "../common/errors.js";
import { counted } from "../common/format.js";
import { differenceText, estimateText, evaluationsIn } from "../runs/report/page/scores.js";
import { findRuns, readRuns } from "../runs/report/runs.js";
import type { RunData } from "../runs/report/types.js";
import { REPORT_FILE, writeReport } from "../runs/report/write.js";
import type { Display } from "./display.js";

export const REPORT_SUMMARY = "Write one HTML page of charts and completions for a run, or for several overlaid.";

const USAGE = "cohort report RUN... [--output FILE]";
const HELP = `${USAGE}

${REPORT_SUMMARY}

  RUN       A run's output folder, or a folder of runs. Evaluations are compared with the first, row by row.
  --output  The page to write. Unset, it is ${REPORT_FILE} in RUN or, given several, in the working folder.`;

const isFolder = (path: string) => statSync(path, { throwIfNoEntry: false })?.isDirectory() === true;

function parse(args: string[]) {
  try {
    const options = { output: { type: "string" }, help: { type: "boolean", short: "h" } } as const;
    return parseArgs({ args, options, allowPositionals: true });
  } catch (error) {
    throw badOption(`${messageOf(error).split(/\.\s/)[0]}; the usage is: ${USAGE}`);
  }
}

function pageFor([first = ".", ...others]: string[], output: string | undefined): string {
  if (output === undefined)
    return join(others.length > 0 ? "." : isFolder(first) ? first : dirname(first), REPORT_FILE);
  if (/\.html?$/i.test(output)) return output;
  if (isFolder(output)) return join(output, REPORT_FILE);
  // A slip must not replace a log.
  throw badOption(`--output ${output} has to end in .html, or be a folder`);
}

function scoreLines(runs: readonly RunData[]): string[] {
  const evaluated = evaluationsIn(runs);
  return [
    ...evaluated.flatMap(({ name, scores }) =>
      scores.slice(0, 1).map(([metric, score]) => `${name}: ${metric} ${estimateText(score)}`),
    ),
    ...evaluated.flatMap(({ name, differences }) =>
      differences.map(
        ([metric, difference]) => `${name} - ${evaluated[0]?.name}: ${metric} ${differenceText(difference)}`,
      ),
    ),
  ];
}

export async function runReport(args: string[], display: Display): Promise<void> {
  const { values, positionals } = parse(args);
  if (values.help) return display.print(HELP);
  if (positionals.length === 0) throw badOption(`missing RUN, a run's output folder; the usage is: ${USAGE}`);
  const folders = await findRuns(positionals);
  const page = pageFor(positionals, values.output);
  const runs = await readRuns(folders.map((folder) => ({ folder })));
  try {
    await mkdir(dirname(page), { recursive: true });
    await writeReport(page, runs);
  } catch (error) {
    throw badOption(`${page} cannot be written (${messageOf(error)}); choose another place with --output`);
  }
  for (const { name, notes } of runs) for (const note of notes) display.warn(`note: ${name}: ${note}`);
  for (const line of scoreLines(runs)) display.print(line);
  display.print(`saved the report of ${counted(runs.length, "run")} in ${page}`);
}
