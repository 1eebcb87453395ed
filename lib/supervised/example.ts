// One row as tokens to imitate: plain text, a prompt with its completion, or a chat.
import type { RunConfig } from "../config/index.js";
import { badData } from "../data/errors.js";
import { cellOf, chatIn, hasColumn, listColumns, promptOf } from "../data/prompts.js";
import { type PictureReader, unillustrated } from "../media/picture-reader.js";
import type { PromptPictures } from "../media/prompt-pictures.js";
import { pictureColumnOf } from "../media/sources.js";
import { concatenate } from "../policy/batch.js";
import { Dialogue } from "../prompt/dialogue.js";
import type { Tokenizer } from "../prompt/tokenizer.js";
import { located } from "../shared/errors.js";
import type { ChatMessage, ToolSchema } from "../shared/messages.js";
import { at, isRecord, type Row } from "../shared/values.js";

export interface Example {
  tokens: Int32Array;
  /** 1 where a token carries loss. The first never does, since nothing predicts it. */
  mask: Uint8Array;
  /** They all lie in the first `promptLength` tokens, which carry no loss. */
  illustration?: { pictures: PromptPictures; promptLength: number };
}

type Piece = [tokens: Int32Array, carriesLoss: boolean];

function exampleOf(pieces: readonly Piece[]): Example {
  const masks = pieces.map(([tokens, carriesLoss]) => new Uint8Array(tokens.length).fill(Number(carriesLoss)));
  return {
    tokens: concatenate(
      pieces.map(([tokens]) => tokens),
      Int32Array,
    ),
    mask: concatenate(masks, Uint8Array).fill(0, 0, 1),
  };
}

function toolsOf(row: Row, where: string): ToolSchema[] {
  let tools = hasColumn(row, "tools") ? cellOf(row, "tools", where) : [];
  try {
    if (typeof tools === "string") tools = JSON.parse(tools.trim() || "[]");
  } catch {
    throw badData(where, 'column "tools" is not JSON');
  }
  if (!Array.isArray(tools) || !tools.every(isRecord))
    throw badData(where, 'column "tools" must be a list of tools, each with a name and a JSON schema');
  // A table gives each tool the keys of all the others, as nulls.
  const unpadded: Row[] = JSON.parse(
    JSON.stringify(tools, (key, value) => (value === null && key !== "default" ? undefined : value)),
  );
  return unpadded.map(
    (tool) => (isRecord(tool.function) ? tool : { type: "function", function: tool }) as unknown as ToolSchema,
  );
}

function textIn(row: Row, column: string, where: string): string {
  const cell = hasColumn(row, column) ? cellOf(row, column, where) : "";
  if (typeof cell === "number" || (typeof cell === "string" && cell.trim() !== "")) return String(cell);
  throw badData(where, `column "${column}" must hold text, and not be empty. ${listColumns(row)}`);
}

export class ExampleReader {
  private dialogue: Promise<Dialogue> | undefined;

  /** `eosToken` ends text that has no template to do it. */
  constructor(
    private readonly config: RunConfig,
    private readonly tokenizer: Tokenizer,
    private readonly eosToken: number | undefined,
    private readonly pictures: PictureReader | undefined,
  ) {}

  async read(row: Row, where: string): Promise<Example> {
    const { prompt_column, completion_column, dataset_text_field, chat, system_prompt } = this.config;
    const promptIn = (column: string, chat: boolean) =>
      promptOf(row, { column, chat, systemPrompt: system_prompt ?? undefined }, where);
    const form = this.formOf(row, where);
    const hasPictures = this.pictures !== undefined && pictureColumnOf(row) !== undefined;
    if (form === "text" && hasPictures)
      throw badData(where, "a row with pictures needs a prompt and a completion, or messages");
    if (form === "text") return this.readText("", textIn(row, dataset_text_field, where), where);
    if (form !== "completion") {
      const messages = promptIn(form.chatColumn, true) as ChatMessage[];
      if (form.chatColumn === "messages" || messages.at(-1)?.role === "assistant")
        return this.readChat(row, where, [], messages);
      throw badData(
        where,
        `the prompt does not end with an assistant turn, and there is nothing in column "${completion_column}"`,
      );
    }
    const completion = hasColumn(row, completion_column) ? chatIn(row, completion_column, where) : undefined;
    const prompt = promptIn(prompt_column, chat || hasPictures || completion !== undefined);
    if (typeof prompt === "string") return this.readText(prompt, textIn(row, completion_column, where), where);
    return this.readChat(
      row,
      where,
      prompt,
      completion ?? [{ role: "assistant", content: textIn(row, completion_column, where) }],
    );
  }

