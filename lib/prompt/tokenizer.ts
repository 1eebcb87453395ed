import { join } from "node:path";
import { Tokenizer as NativeTokenizer } from "tokenizers";
import { CohortError, messageOf } from "../shared/errors.js";
import type { Prompt } from "../shared/messages.js";
import { loadChatTemplate } from "./chat-template.js";
import { seamMaker, splitAtSeams } from "./plain-text.js";
import { loadSpecialTokens } from "./special-tokens.js";
import { buildTokenBytes, type TokenBytes } from "./token-bytes.js";
import { parseModelJson, readModelJson, readModelText } from "./tokenizer-files.js";

export { tokenizerFiles } from "./tokenizer-files.js";

/** About two million tokens. The tokenizer needs some hundred bytes for each one. */
export const MAX_TEXT_BYTES = 8 * 2 ** 20;

export interface Tokenizer {
  /**
   * A string gets the special tokens that the tokenizer adds to any text. Messages get only those that the chat
   * template writes, so a BOS is never doubled. Nothing is truncated or padded.
   */
  encodePrompt(prompt: Prompt, templateArguments?: Record<string, unknown>): Promise<Int32Array>;
  /** A string as it is, or messages through the chat template, ready for the assistant's turn. */
  renderPrompt(prompt: Prompt, templateArguments?: Record<string, unknown>): string;
  /** Adds no special tokens. */
  encode(text: string): Promise<Int32Array>;
  /** Marks `text` so that `encode`, even after a template, finds none of the added tokens in it. */
  asText(text: string): string;
  readonly addedIds: ReadonlySet<number>;
  /** Keeps special tokens, since some models mark their calls with them, but not one at the end. */
  decodeTurn(ids: Int32Array): Promise<string>;
  /** Keeps every special token. */
  decodeWhole(ids: ArrayLike<number>): Promise<string>;
  /** Leaves out special tokens, and ids past the vocabulary, which a model with a padded head can sample. */
  decode(ids: ArrayLike<number>): Promise<string>;
  /** The tokenizer's own; the model's configuration may declare more. */
  readonly eosTokenId: number | undefined;
  readonly hasChatTemplate: boolean;
  /** The bytes that each id adds in the middle of a decoded text. Special tokens add none. */
  tokenBytes(): TokenBytes;
}

async function loadNative(folder: string, path: string) {
  const text = await readModelText(folder, "tokenizer.json");
  if (text === undefined) {
    throw new CohortError(
      "BAD_MODEL",
      `${folder} has no tokenizer.json. Copy it from the base model, or write it with transformers: ` +
        "AutoTokenizer.from_pretrained(folder).save_pretrained(folder).",
    );
  }
  const { added_tokens: addedTokens, decoder } = parseModelJson(text, path);
  try {
    const native = NativeTokenizer.fromString(text);
    native.disableTruncation();
    native.disablePadding();
    return { native, addedTokens, decoder };
  } catch (cause) {
    throw new CohortError("BAD_MODEL", `${path} does not describe a tokenizer: ${messageOf(cause)}`, { cause });
  }
}

export async function loadTokenizer(folder: string): Promise<Tokenizer> {
  const path = join(folder, "tokenizer.json");
  const { native, addedTokens, decoder } = await loadNative(folder, path);
  const config = await readModelJson(folder, "tokenizer_config.json");
  const { named, hidden, added } = await loadSpecialTokens(folder, config, native, addedTokens);
  const chatTemplate = await loadChatTemplate(folder, config);
  let tokenBytes: TokenBytes | undefined;

  function renderPrompt(prompt: Prompt, templateArguments: Record<string, unknown> = {}): string {
    if (typeof prompt === "string") return prompt;
    if (chatTemplate) return chatTemplate(prompt, { ...named, ...templateArguments });
    throw new CohortError(
      "BAD_MODEL",
      `${folder} has no chat template, so it cannot take messages. Use an instruct model, or plain string prompts ` +
        "without --chat and --system-prompt.",
    );
  }

  async function encode(text: string, addSpecialTokens: boolean): Promise<Int32Array> {
    if (Buffer.byteLength(text) > MAX_TEXT_BYTES)
      throw new CohortError("BAD_DATA", `a text of over ${MAX_TEXT_BYTES / 2 ** 20} MiB is too long to be tokenized.`);
    try {
      return Int32Array.from((await native.encode(text, null, { addSpecialTokens })).getIds());
    } catch (cause) {
      throw new CohortError("BAD_MODEL", `${path} cannot encode this text: ${messageOf(cause)}`, { cause });
    }
  }

  function visibleTokens(): (string | undefined)[] {
    const tokens: (string | undefined)[] = [];
    for (const [token, id] of Object.entries(native.getVocab(true))) tokens[id] = hidden.has(token) ? undefined : token;
    return tokens;
  }

  return {
    encodePrompt: async (prompt, templateArguments) =>
      encode(renderPrompt(prompt, templateArguments), typeof prompt === "string"),
    renderPrompt,
    async encode(text) {
      const pieces = await Promise.all(splitAtSeams(text).map((piece) => encode(piece, false)));
      return Int32Array.from(pieces.flatMap((ids) => [...ids]));
    },
    asText: seamMaker(added),
    addedIds: new Set([...added].flatMap((token) => native.tokenToId(token) ?? [])),
    decodeTurn(ids) {
      const endsWithSpecial = hidden.has(native.idToToken(ids.at(-1) ?? 0) ?? "");
      return native.decode(Array.from(endsWithSpecial ? ids.subarray(0, -1) : ids), false);
    },
    decodeWhole: (ids) => native.decode(Array.from(ids), false),
    decode: (ids) => native.decode(Array.from(ids), true),
    eosTokenId: named.eos_token === undefined ? undefined : (native.tokenToId(named.eos_token) ?? undefined),
    hasChatTemplate: chatTemplate !== undefined,
    tokenBytes: () => {
      tokenBytes ??= buildTokenBytes(visibleTokens(), decoder, path);
      return tokenBytes;
    },
  };
}
