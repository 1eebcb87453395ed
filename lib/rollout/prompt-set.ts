// The rows of a data file as prompts, with an environment's first observation if there is one. Every row is checked once,
// before the model loads.

import type { ModelSpec } from "../../bindings/model.js";
import { Renderer } from "../chat/renderer.js";
import { MAX_TEXT_BYTES, type Tokenizer } from "../chat/tokenizer.js";
import { CohortError, located, locatedNow } from "../common/errors.js";
import type { ChatMessage, Prompt, ToolSchema } from "../common/messages.js";
import { at, type Row } from "../common/values.js";
import type { RunConfig } from "../config/schema.js";
import type { Dataset } from "../data/dataset.js";
import {
  type EncodedPrompt,
  type PictureReader,
  type RenderedMultimodal,
  renderMultimodal,
  withoutPictures,
} from "../data/media/picture-reader.js";
import {
  chatSettingsOf,
  hasColumn,
  promptColumnOf,
  promptOf,
  refuseEpisodeFields,
  refuseSingleCalls,
} from "../data/prompts.js";
import { badData } from "../data/row-index.js";
import type { Environment, Observation } from "./environments/types.js";
import type { Scorer } from "./rewards/scorer.js";
import { type RowCheck, skipsRow } from "./row-check.js";

/** What an environment says is text, whatever role it speaks in. The renderer sees to the tools' own messages. */
export function asPlainText(messages: readonly ChatMessage[], { asText }: Tokenizer): ChatMessage[] {
  return messages.map((message) =>
    typeof message.content === "string" ? { ...message, content: asText(message.content) } : message,
  );
}

/** Text joins the user's last message, and messages follow it. */
function joined(own: readonly ChatMessage[], observed: readonly ChatMessage[], isText: boolean): ChatMessage[] {
  const [last, [first]] = [own.at(-1), observed];
  if (isText && first && last?.role === "user") {
    const text = `\n\n${first.content}`;
    const content = Array.isArray(last.content) ? [...last.content, { type: "text", text }] : last.content + text;
    return [...own.slice(0, -1), { ...last, content }];
  }
  return [
    ...observed.filter(({ role }) => role === "system"),
    ...own,
    ...observed.filter(({ role }) => role !== "system"),
  ];
}

function messagesIn(observation: Observation | undefined): ChatMessage[] {
  return typeof observation === "string"
    ? observation
      ? [{ role: "user", content: observation }]
      : []
    : (observation ?? []);
}

/** A row's tools join those of a step function, which may carry out any call. Among a plain list, they choose. */
function toolsFor({ tools, hasStep }: Environment, ofRow: readonly ToolSchema[], where: string): readonly ToolSchema[] {
  const lackingIn = (others: readonly ToolSchema[]) => (tool: ToolSchema) =>
    !others.some((other) => other.function.name === tool.function.name);
  if (hasStep || ofRow.length === 0) return [...tools.filter(lackingIn(ofRow)), ...ofRow];
  const unknown = ofRow.find(lackingIn(tools));
  if (unknown) throw badData(where, `column "tools" has "${unknown.function.name}", which the environment lacks`);
  return ofRow;
}

/** A row needs no prompt of its own if the environment has a first observation. */
export async function openEpisode(
  { environment, tokenizer }: { environment: Environment; tokenizer: Tokenizer },
  config: RunConfig,
  row: Row,
  where: string,
  pictures?: PictureReader,
) {
  const { observation, state } = await located(where, () => environment.start(row));
  const observed = messagesIn(observation);
  const { prompt_column: column, system_prompt: system } = config;
  const own =
    observed.length > 0 && column === "prompt" && !hasColumn(row, promptColumnOf(row, column))
      ? []
      : promptOf(row, { column, chat: true, systemPrompt: undefined }, where);
  function promptWith(messages: ChatMessage[]): ChatMessage[] {
    const all = joined(typeof own === "string" ? [] : own, messages, typeof observation === "string");
    return system === null || all.some(({ role }) => role === "system")
      ? all
      : [{ role: "system", content: system }, ...all];
  }
  const plain = promptWith(asPlainText(observed, tokenizer));
  const chat = pictures ? await pictures.attachToChat(plain, row, where) : withoutPictures(plain);
  refuseSingleCalls(row, where);
  const { tools = [], variables } = chatSettingsOf(row, config.chat_template_kwargs, where);
  const shown = toolsFor(environment, tools, where);
  const renderer = await located(where, () => new Renderer(tokenizer, { tools: shown, variables }));
  const rendered = renderMultimodal(renderer, chat, where);
  renderer.checkCallFormat();
  return { ...rendered, prompt: promptWith(observed), state, renderer };
}

