// A model's tokenizer, with its special tokens and chat template, loaded as transformers loads it.
import { join } from "node:path";
import { AddedToken, Tokenizer as NativeTokenizer } from "tokenizers";
import { badModel, badOption, CohortError, messageOf } from "../common/errors.js";
import type { Prompt } from "../common/messages.js";
import { at, isRecord } from "../common/values.js";
import { compileChatTemplate, findTemplateSources, type TemplateSources } from "./chat-template.js";
import { splitAtMarkers, tokenEscaper } from "./markers.js";
import { buildTokenBytes, type TokenBytes } from "./token-bytes.js";
import { asUsedBy, tokenizerFamily } from "./tokenizer-class.js";
import { parseModelJson, readModelJson, readModelText } from "./tokenizer-files.js";

const endOfText = "<|endoftext|>";

/** What transformers assumes for a family whose files name no special token, as the original GPT-2's do not. */
const familyDefaults = new Map<string, Record<string, string>>([
  ["gpt2", { bos_token: endOfText, eos_token: endOfText, unk_token: endOfText }],
  ["qwen2", { eos_token: endOfText, pad_token: endOfText, unk_token: endOfText }],
  ["qwen3_5", { eos_token: endOfText, pad_token: endOfText, unk_token: endOfText }],
  ["llama", { bos_token: "<s>", eos_token: "</s>", unk_token: "<unk>" }],
]);

interface SpecialTokens {
  /** The text of `eos_token` and its like, which chat templates see as variables. */
  named: Record<string, string>;
  /** The text of every token that decoding leaves out. */
  hidden: Set<string>;
  /** The text of every token that is matched whole, special or not. */
  added: Set<string>;
}

/** A token is written as its text, or as an object with the text and some flags. */
function textOf(token: unknown): string | undefined {
  const text = isRecord(token) ? token.content : token;
  return typeof text === "string" && text !== "" ? text : undefined;
}

function entriesOf(collection: unknown): unknown[] {
  return typeof collection === "object" && collection !== null ? Object.values(collection) : [];
}

/** Reads the special tokens, and adds to `native` those that the config has and tokenizer.json lacks. */
async function loadSpecialTokens(
  folder: string,
  config: Record<string, unknown>,
  family: string,
  native: NativeTokenizer,
  addedTokens: unknown,
): Promise<SpecialTokens> {
  const defaults = Object.entries(familyDefaults.get(family) ?? {});
  const settings: Record<string, unknown> = {
    ...Object.fromEntries(defaults.filter(([, text]) => native.tokenToId(text) !== null)),
    ...config,
    // In newer configs, added_tokens_decoder replaces this file.
    ...(config.added_tokens_decoder ? {} : await readModelJson(folder, "special_tokens_map.json")),
  };
  const extras = settings.extra_special_tokens;
  const named: Record<string, string> = {};
  for (const [name, token] of Object.entries({ ...settings, ...(isRecord(extras) ? extras : {}) })) {
    const text = textOf(token);
    if (name.endsWith("_token") && text !== undefined) named[name] = text;
  }

  const known = new Set<string>();
  const hidden = new Set<string>();
  const declare = (token: unknown, isInTokenizerFile: boolean): void => {
    const text = textOf(token);
    if (text === undefined || known.has(text)) return;
    const flags = isRecord(token) ? token : {};
    const special = flags.special !== false;
    known.add(text);
    if (special) hidden.add(text);
    if (isInTokenizerFile) return;
    const options = {
      leftStrip: flags.lstrip === true,
      rightStrip: flags.rstrip === true,
      singleWord: flags.single_word === true,
      normalized: flags.normalized === true,
    };
    native.addAddedTokens([new AddedToken(text, special, options)]);
  };
  for (const token of entriesOf(addedTokens)) declare(token, true);
  for (const list of [settings.added_tokens_decoder, named, extras, settings.additional_special_tokens]) {
    for (const token of entriesOf(list)) declare(token, false);
  }
  // Tags such as <think> and <answer> are part of what the model says, even where a tokenizer calls them special.
  const names = Object.values(named);
  for (const closing of [...known].filter((text) => /^<\/\w+>$/.test(text))) {
    const pair = [closing.replace("/", ""), closing];
    if (pair.every((tag) => known.has(tag) && !names.includes(tag))) for (const tag of pair) hidden.delete(tag);
  }
  return { named, hidden, added: known };
}

