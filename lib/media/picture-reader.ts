// From a prompt with pictures to its token ids. Only the files' headers are read for that.
import type { Cluster } from "../cluster/types.js";
import type { Dataset } from "../data/dataset.js";
import { type PictureSettings, planPicture } from "../model/picture-geometry.js";
import type { Vision } from "../model/vision.js";
import type { Tokenizer } from "../prompt/tokenizer.js";
import { located, messageOf } from "../shared/errors.js";
import type { ChatMessage, Prompt } from "../shared/messages.js";
import type { PicturePlan, PictureSource } from "../shared/picture-types.js";
import { isRecord, type Row, sum } from "../shared/values.js";
import { BadPicture, type Decoders } from "./decoders.js";
import { cellsIn, layOut } from "./placeholders.js";
import { PromptPictures } from "./prompt-pictures.js";
import { placePictures, sourcesInColumns } from "./sources.js";

export interface EncodedPrompt {
  ids: Int32Array;
  pictures?: PromptPictures;
}

/** A prompt whose pictures have their places, but not yet their tokens. */
export interface Illustrated<Form extends Prompt = Prompt> {
  /** For the chat template, and then `Tokenizer.encode`. */
  prompt: Form;
  /** The tokens that the pictures will take. */
  cells: number;
  /** Puts those into the encoded prompt. */
  finish(ids: Int32Array): Promise<EncodedPrompt>;
}

export function unillustrated<Form extends Prompt>(prompt: Form): Illustrated<Form> {
  return { prompt, cells: 0, finish: async (ids) => ({ ids }) };
}

const PLACEHOLDER = /<\|(image|video)_pad\|>/g;
const VISION_TOKEN = /<\|(image_pad|video_pad|vision_start|vision_end)\|>/g;

export class PictureReader {
  /** `folder` is what paths are relative to. */
  constructor(
    private readonly model: { vision: Vision; tokenizer: Tokenizer },
    private readonly decoders: Decoders,
    private readonly settings: PictureSettings,
    private readonly folder: string,
  ) {}

  /** Reads the headers of some rows' files side by side, so that the rows need not wait for them in turn. */
  async survey(dataset: Dataset, first: number, count: number, cluster?: Cluster): Promise<void> {
    const sources: PictureSource[] = [];
    for (let index = first; index < Math.min(first + count, dataset.length); index++) {
      const row = await dataset.row(index);
      try {
        sources.push(...sourcesInColumns(row, this.folder, ""));
      } catch {
        // A bad row is named when its turn comes.
      }
    }
    await this.decoders.survey(sources, cluster);
  }

  /** Text that has no placeholders of its own becomes a user's message, if there are pictures to go with it. */
  async illustrate(prompt: Prompt, row: Row, where: string): Promise<Illustrated> {
    if (typeof prompt !== "string") return this.illustrateChat(prompt, row, where);
    const inColumns = sourcesInColumns(row, this.folder, where);
    if (inColumns.length === 0) return unillustrated(prompt);
    const parts = [...prompt.matchAll(PLACEHOLDER)].map(([, type]) => ({ type }));
    if (parts.length === 0) return this.illustrateChat([{ role: "user", content: prompt }], row, where);
    const { sources } = placePictures([{ role: "user", content: parts }], inColumns, this.folder, where);
    return this.withSources(prompt, sources, where);
  }

  async illustrateChat(chat: readonly ChatMessage[], row: Row, where: string): Promise<Illustrated<ChatMessage[]>> {
    const { messages, sources } = placePictures(chat, sourcesInColumns(row, this.folder, where), this.folder, where);
    if (sources.length === 0) return unillustrated(messages);
    // A placeholder that is spelled out in the text stays text.
    const escaped = (text: unknown) =>
      typeof text === "string" ? text.replace(VISION_TOKEN, (token) => this.model.tokenizer.asText(token)) : text;
    const inPart = (part: unknown) => (isRecord(part) && "text" in part ? { ...part, text: escaped(part.text) } : part);
    const plain = messages.map(({ content, ...rest }) => ({
      ...rest,
      content: Array.isArray(content) ? content.map(inPart) : escaped(content),
    }));
    return this.withSources(plain, sources, where);
  }

  private async planFor(source: PictureSource, where: string): Promise<PicturePlan> {
    const probe = await this.decoders.probe(source, where);
    try {
      return planPicture(source, probe, this.model.vision, this.settings);
    } catch (error) {
      throw new BadPicture(source, messageOf(error), where);
    }
  }

  private async withSources<Form extends Prompt>(
    prompt: Form,
    sources: readonly PictureSource[],
    where: string,
  ): Promise<Illustrated<Form>> {
    const { vision, tokenizer } = this.model;
    const plans: PicturePlan[] = [];
    for (const source of sources) plans.push(await this.planFor(source, where));
    const decode = () => Promise.all(plans.map((plan) => this.decoders.decode(plan, where)));
    return {
      prompt,
      cells: sum(plans.map((plan) => cellsIn(plan, vision))),
      finish: async (template) => {
        const { ids, ...layout } = await located(where, () =>
          layOut(template, plans, vision, this.settings.secondsPerGrid, tokenizer.encode),
        );
        return { ids, pictures: new PromptPictures(layout, decode) };
      },
    };
  }
}

/** A prompt that is not part of a longer dialogue. */
export async function encodeIllustrated(
  tokenizer: Tokenizer,
  { prompt, cells, finish }: Illustrated,
  variables: Record<string, unknown> = {},
): Promise<EncodedPrompt> {
  const isEscaped = cells > 0 && typeof prompt !== "string";
  return finish(
    await (isEscaped
      ? tokenizer.encode(tokenizer.renderPrompt(prompt, variables))
      : tokenizer.encodePrompt(prompt, variables)),
  );
}
