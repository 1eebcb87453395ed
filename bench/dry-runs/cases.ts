// The dry-run cases: large models on common GPUs, and each recipe at its published size.
import { execFileSync } from "node:child_process";
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { packageRoot } from "../../lib/common/files.js";
import { flagsOf, PLAIN_RUN } from "../shared/runs.js";
import type { ShapeName } from "../shared/shapes.js";
import { NUMBERS } from "./dummy-model.js";

/** The memory is what CUDA reports, which is less than the card's name says. */
export const CARDS = {
  H100: { mebibytes: 81079, capability: 90, multiprocessors: 132 },
  "A100 40 GB": { mebibytes: 40339, capability: 80, multiprocessors: 108 },
  "24 GB card": { mebibytes: 22502, capability: 86, multiprocessors: 80 },
  "16 GB card": { mebibytes: 15952, capability: 86, multiprocessors: 48 },
};

interface Files {
  model: string;
  scratch: string;
}

export interface Case {
  workload: string;
  /** A recipe's estimate must be close to its peak. */
  isRecipe?: boolean;
  /** A file with the words in which its prompts differ. */
  wordsFrom?: string;
  shape: ShapeName;
  card: keyof typeof CARDS;
  gpus: number;
  /** MiB of each GPU that another program holds. */
  heldByOthers?: number;
  /** It offloads, or has so many ranks that their host tensors would not fit either. */
  needsLargeHost?: boolean;
  /** Its plan is for more memory than there is, so it must recover from an OOM. */
  runsOut?: boolean;
  /** It runs to its end, since it has several phases. The other cases are stopped before they save. */
  finishes?: boolean;
  args(files: Files): string[];
}

const example = (name: string) => join(packageRoot, "examples", name);

/** A group's completions are all alike here, so they have no advantage. With an entropy bonus they are still trained. */
const EVERY_ROW = { entropy_coef: 1e-9 };

function writeJson(file: string, value: unknown): string {
  writeFileSync(file, JSON.stringify(value));
  return file;
}

/** Each prompt starts with a word of its own, so no two share a prefix. */
function plain(promptTokens: number, options: object): Case["args"] {
  const rows = Array.from({ length: NUMBERS }, (_, row) => ({ prompt: row + " a".repeat(promptTokens - 1) }));
  return ({ model, scratch }) =>
    flagsOf({ model, data: writeJson(join(scratch, "rows.json"), rows), reward: PLAIN_RUN.reward, ...options });
}

/** A clip has CLEVRER's size: 128 frames of 480 × 320. Each has its own colour, or they would share their cache. */
function videoQa({ model, scratch }: Files): string[] {
  const rows = Array.from({ length: 16 }, (_, clip) => {
    const [video, source] = [join(scratch, `${clip}.mp4`), `color=size=480x320:color=0x${clip.toString(16)}00000`];
    execFileSync("ffmpeg", ["-v", "error", "-f", "lavfi", "-i", source, "-frames:v", "128", video]);
    return { video, problem: "What will happen?\nA. The cube stops\nB. The ball falls", solution: "A" };
  });
  const data = writeJson(join(scratch, "rows.json"), rows);
  const options = { config: example("video-qa.yaml"), model, data, paper_protocol: false };
  return ["video-qa", ...flagsOf({ ...options, ...EVERY_ROW })];
}

/** A page of US Letter with only a bar on it, which becomes as many tokens as a full one. */
function pdfWithBar(height: number): string {
  const drawing = `0 0 300 ${height} re f`;
  const objects = [
    "<< /Type /Catalog /Pages 2 0 R >>",
    "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
    "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Contents 4 0 R >>",
    `<< /Length ${drawing.length} >> stream\n${drawing}\nendstream`,
  ];
  const body = objects.map((object, index) => `${index + 1} 0 obj ${object} endobj\n`).join("");
  return `%PDF-1.4\n${body}trailer << /Root 1 0 R >>\n%%EOF\n`;
}

function ocr({ model, scratch }: Files): string[] {
  const bench = join(scratch, "bench");
  mkdirSync(join(bench, "pdfs"), { recursive: true });
  const tests = Array.from({ length: 28 }, (_, page) => {
    writeFileSync(join(bench, "pdfs", `${page}.pdf`), pdfWithBar(10 * page));
    return JSON.stringify({ id: `test-${page}`, pdf: `${page}.pdf`, page: 1, type: "present", text: "word" });
  });
  writeFileSync(join(bench, "tests.jsonl"), tests.join("\n"));
  return ["ocr", ...flagsOf({ config: example("ocr.yaml"), model, data: bench, ...EVERY_ROW })];
}

/** An episode would end with its first turn here, so that turn is as long as a whole episode may be. */
function sqlAgent({ model }: Files): string[] {
  const questions = { questions_path: example("sql/questions.json"), db_dir: example("sql/databases") };
  return ["sql-agent", ...flagsOf({ model, ...questions, max_new_tokens: 1024, ...EVERY_ROW })];
}