/** About two million tokens. The tokenizer needs some hundred bytes for each one. */
export const MAX_TEXT_BYTES = 8 * 2 ** 20;

export interface Tokenizer {
  /**
   * A string gets the special tokens that the tokenizer adds to any text. Messages get only those that the chat
   * template writes. A BOS is never doubled, and nothing is truncated or padded.
   */
  encodePrompt(prompt: Prompt, templateArguments?: Record<string, unknown>): Promise<Int32Array>;
  /** A string as it is, or messages through the chat template, ready for the assistant's turn. */
  renderPrompt(prompt: Prompt, templateArguments?: Record<string, unknown>): string;
  /** Adds no special tokens. */
  encode(text: string): Promise<Int32Array>;
  /** For text that follows other text, so that it gets no space in front. */
  encodeInside(text: string): Promise<Int32Array>;
  /** Escapes `text` so that `encode` treats added tokens in it as plain text, even after a template. */
  asText(text: string): string;
  /** The tokens that are matched whole, special or not. */
  readonly addedTokens: ReadonlyMap<string, number>;
  readonly addedIds: ReadonlySet<number>;
  /** Keeps special tokens, since some models mark their calls with them, but not one at the end. */
  decodeTurn(ids: Int32Array): Promise<string>;
  /** Keeps every special token. */
  decodeWhole(ids: ArrayLike<number>): Promise<string>;
  /** Leaves out special tokens other than paired tags, and ids past the vocabulary, which a model with a padded head can sample. */
  decode(ids: ArrayLike<number>): Promise<string>;
  /** The tokenizer's own; the model's configuration may declare more. */
  readonly eosTokenId: number | undefined;
  readonly hasChatTemplate: boolean;
  /** The bytes that each id adds in the middle of a decoded text. Special tokens add none. */
  tokenBytes(): TokenBytes;
}

async function loadNative(folder: string, path: string, config: Record<string, unknown>, family: string) {
  const text = await readModelText(folder, "tokenizer.json");
  if (text === undefined) {
    throw badModel(
      `${folder} has no tokenizer.json. Copy it from the base model, or write it with transformers: ` +
        "AutoTokenizer.from_pretrained(folder).save_pretrained(folder).",
    );
  }
  const file = parseModelJson(text, path);
  const used = asUsedBy(family, file, config);
  const { added_tokens: addedTokens, decoder } = used;
  try {
    const native = NativeTokenizer.fromString(used === file ? text : JSON.stringify(used));
    native.disableTruncation();
    native.disablePadding();
    return { native, addedTokens, decoder };
  } catch (cause) {
    throw badModel(`${path} does not describe a tokenizer: ${messageOf(cause)}`, { cause });
  }
}

/** Overrides of the folder's own settings. */
export interface TokenizerChanges {
  eosToken?: string;
  chatTemplate?: TemplateSources;
  /** Added tokens that the template uses in its original model, and that this tokenizer must have too. */
  neededTokens?: readonly string[];
}