export interface PromptRow extends EncodedPrompt {
  /** The row's place in its file, and among the rows that are used, from 0. */
  index: number;
  position: number;
  row: Row;
  prompt: Prompt;
  /** What the environment starts the row's episodes with. */
  state?: unknown;
  /** With the row's tools and template variables, if it has any. */
  renderer?: Renderer;
  /** The prompt leaves the model inside its thinking. */
  startsInThinking?: boolean;
}

export interface PromptSet {
  /** The rows that are used, and those passed over for their length. */
  length: number;
  skipped: number;
  /** Tokens in the prompt that has the most text and pictures, and the most that any prompt's pictures take. */
  longest: number;
  maxImageTokens: number;
  /** The token that ends a turn, if any prompt is a chat. */
  endOfTurn: number | undefined;
  get(position: number): Promise<PromptRow>;
  notice(message: string): void;
}

interface Context extends RowCheck {
  tokenizer: Tokenizer;
  scorer: Pick<Scorer, "checkRow">;
  environment?: Environment;
  spec: ModelSpec;
  pictures?: PictureReader;
}

/** More than the special tokens that any tokenizer adds to a text. */
const SPECIAL_TOKEN_MARGIN = 8;
const BYTES_PER_TOKEN = 4;
const ROWS_TO_PROBE = 128;
/** Decoded pictures are held for the batch in training, the one being sampled, and the one after. */
const BATCHES_HELD = 3;

/** Throws unless the row has a prompt and all that the rewards need. Returns the prompt. */
export function checkRow(config: RunConfig, scorer: Context["scorer"], row: Row, where: string): Prompt {
  const options = { column: config.prompt_column, chat: config.chat, systemPrompt: config.system_prompt ?? undefined };
  const prompt = promptOf(row, options, where);
  refuseEpisodeFields(row, where);
  scorer.checkRow(row, where);
  return prompt;
}

interface ReadPrompt extends Pick<PromptRow, "prompt" | "state">, RenderedMultimodal {
  renderer: Renderer;
  bytes: number;
  isChat: boolean;
}

async function readPrompt(context: Context, row: Row, where: string): Promise<ReadPrompt> {
  const { config, tokenizer, scorer, environment, pictures } = context;
  if (environment) {
    scorer.checkRow(row, where);
    const opening = await openEpisode({ environment, tokenizer }, config, row, where, pictures);
    return { ...opening, isChat: true, bytes: Buffer.byteLength(opening.text) };
  }
  const prompt = checkRow(config, scorer, row, where);
  const whole = pictures ? await pictures.attach(prompt, row, where) : withoutPictures(prompt);
  const isChat = typeof whole.prompt !== "string";
  const settings = isChat ? chatSettingsOf(row, config.chat_template_kwargs, where) : {};
  const renderer = locatedNow(where, () => new Renderer(tokenizer, settings));
  const rendered = renderMultimodal(renderer, whole, where);
  return { ...rendered, prompt, renderer, isChat, bytes: Buffer.byteLength(rendered.text) };
}

/** Says why a prompt of `tokens` cannot be used, if it cannot. */
function tooLong({ config, spec }: Context, tokens: number): string | undefined {
  if (tokens >= spec.context) return `leaves no room for a completion in the model's context of ${spec.context}`;
  const limit = config.max_prompt_length ?? Number.POSITIVE_INFINITY;
  return tokens > limit ? `is over --max-prompt-length ${limit}` : undefined;
}

