// A model of a published shape whose weights are a hole in a sparse file, so that it takes no disk.
// As a command: node dist/bench/dry-runs/dummy-model.js SHAPE FOLDER
import { mkdir, truncate, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { jsonText } from "../../lib/common/files.js";
import { readModelShape } from "../../lib/models/folder.js";
import { singleWeightsFile } from "../../lib/models/hub/model-files.js";
import { BYTES_PER_ELEMENT, layOut } from "../../lib/models/safetensors.js";
import { SHAPES, type ShapeName } from "../shared/shapes.js";

/** The numbers below this are words, so that prompts can differ. Equal prompts would share their cache. */
export const NUMBERS = 1024;
/** In a dry run the simulator always samples token 0, so that must not be an EOS. */
const UNKNOWN = "a";
const MARKERS = ["im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"];
const idOf = (marker: string) => 1 + MARKERS.indexOf(marker);

const TEMPLATE = `
{%- if tools %}{{ '<|im_start|>system\\nCall these in <tool_call></tool_call>: ' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for turn in messages %}
  {{- '<|im_start|>' + turn.role + '\\n' }}
  {%- if turn.content is string %}{{ turn.content }}
  {%- else %}
    {%- for part in turn.content or [] %}
      {{- part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}
    {%- endfor %}
  {%- endif %}
  {%- for call in turn.tool_calls or [] %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}`;

/** Every word is one token, so that prompts come out about as long as under the real tokenizer. */
function tokenizer(text: string) {
  const words = new Set(text.match(/[A-Za-z]+/g)?.flatMap((word) => [word, `Ġ${word}`]));
  words.delete(UNKNOWN);
  const vocabulary = [UNKNOWN, ...MARKERS.map((marker) => `<|${marker}|>`), ...Array(NUMBERS).keys(), ...words];
  const flags = { single_word: false, lstrip: false, rstrip: false, normalized: false, special: true };
  const byteLevel = { type: "ByteLevel", add_prefix_space: false, trim_offsets: true, use_regex: true };
  return {
    version: "1.0",
    added_tokens: MARKERS.map((marker) => ({ id: idOf(marker), content: `<|${marker}|>`, ...flags })),
    pre_tokenizer: byteLevel,
    decoder: byteLevel,
    model: {
      type: "WordLevel",
      vocab: Object.fromEntries(vocabulary.map((word, id) => [word, id])),
      unk_token: UNKNOWN,
    },
  };
}

/** The tokenizer tells apart the words of `text`. */
export async function writeDummyModel(shape: ShapeName, folder: string, text = ""): Promise<void> {
  const pictureIds = {
    vision_start_token_id: idOf("vision_start"),
    vision_end_token_id: idOf("vision_end"),
    image_token_id: idOf("image_pad"),
    video_token_id: idOf("video_pad"),
  };
  const files = {
    "config.json": {
      ...SHAPES[shape],
      ...("vision_config" in SHAPES[shape] && pictureIds),
      eos_token_id: idOf("im_end"),
    },
    "tokenizer.json": tokenizer(text),
    "tokenizer_config.json": { eos_token: "<|im_end|>", chat_template: TEMPLATE.trim() },
  };
  await mkdir(folder, { recursive: true });
  // "wx", so that a real model is never overwritten.
  for (const [name, json] of Object.entries(files)) await writeFile(join(folder, name), jsonText(json), { flag: "wx" });
  const { tensors, parameters } = await readModelShape(folder);
  const [file, { header }] = [join(folder, singleWeightsFile), layOut(tensors, "BF16")];
  await writeFile(file, header, { flag: "wx" });
  await truncate(file, header.length + parameters * BYTES_PER_ELEMENT.BF16);
}

if (import.meta.url === pathToFileURL(process.argv[1] ?? "").href) {
  const [shape = "", folder] = process.argv.slice(2);
  if (Object.hasOwn(SHAPES, shape) && folder) await writeDummyModel(shape as ShapeName, folder);
  else {
    console.error(`Usage: dummy-model.js SHAPE FOLDER\nShapes: ${Object.keys(SHAPES).join(", ")}`);
    process.exitCode = 2;
  }
}
