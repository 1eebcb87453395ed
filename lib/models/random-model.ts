import { mkdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { jsonText } from "../common/files.js";
import { randomFrom } from "../common/random.js";
import { ConfigFields } from "./config-fields.js";
import { readArchitecture } from "./families/index.js";
import { singleWeightsFile } from "./hub/model-files.js";
import { elementsOf, layOut } from "./safetensors.js";
import { tensorsOf } from "./tensor-names.js";

/** Writes an untrained model for `config`, whose tokenizer knows `words` and nothing else. */
export async function writeRandomModel(
  folder: string,
  config: Record<string, unknown>,
  words: readonly string[],
): Promise<void> {
  const { spec, names } = readArchitecture(new ConfigFields(config, "config.json"));
  const tensors = tensorsOf(spec, names);
  const random = randomFrom("weights");
  function* bytes() {
    yield layOut(tensors, "F32").header;
    for (const { name, shape } of tensors) {
      const values = new Float32Array(elementsOf(shape));
      const bound = 1 / Math.sqrt(elementsOf(shape.slice(1)));
      if (shape.length === 1) values.fill(name.endsWith(".bias") ? 0 : 1);
      else for (let index = 0; index < values.length; index++) values[index] = (2 * random() - 1) * bound;
      yield new Uint8Array(values.buffer);
    }
  }
  const tokenizer = {
    version: "1.0",
    added_tokens: [],
    pre_tokenizer: { type: "Whitespace" },
    model: {
      type: "WordLevel",
      vocab: Object.fromEntries(["<unk>", ...words].map((word, id) => [word, id])),
      unk_token: "<unk>",
    },
  };
  await mkdir(folder, { recursive: true });
  await writeFile(join(folder, singleWeightsFile), bytes());
  await writeFile(join(folder, "config.json"), jsonText(config));
  await writeFile(join(folder, "tokenizer.json"), jsonText(tokenizer));
  await writeFile(join(folder, "tokenizer_config.json"), jsonText({ tokenizer_class: "PreTrainedTokenizerFast" }));
}