/** Or 0 for a prompt that is sure to fit. */
async function tokensToCheck(context: Context, { bytes, imageTokens, encode }: ReadPrompt): Promise<number> {
  if (imageTokens >= context.spec.context) return imageTokens;
  if (bytes > MAX_TEXT_BYTES) return Number.POSITIVE_INFINITY;
  // A token covers at least one byte, so most prompts are known to fit without being tokenized.
  return imageTokens > 0 || tooLong(context, bytes + SPECIAL_TOKEN_MARGIN) ? (await encode()).ids.length : 0;
}

async function checkRows(context: Context, dataset: Dataset, limit: number | null) {
  const found = { usable: [] as number[], skipped: 0, maxImageTokens: 0, endOfTurn: undefined as number | undefined };
  const sizeOf = (read?: ReadPrompt) => (read ? read.bytes + BYTES_PER_TOKEN * read.imageTokens : -1);
  let longest: ReadPrompt | undefined;
  for (let index = 0; index < dataset.length && found.usable.length !== limit; index++) {
    context.signal?.throwIfAborted();
    if (index % ROWS_TO_PROBE === 0) await context.pictures?.probeRows(dataset, index, ROWS_TO_PROBE, context.comm);
    const where = dataset.locate(index);
    const read = await readPrompt(context, await dataset.row(index), where).catch((error) => skipsRow(context, error));
    if (!read) continue;
    const tokens = await tokensToCheck(context, read);
    const problem = tooLong(context, tokens);
    if (problem === undefined) {
      found.usable.push(index);
      if (read.isChat) found.endOfTurn ??= read.renderer.endToken;
      found.maxImageTokens = Math.max(found.maxImageTokens, read.imageTokens);
      if (sizeOf(read) > sizeOf(longest)) longest = read;
    } else if (context.config.overlong_prompts === "skip") {
      found.skipped++;
    } else {
      const smaller =
        read.imageTokens > 0 ? ` Its pictures take ${read.imageTokens}, and --max-pixels makes them smaller.` : "";
      const advice = `A prompt is never cut; --overlong-prompts skip leaves such rows out.${smaller}`;
      const size = Number.isFinite(tokens) ? `${tokens} tokens` : `over ${MAX_TEXT_BYTES / 2 ** 20} MiB`;
      throw new CohortError("BAD_DATA", `${where}: a prompt of ${size} ${problem}. ${advice}`);
    }
  }
  if (longest) return { ...found, longest: (await longest.encode()).ids.length };
  const reason = found.skipped > 0 ? "every prompt is too long (--max-prompt-length)" : "no row's pictures can be read";
  throw new CohortError("BAD_DATA", `${dataset.name}: ${reason}.`);
}

export async function openPromptSet(context: Context, dataset: Dataset, limit: number | null): Promise<PromptSet> {
  const { config, spec } = context;
  const { usable, ...sizes } = await checkRows(context, dataset, limit);

  async function read(position: number): Promise<PromptRow> {
    const index = at(usable, position);
    const row = await dataset.row(index);
    const { prompt, state, renderer, startsInThinking, encode } = await readPrompt(context, row, dataset.locate(index));
    const { ids, pictures } = await encode();
    if (ids.length > 0 && ids.every((id) => id < spec.vocabulary))
      return { index, position, row, prompt, ids, pictures, state, renderer, startsInThinking };
    const problem = ids.length > 0 ? `a token beyond the model's vocabulary of ${spec.vocabulary}` : "no tokens";
    throw new CohortError("BAD_DATA", `${dataset.locate(index)}: the prompt has ${problem}.`);
  }

  const recent = new Map<number, Promise<PromptRow>>();
  async function readOnce(position: number): Promise<PromptRow> {
    const reading = recent.get(position) ?? read(position);
    recent.delete(position);
    recent.set(position, reading);
    const room = (BATCHES_HELD * config.generation_batch_size) / config.num_generations;
    for (const oldest of [...recent.keys()].slice(0, -Math.ceil(room))) recent.delete(oldest);
    const row = await reading;
    // Rows with the very same array are one group to the engine.
    return { ...row, ids: row.ids.slice() };
  }

  return { ...sizes, length: usable.length, get: sizes.maxImageTokens > 0 ? readOnce : read, notice: context.notice };
}
