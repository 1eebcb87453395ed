import { createHash } from "node:crypto";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { z } from "zod";
import { CohortError, messageOf } from "../../lib/shared/errors.js";
import { runScript, scriptPath } from "./process.js";
import { cacheFolder } from "./python.js";
import type { Workload } from "./workloads.js";

/** A hub id, or a folder of random weights that is made once for each shape. */
export function prepareModel(workload: Workload, python: string): string {
  if (workload.kind === "natural") return workload.model;
  const shape = JSON.stringify(workload.shape);
  const key = createHash("sha256")
    .update(shape)
    .update(readFileSync(scriptPath("make_model.py")))
    .digest("hex");
  const folder = join(cacheFolder, "bench", `${workload.shape.model_type}-${key.slice(0, 12)}`);
  if (!existsSync(folder)) runScript(python, "make_model.py", [folder, shape]);
  return folder;
}

/** The tokenizer has one token for each character. */
function randomPrompts(count: number, length: number): string[] {
  return Array.from({ length: count }, (_, row) =>
    createHash("shake256", { outputLength: length }).update(String(row)).digest("base64").slice(0, length),
  );
}

const questionRow = z.object({ question: z.string() });

function readQuestions(file: string, count: number): string[] {
  if (!existsSync(file)) throw new CohortError("BAD_DATA", `--data: ${file} does not exist.`);
  const lines = readFileSync(file, "utf8").trimEnd().split("\n");
  if (lines.length < count) throw new CohortError("BAD_DATA", `${file} needs at least ${count} rows for these steps.`);
  return lines.slice(0, count).map((line, index) => {
    try {
      return questionRow.parse(JSON.parse(line)).question;
    } catch (cause) {
      const problem = cause instanceof SyntaxError ? messageOf(cause) : 'it needs a "question" string';
      throw new CohortError("BAD_DATA", `${file}, line ${index + 1}: ${problem}.`, { cause });
    }
  });
}

export function writeRows(file: string, workload: Workload, count: number, questionsFile = ""): void {
  const prompts =
    workload.kind === "fixed"
      ? randomPrompts(count, workload.promptTokens)
      : readQuestions(questionsFile, count).map((content) => [{ role: "user", content }]);
  writeFileSync(file, prompts.map((prompt) => `${JSON.stringify({ prompt })}\n`).join(""));
}
