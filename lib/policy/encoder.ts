// From the prompts that callers give, pictures and all, to what the engine takes.

import { readMessages, readTools } from "../chat/messages.js";
import { Renderer } from "../chat/renderer.js";
import type { Tokenizer } from "../chat/tokenizer.js";
import { badOption, CohortError, locatedNow } from "../common/errors.js";
import type { Prompt } from "../common/messages.js";
import type { ChatOptions, SampledRoutes } from "../common/policy-types.js";
import { at } from "../common/values.js";
import { Decoders } from "../data/media/decoders.js";
import { type EncodedPrompt, PictureReader, renderMultimodal, withoutPictures } from "../data/media/picture-reader.js";
import { spellRow } from "../data/row-index.js";
import type { ModelFolder } from "../models/folder.js";
import { PAGE_SIZE, type PictureSettings } from "../models/picture-geometry.js";
import type { TokenRow } from "./batch.js";
import type { GroupPrompt } from "./policy.js";

interface Asked extends ChatOptions {
  prompt: string | readonly object[] | Int32Array;
}

interface Encoded extends EncodedPrompt {
  /** For a chat. */
  endOfTurn: number | undefined;
}

export class PromptEncoder {
  /** The token that ends a turn, once a chat has been encoded. */
  endOfTurn: number | undefined;
  private readonly decoders = new Decoders(PAGE_SIZE);
  private readonly pictures: PictureReader | undefined;

  constructor(
    readonly model: ModelFolder,
    readonly tokenizer: Tokenizer,
    settings: PictureSettings,
    private readonly templateArguments?: Record<string, unknown>,
  ) {
    this.pictures =
      model.vision && new PictureReader({ vision: model.vision, tokenizer }, this.decoders, settings, () => ".");
  }

  /** A row that the engine would refuse is refused here, since on several ranks only one of them would meet it. */
  async rows(
    rows: readonly (Asked & { tokens: number[]; mask?: number[]; routes?: SampledRoutes })[],
  ): Promise<TokenRow[]> {
    const { context } = this.model.spec;
    return (await this.encodeAll(rows)).map(({ ids, pictures }, row) => {
      const { tokens, mask, routes } = at(rows, row);
      this.checkIds(tokens, `The row at index ${row}`);
      if (ids.length + tokens.length > context)
        throw badOption(`The row at index ${row}: prompt and completion do not fit the model's context of ${context}.`);
      return {
        prompt: ids,
        pictures,
        tokens: Int32Array.from(tokens),
        mask: mask && Uint8Array.from(mask),
        routes: routes?.tokens,
        promptRoutes: routes?.prompt,
      };
    });
  }

  /** Their pictures are decoded by now, so that the call holds up no other. */
  async prompts(asked: readonly Asked[]): Promise<Omit<GroupPrompt, "key">[]> {
    const encoded = await this.encodeAll(asked);
    await Promise.all(encoded.map(({ pictures }) => pictures?.load()));
    return encoded.map(({ ids, pictures, endOfTurn }) => ({ prompt: ids, pictures, endOfTurn }));
  }

  renderer({ tools, chatTemplateKwargs }: ChatOptions): Renderer {
    const variables = { ...this.templateArguments, ...chatTemplateKwargs };
    return new Renderer(this.tokenizer, { tools: readTools(tools, "tools"), variables });
  }

  close(): Promise<void> {
    return this.decoders.close();
  }

  /** Equal prompts get the same array, so that the engine computes them once. */
  private encodeAll(asked: readonly Asked[]): Promise<Encoded[]> {
    const encoded = new Map<string, Promise<Encoded>>();
    return Promise.all(
      asked.map(({ prompt, tools, chatTemplateKwargs }, index) => {
        const key = spellRow({
          prompt: prompt instanceof Int32Array ? { ids: prompt.join() } : prompt,
          tools,
          chatTemplateKwargs,
        });
        const one = encoded.get(key) ?? this.encode(at(asked, index), `The prompt at index ${index}`);
        encoded.set(key, one);
        return one;
      }),
    );
  }

  private async encode({ prompt, ...chat }: Asked, where: string): Promise<Encoded> {
    const { context } = this.model.spec;
    const renderer = locatedNow(where, () => this.renderer(chat));
    const encoded = prompt instanceof Int32Array ? { ids: prompt } : await this.render(renderer, prompt, where);
    const length = typeof encoded === "number" ? encoded : encoded.ids.length;
    if (typeof encoded === "number" || length === 0 || length >= context)
      throw new CohortError("BAD_DATA", `${where} has ${length} tokens; it needs from 1 to ${context - 1}.`);
    this.checkIds(encoded.ids, where);
    const endOfTurn = this.isChat(prompt, renderer) ? renderer.endToken : undefined;
    this.endOfTurn ??= endOfTurn;
    return { ...encoded, endOfTurn };
  }

  /** Gives only the number of its pictures' tokens, if those alone fill the context. */
  private async render(renderer: Renderer, given: string | readonly object[], where: string) {
    const prompt: Prompt = typeof given === "string" ? given : locatedNow(where, () => readMessages(given));
    const whole = this.pictures ? await this.pictures.attach(prompt, {}, where) : withoutPictures(prompt);
    return whole.imageTokens < this.model.spec.context
      ? renderMultimodal(renderer, whole, where).encode()
      : whole.imageTokens;
  }

  /** Token ids are a chat if they hold the token that ends a turn. Plain ones never run the template. */
  private isChat(prompt: Asked["prompt"], renderer: Renderer): boolean {
    if (!(prompt instanceof Int32Array)) return typeof prompt !== "string";
    const { hasChatTemplate, addedIds } = this.tokenizer;
    return hasChatTemplate && prompt.some((id) => addedIds.has(id)) && prompt.includes(renderer.endToken ?? -1);
  }

  private checkIds(ids: number[] | Int32Array, where: string): void {
    const { vocabulary } = this.model.spec;
    const odd = ids.find((id) => id < 0 || id >= vocabulary);
    if (odd !== undefined)
      throw badOption(`${where}: token ${odd} is outside the model's vocabulary of ${vocabulary}.`);
  }
}