export async function loadTokenizer(folder: string, changes: TokenizerChanges = {}): Promise<Tokenizer> {
  const path = join(folder, "tokenizer.json");
  const config = await readModelJson(folder, "tokenizer_config.json");
  const family = tokenizerFamily(config, await readModelJson(folder, "config.json"));
  const { native, addedTokens, decoder } = await loadNative(folder, path, config, family);
  const { named, hidden, added } = await loadSpecialTokens(folder, config, family, native, addedTokens);
  const missing = changes.neededTokens?.find((token) => !added.has(token));
  if (missing !== undefined) {
    const advice = "Tokens cannot be added; to have it written as text, give the template as a .jinja file";
    throw badOption(`--chat-template-path needs the token ${missing}, which ${path} lacks. ${advice}.`);
  }
  if (changes.eosToken !== undefined) {
    if (native.tokenToId(changes.eosToken) === null)
      throw badOption(`--eos-token ${JSON.stringify(changes.eosToken)} is not a token of ${path}.`);
    named.eos_token = changes.eosToken;
    hidden.add(changes.eosToken);
  }
  const chatTemplate = compileChatTemplate(changes.chatTemplate ?? (await findTemplateSources(folder)));
  const idOf = (token: string | undefined) =>
    token === undefined ? undefined : (native.tokenToId(token) ?? undefined);
  const idsByText = new Map([...added].map((token) => [token, idOf(token) ?? -1]));
  const hiddenIds = new Set([...hidden].map(idOf));
  const decodeWhole = (ids: ArrayLike<number>) => native.decode(Array.from(ids), false);
  let tokenBytes: TokenBytes | undefined;

  function renderPrompt(prompt: Prompt, templateArguments: Record<string, unknown> = {}): string {
    if (typeof prompt === "string") return prompt;
    if (chatTemplate) return chatTemplate(prompt, { ...named, ...templateArguments });
    throw badModel(
      `${folder} has no chat template, so it cannot take messages. Use an instruct model, or plain string prompts ` +
        "without --chat and --system-prompt, or give --chat-template-path.",
    );
  }

  async function encode(text: string, addSpecialTokens: boolean): Promise<Int32Array> {
    if (Buffer.byteLength(text) > MAX_TEXT_BYTES)
      throw new CohortError("BAD_DATA", `a text of over ${MAX_TEXT_BYTES / 2 ** 20} MiB is too long to be tokenized.`);
    try {
      return Int32Array.from((await native.encode(text, null, { addSpecialTokens })).getIds());
    } catch (cause) {
      throw badModel(`${path} cannot encode this text: ${messageOf(cause)}`, { cause });
    }
  }

  function visibleTokens(): (string | undefined)[] {
    const tokens: (string | undefined)[] = [];
    for (const [token, id] of Object.entries(native.getVocab(true))) tokens[id] = hidden.has(token) ? undefined : token;
    return tokens;
  }

  // SentencePiece prepends a space to every text. Encoding after a newline, and dropping its ids, avoids that.
  const lineEnd = await encode("\n", false).catch(() => new Int32Array());
  const addsSpace = lineEnd.length > 1;

  async function encodeAfterText(text: string): Promise<Int32Array> {
    const ids = addsSpace && (await encode(`\n${text}`, false));
    return ids && lineEnd.every((id, index) => id === ids[index]) ? ids.subarray(lineEnd.length) : encode(text, false);
  }

  async function encodePieces(text: string, isInside: boolean): Promise<Int32Array> {
    const encodePiece = (piece: string, index: number) =>
      isInside || index > 0 ? encodeAfterText(piece) : encode(piece, false);
    const pieces = await Promise.all(splitAtMarkers(text).map(encodePiece));
    return pieces.length === 1 ? at(pieces, 0) : Int32Array.from(pieces.flatMap((ids) => [...ids]));
  }

  return {
    async encodePrompt(prompt, templateArguments) {
      const text = renderPrompt(prompt, templateArguments);
      const ids = await encode(text, typeof prompt === "string");
      const { bos_token: bos } = named;
      const isDoubled = bos && text.startsWith(bos) && !text.startsWith(bos + bos) && ids[0] === ids[1];
      return isDoubled ? ids.subarray(1) : ids;
    },
    renderPrompt,
    encode: (text) => encodePieces(text, false),
    encodeInside: (text) => encodePieces(text, true),
    asText: tokenEscaper(added),
    addedTokens: idsByText,
    addedIds: new Set(idsByText.values()),
    decodeTurn: (ids) => decodeWhole(hidden.has(native.idToToken(ids.at(-1) ?? 0) ?? "") ? ids.subarray(0, -1) : ids),
    decodeWhole,
    decode: (ids) => decodeWhole(Array.from(ids).filter((id) => !hiddenIds.has(id))),
    eosTokenId: idOf(named.eos_token),
    hasChatTemplate: chatTemplate !== undefined,
    tokenBytes: () => {
      tokenBytes ??= buildTokenBytes(visibleTokens(), decoder, path);
      return tokenBytes;
    },
  };
}