/** As for the SQL agent, each role has one turn that is as long as its episodes may be under `swarm_v2`. */
function selfPlay({ model, scratch }: Files): string[] {
  const phase = { model_name_or_path: model, max_steps: 2 };
  const settings = {
    dry_run: false,
    rounds: 1,
    generator_phase: { ...phase, max_completion_length: 2176 },
    answerer_phase: { ...phase, max_completion_length: 1600 },
  };
  const config = writeJson(join(scratch, "self-play.json"), settings);
  return ["self-play", ...flagsOf({ config, graph_path: example("self-play/graph.json") })];
}

function symbolicPpo({ model }: Files): string[] {
  return ["symbolic-regression", ...flagsOf({ model, algorithm: "ppo", data: example("data/power.csv") })];
}

const h100 = (gpus: number) => ({ card: "H100", gpus }) as const;
const small = { card: "24 GB card", gpus: 1 } as const;
const LORA = { lora_r: 16, lora_target_modules: "all-linear" };
const crowded = { shape: "qwen3-1.7b", ...h100(1), heldByOthers: 20_000 } as const;

const video = { workload: "Video QA, with offload", isRecipe: true, ...h100(2), needsLargeHost: true, args: videoQa };

export function grpoOf(rows: number, promptTokens: number, completionTokens: number, more = "", options: object = {}) {
  const sizes = { per_device_train_batch_size: rows, max_completion_length: completionTokens };
  return {
    workload: `GRPO, ${rows} × (${promptTokens} + ${completionTokens.toLocaleString("en")})${more}`,
    args: plain(promptTokens, { ...EVERY_ROW, ...sizes, ...options }),
  };
}

export const CASES: Record<string, Case> = {
  "7b-on-2": { shape: "qwen2.5-7b", ...h100(2), ...grpoOf(64, 512, 1024) },
  "7b-on-4-long": { shape: "qwen2.5-7b", ...h100(4), ...grpoOf(28, 512, 8000, "", { num_generations: 28 }) },
  "7b-on-8-small": { shape: "qwen2.5-7b", card: "A100 40 GB", gpus: 8, needsLargeHost: true, ...grpoOf(32, 512, 1024) },
  "7b-lora": { shape: "qwen2.5-7b", ...small, ...grpoOf(32, 512, 1024, ", LoRA", LORA) },
  "llama-lora": { shape: "llama-3.1-8b", card: "A100 40 GB", gpus: 1, ...grpoOf(32, 512, 1024, ", LoRA", LORA) },
  "qwen3.5-on-2": { shape: "qwen3.5-4b", ...h100(2), ...grpoOf(64, 512, 1024) },
  "experts-lora": {
    shape: "qwen3-30b-a3b",
    ...h100(1),
    ...grpoOf(32, 512, 1024, ", LoRA on attention", {
      ...LORA,
      lora_target_modules: ["q_proj", "k_proj", "v_proj", "o_proj"],
    }),
  },
  "8b-4bit": {
    shape: "qwen3-8b",
    card: "16 GB card",
    gpus: 1,
    ...grpoOf(32, 512, 1024, ", LoRA in 4 bits", { ...LORA, load_in_4bit: true }),
  },
  "shared-gpu": { ...crowded, ...grpoOf(256, 256, 2048, ", with 20,000 MiB held by another program") },
  "shared-gpu-unplanned": {
    ...crowded,
    heldByOthers: 30_000,
    runsOut: true,
    ...grpoOf(256, 256, 2048, ", with 30,000 MiB held and a plan for 79 GiB", { memory_limit: 79 }),
  },
  ppo: {
    workload: "PPO, 1,024 × (64 + 64)",
    shape: "gpt2",
    ...small,
    args: plain(64, { algorithm: "ppo", batch_size: 1024, mini_batch_size: 64, max_completion_length: 64 }),
  },
  "video-qa-3b": { shape: "qwen2.5-vl-3b", ...video },
  "video-qa-7b": { shape: "qwen2.5-vl-7b", ...video },
  "video-qa-qwen3": { shape: "qwen3-vl-8b", ...video },
  ocr: { workload: "OCR", isRecipe: true, shape: "qwen2.5-vl-7b", ...h100(8), needsLargeHost: true, args: ocr },
  "sql-agent": {
    workload: "The SQL agent",
    isRecipe: true,
    shape: "qwen3-0.6b",
    ...small,
    wordsFrom: example("sql/questions.json"),
    args: sqlAgent,
  },
  "self-play": {
    workload: "Self-play",
    isRecipe: true,
    shape: "qwen2.5-0.5b",
    ...small,
    wordsFrom: example("self-play/graph.json"),
    finishes: true,
    args: selfPlay,
  },
  "symbolic-ppo": {
    workload: "Symbolic regression with PPO",
    isRecipe: true,
    shape: "gpt2",
    ...small,
    args: symbolicPpo,
  },
};
