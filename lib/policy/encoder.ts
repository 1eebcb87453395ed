// From the prompts that callers give, pictures and all, to what the engine takes.
import { spellRow } from "../data/row-index.js";
import { Decoders } from "../media/decoders.js";
import { type EncodedPrompt, encodeIllustrated, PictureReader, unillustrated } from "../media/picture-reader.js";
import { PAGE_SIZE, type PictureSettings } from "../model/picture-geometry.js";
import { CohortError } from "../shared/errors.js";
import type { Prompt } from "../shared/messages.js";
import { at } from "../shared/values.js";
import type { TokenRow } from "./batch.js";
import type { Engine, GroupRequest } from "./engine.js";

export class PromptEncoder {
  private readonly decoders = new Decoders(PAGE_SIZE);
  private readonly pictures: PictureReader | undefined;

  constructor(
    private readonly engine: Engine,
    settings: PictureSettings,
    private readonly templateArguments?: Record<string, unknown>,
  ) {
    const { model, tokenizer } = engine;
    this.pictures =
      model.vision && new PictureReader({ vision: model.vision, tokenizer }, this.decoders, settings, ".");
  }

  async rows(rows: readonly { prompt: Prompt; tokens: number[] }[]): Promise<TokenRow[]> {
    const prompts = await this.encodeAll(rows.map(({ prompt }) => prompt));
    return prompts.map(({ ids, pictures }, row) => ({
      prompt: ids,
      pictures,
      tokens: Int32Array.from(at(rows, row).tokens),
    }));
  }

  async requests(prompts: readonly Prompt[]): Promise<Pick<GroupRequest, "prompt" | "visuals">[]> {
    const encoded = await this.encodeAll(prompts);
    return Promise.all(encoded.map(async ({ ids, pictures }) => ({ prompt: ids, visuals: await pictures?.load() })));
  }

  close(): Promise<void> {
    return this.decoders.close();
  }

  /** Equal prompts get the same array, so that the engine computes them once. */
  private encodeAll(prompts: readonly Prompt[]): Promise<EncodedPrompt[]> {
    const encoded = new Map<string, Promise<EncodedPrompt>>();
    return Promise.all(
      prompts.map((prompt, index) => {
        const key = spellRow({ prompt });
        const one = encoded.get(key) ?? this.encode(prompt, `The prompt at index ${index}`);
        encoded.set(key, one);
        return one;
      }),
    );
  }

  private async encode(prompt: Prompt, where: string): Promise<EncodedPrompt> {
    const { model, tokenizer } = this.engine;
    const whole = this.pictures ? await this.pictures.illustrate(prompt, {}, where) : unillustrated(prompt);
    const encoded =
      whole.cells < model.spec.context ? await encodeIllustrated(tokenizer, whole, this.templateArguments) : undefined;
    const length = encoded?.ids.length ?? whole.cells;
    if (encoded && length > 0 && length < model.spec.context) return encoded;
    throw new CohortError("BAD_DATA", `${where} has ${length} tokens; it needs from 1 to ${model.spec.context - 1}.`);
  }
}
