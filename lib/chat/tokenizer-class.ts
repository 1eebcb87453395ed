// Where transformers replaces a part of tokenizer.json, going by the tokenizer's class or the model's type.
import { isRecord, type Row } from "../common/values.js";

/** A checkpoint of these may name Qwen2's class, and one that was saved with it has Qwen2's split pattern. */
const ALWAYS_QWEN3_5 = ["qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"];

/** Unlike Qwen2's pattern, this one keeps a combining mark with its letters. */
const QWEN3_5_SPLIT = [
  "(?i:'s|'t|'re|'ve|'m|'ll|'d)",
  String.raw`[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+`,
  String.raw`\p{N}`,
  String.raw` ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*`,
  String.raw`\s*[\r\n]+`,
  String.raw`\s+(?!\S)`,
  String.raw`\s+`,
].join("|");

/** The tokenizer's family in lower case, such as "gpt2" or "qwen3_5". The arguments are the two config files. */
export function tokenizerFamily({ tokenizer_class: named }: Row, { model_type: type }: Row): string {
  if (ALWAYS_QWEN3_5.includes(String(type)) || (!named && type === "qwen3_5_text")) return "qwen3_5";
  return String(named ?? type)
    .replace(/Tokenizer(Fast)?$/, "")
    .toLowerCase();
}

/** The content of tokenizer.json as `family` uses it. That is `file` itself if nothing is replaced. */
export function asUsedBy(family: string, file: Row, { add_prefix_space: addsSpace }: Row): Row {
  if (family !== "qwen3_5" || !isRecord(file.model)) return file;
  const bytes = { type: "ByteLevel", add_prefix_space: addsSpace === true, trim_offsets: true, use_regex: false };
  const split = { type: "Split", pattern: { Regex: QWEN3_5_SPLIT }, behavior: "Isolated", invert: false };
  return {
    ...file,
    model: { type: "BPE", vocab: file.model.vocab, merges: file.model.merges ?? [] },
    normalizer: { type: "NFC" },
    pre_tokenizer: { type: "Sequence", pretokenizers: [split, bytes] },
    decoder: bytes,
  };
}
