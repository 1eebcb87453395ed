// Real runs of the command on made-up models and rows, with each rank's peak memory. None of this needs Python.
import { execFileSync } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { z } from "zod";
import { packageRoot } from "../../lib/common/files.js";
import { writeRandomModel } from "../../lib/models/random-model.js";

export type Shape = { vocab_size: number } & Record<string, unknown>;

const commandIn = (root: string) => join(root, "bin", "train.js");
const noteSchema = z.object({ script: z.string().optional(), rank: z.string().optional(), bytes: z.number() });
const word = (index: number) => `w${index}`;

export const flagsOf = (options: object) => Object.entries(options).map(([name, value]) => `--${name}=${value}`);

/** Each of these is one token of GPT-2's, and of SmolLM2's. */
export const WORDS =
  "the a one old new small red house river road man woman child dog tree stone saw made took left near under over and but then very day night rain light door".split(
    " ",
  );

export const SMALL = {
  vocab_size: 2048,
  hidden_size: 256,
  intermediate_size: 768,
  num_hidden_layers: 4,
  num_attention_heads: 4,
  num_key_value_heads: 2,
  max_position_embeddings: 8192,
};
/** Its completions end at random, after 16 tokens on average, so that allocation sizes keep changing. */
export const STOPPING = { ...SMALL, eos_token_id: Array.from({ length: 128 }, (_, id) => id + 1000) };

/** Unless the shape names an end-of-text token, every completion has its full length. */
export async function randomModel(scratch: string, shape: Shape): Promise<string> {
  const folder = mkdtempSync(join(scratch, "model-"));
  const words = Array.from({ length: shape.vocab_size - 1 }, (_, index) => word(index));
  await writeRandomModel(folder, { model_type: "llama", tie_word_embeddings: true, ...shape }, words);
  return folder;
}

/** Its template adds one token after each message. */
export async function randomChatModel(scratch: string, shape: Shape): Promise<string> {
  const folder = await randomModel(scratch, shape);
  writeFileSync(
    join(folder, "chat_template.jinja"),
    "{% for message in messages %}{{ message.content }} w0 {% endfor %}",
  );
  return folder;
}

/** The prompts' lengths are spread evenly from `shortest` to `promptTokens`. */
export function madeUpRows(scratch: string, count: number, promptTokens: number, shortest = promptTokens): string {
  const file = join(scratch, `rows-${count}-${shortest}-${promptTokens}.jsonl`);
  const lengthOf = (row: number) => promptTokens - (row % (promptTokens - shortest + 1));
  const prompt = (row: number) => Array.from({ length: lengthOf(row) }, (_, at) => word((row + at) % 256)).join(" ");
  writeFileSync(
    file,
    Array.from({ length: count }, (_, row) => `${JSON.stringify({ prompt: prompt(row) })}\n`).join(""),
  );
  return file;
}

/** No group ties under this reward, so none is skipped. */
export const PLAIN_RUN = {
  reward: fileURLToPath(new URL("../peer/reward.js", import.meta.url)),
  device: "cpu",
  dtype: "float32",
  save_strategy: "no",
};

export function cohort(args: string[], env: NodeJS.ProcessEnv = {}, root = packageRoot): string {
  return execFileSync(process.execPath, [commandIn(root), ...args], {
    encoding: "utf8",
    env: { ...process.env, ...env },
  });
}

/** Indexed by rank. The launcher process is excluded. */
function readPeaks(file: string, command: string): number[] {
  const lines = readFileSync(file, "utf8").trim().split("\n");
  const notes = lines.map((line) => noteSchema.parse(JSON.parse(line))).filter(({ script }) => script === command);
  const ranks = notes.filter(({ rank }) => rank !== undefined);
  const peaks: number[] = [];
  for (const { rank = 0, bytes } of ranks.length > 0 ? ranks : notes) peaks[Number(rank)] = bytes;
  return peaks;
}

/** `report` is the content of the JSON file of that name in the run's output folder. `root` is the checkout to run. */
export function measuredRun(scratch: string, flags: string[], reportName: string, root = packageRoot) {
  const folder = mkdtempSync(join(scratch, "run-"));
  const [output, notes] = [join(folder, "output"), join(folder, "peaks.jsonl")];
  const probe = new URL("./memory-probe.js", import.meta.url);
  const began = performance.now();
  cohort([...flags, `--output-dir=${output}`], { NODE_OPTIONS: `--import=${probe}`, MEMORY_PROBE_FILE: notes }, root);
  const seconds = (performance.now() - began) / 1000;
  const report: unknown = JSON.parse(readFileSync(join(output, reportName), "utf8"));
  const peaks = readPeaks(notes, commandIn(root));
  rmSync(folder, { recursive: true });
  return { seconds, peaks, report };
}