  /** A column that the user has named decides the form, so that a mistyped one is an error and not another column. */
  private formOf(row: Row, where: string): "text" | "completion" | { chatColumn: string } {
    const { prompt_column, completion_column, dataset_text_field } = this.config;
    const isChat = (column: string) => hasColumn(row, column) && chatIn(row, column, where) !== undefined;
    if (completion_column !== "completion") return "completion";
    if (dataset_text_field !== "text") return "text";
    if (hasColumn(row, completion_column)) return "completion";
    const chatColumn = (prompt_column === "prompt" ? ["messages", prompt_column] : [prompt_column]).find(isChat);
    if (chatColumn !== undefined) return { chatColumn };
    if (prompt_column === "prompt" && hasColumn(row, dataset_text_field)) return "text";
    const forms = `"messages", "${prompt_column}" and "${completion_column}", or "${dataset_text_field}"`;
    throw badData(
      where,
      `a supervised row needs ${forms}. ${listColumns(row)}. See --prompt-column, --completion-column and --dataset-text-field`,
    );
  }

  private async readText(prompt: string, completion: string, where: string): Promise<Example> {
    const [start, whole] = await located(where, () =>
      Promise.all([this.tokenizer.encodePrompt(prompt), this.tokenizer.encodePrompt(prompt + completion)]),
    );
    // A token that spans the join is the completion's.
    let shared = 0;
    while (shared < start.length && start[shared] === whole[shared]) shared++;
    const end = this.eosToken === undefined || whole.at(-1) === this.eosToken ? [] : [this.eosToken];
    return exampleOf([
      [whole.subarray(0, shared), this.config.completion_only_loss === false],
      [Int32Array.from([...whole.subarray(shared), ...end]), true],
    ]);
  }

  private async readChat(row: Row, where: string, prompt: ChatMessage[], completion: ChatMessage[]): Promise<Example> {
    const { completion_only_loss, assistant_only_loss, chat_template_kwargs } = this.config;
    const [messages, tools] = [[...prompt, ...completion], toolsOf(row, where)];
    const from = completion_only_loss === false ? 0 : prompt.length;
    const turns = messages.flatMap(({ role }, index) => (role === "assistant" && index >= from ? [index] : []));
    const [first] = turns;
    if (first === undefined) throw badData(where, "there is no assistant turn to learn from");
    if (first === 0) throw badData(where, "the chat begins with the assistant; put a user or system message first");
    // As in TRL, a completion_only_loss that is turned off asks for loss on the whole prompt.
    const promptCarriesLoss = prompt.length > 0 ? completion_only_loss === false : !assistant_only_loss;
    const before = messages.slice(0, first);
    const opening = this.pictures ? await this.pictures.illustrateChat(before, row, where) : unillustrated(before);
    return located(where, async () => {
      this.dialogue ??= Dialogue.open(this.tokenizer, chat_template_kwargs ?? {});
      const dialogue = await this.dialogue;
      const text = dialogue.opening(opening.prompt, tools, opening.cells > 0);
      const { ids, pictures } = await opening.finish(await this.tokenizer.encode(text));
      const pieces: Piece[] = [[ids, promptCarriesLoss && !pictures]];
      for (const [place, index] of turns.entries()) {
        const next = turns[place + 1];
        pieces.push([await dialogue.turn(at(messages, index), tools), true]);
        pieces.push([
          await dialogue.reply(messages.slice(index + 1, next), tools, true, next !== undefined),
          !assistant_only_loss,
        ]);
      }
      return { ...exampleOf(pieces), illustration: pictures && { pictures, promptLength: ids.length } };
    });
  }
}
