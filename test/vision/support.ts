import { execFileSync } from "node:child_process";
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { onTestFinished } from "vitest";
import { Renderer } from "../../lib/chat/renderer.js";
import { Decoders } from "../../lib/data/media/decoders.js";
import { checkParts } from "../../lib/data/media/dependencies.js";
import { PictureReader, renderMultimodal } from "../../lib/data/media/picture-reader.js";
import { DEFAULT_PICTURE_SETTINGS, PAGE_SIZE } from "../../lib/models/picture-geometry.js";
import { fixture } from "../support/models.js";
import { needTool } from "../support/needs.js";
import { scratchFolder } from "../support/scratch.js";

export const VISION_FAMILIES = ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"];
export const picture = (name) => fixture("vision", name);

const { video: noFfmpeg } = await checkParts();

export const needFfmpeg = () => needTool(!noFfmpeg, `ffmpeg. ${noFfmpeg}`);

export const ffmpeg = (...args) => execFileSync("ffmpeg", ["-v", "error", "-y", ...args]);

export function openDecoders(pageSize = PAGE_SIZE) {
  const decoders = new Decoders(pageSize);
  onTestFinished(() => decoders.close());
  return decoders;
}

/** Encodes prompts whose paths are relative to the fixtures. */
export function encoderFor({ model: { vision }, tokenizer }, settings = {}) {
  const reader = new PictureReader(
    { vision, tokenizer },
    openDecoders(),
    { ...DEFAULT_PICTURE_SETTINGS, ...settings },
    () => picture("."),
  );
  return async (prompt, row = {}) =>
    renderMultimodal(new Renderer(tokenizer), await reader.attach(prompt, row, "row 1"), "row 1").encode();
}

export async function rowsFile(rows, name = "rows.jsonl") {
  const file = join(await scratchFolder(), name);
  await writeFile(file, rows.map((row) => `${JSON.stringify(row)}\n`).join(""));
  return file;
}

/** A PDF of 200 × 100 points for each colour, which fills the left half of its page. */
export function pdfOf(...colours) {
  const pages = colours.flatMap((colour, index) => {
    const content = `${colour.join(" ")} rg 0 0 100 100 re f`;
    return [
      `<< /Type /Page /Parent 2 0 R /MediaBox [0 0 200 100] /Contents ${4 + 2 * index} 0 R >>`,
      `<< /Length ${content.length} >>\nstream\n${content}\nendstream`,
    ];
  });
  const kids = colours.map((_, index) => `${3 + 2 * index} 0 R`).join(" ");
  const objects = [
    "<< /Type /Catalog /Pages 2 0 R >>",
    `<< /Type /Pages /Kids [${kids}] /Count ${colours.length} >>`,
    ...pages,
  ];
  const body = objects.map((object, index) => `${index + 1} 0 obj\n${object}\nendobj\n`).join("");
  return `%PDF-1.4\n${body}trailer\n<< /Root 1 0 R >>\n%%EOF\n`;
}
