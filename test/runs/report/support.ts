import { readFileSync } from "node:fs";
import { mkdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { runReport } from "../../../lib/cli/report.js";
import { scratchFolder } from "../../support/scratch.js";

export const jsonLines = (records) => records.map((record) => `${JSON.stringify(record)}\n`).join("");

/** A run's folder with these files. A list is written as JSON Lines. */
export async function runFolder(files, folder = undefined) {
  folder ??= await scratchFolder();
  await mkdir(folder, { recursive: true });
  for (const [name, content] of Object.entries(files)) {
    const text = Array.isArray(content)
      ? jsonLines(content)
      : typeof content === "string"
        ? content
        : JSON.stringify(content);
    await writeFile(join(folder, name), text);
  }
  return folder;
}

/** What the eval command writes for rows of these scores, under a reward that also counts words. */
export async function evaluationFolder(name, scores, change = (lines) => lines) {
  const lines = scores.map((reward, row) => ({
    ...{ step: 0, group: row, row, prompt: `Question ${row}`, completion: "Answer" },
    ...{ reward, rewards: { mine: reward }, metrics: { words: 3 } },
  }));
  const files = { "evaluation.json": { "rewards/mine/words": 3 }, "completions.jsonl": change(lines) };
  return runFolder(files, join(await scratchFolder(), name));
}

export const dataIn = (page) => JSON.parse(/id="data">(.*?)<\/script>/s.exec(readFileSync(page, "utf8"))[1]);

/** Runs the report command in this process. */
export async function report(...folders) {
  const page = join(await scratchFolder(), "page.html");
  const printed = [];
  const print = (text) => printed.push(text);
  await runReport([...folders, "--output", page], { print, warn: print });
  return { page, printed, runs: dataIn(page).runs };
}
