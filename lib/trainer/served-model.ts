// Loads a model or adapter to answer requests, with the prompt settings of the run that trained it.
import { badModel } from "../common/errors.js";
import type { Resources } from "../common/resources.js";
import { type OptionValues, options } from "../config/schema.js";
import { Decoders } from "../data/media/decoders.js";
import { PictureReader } from "../data/media/picture-reader.js";
import { World } from "../distributed/world.js";
import { openTokenizer } from "../models/chat-setup.js";
import { type OpenOptions, openModel } from "../models/open.js";
import { DEFAULT_PICTURE_SETTINGS, PAGE_SIZE } from "../models/picture-geometry.js";
import { agreeOnHardware } from "../policy/hardware.js";
import { planForServing } from "../policy/planner.js";
import { TokenPolicy } from "../policy/policy.js";
import { filtersOf } from "../rollout/groups.js";
import { BASE_OPTIONS, needsTemplate, PROMPT_OPTIONS } from "../runs/prompt-settings.js";
import { modelAnswerer } from "../serve/model-answerer.js";
import { Prompter } from "../serve/prompter.js";
import type { Answerer } from "../serve/types.js";
import { withRecordedLayer } from "./recorded-layer.js";

/** A request can hold no video and no PDF. */
const FOR_FILES = ["video_frames", "video_fps", "seconds_per_grid", "page_size"] as const;
const appliesToRequests = <Name extends string>(name: Name): name is Exclude<Name, (typeof FOR_FILES)[number]> =>
  !FOR_FILES.some((other) => other === name);
const RECORDED = [...PROMPT_OPTIONS.filter(appliesToRequests), "max_completion_length"] as const;

/** The options of a run that also apply to a served model. */
export const SERVED_OPTIONS = [
  "model",
  "model_revision",
  "lora_adapter",
  ...BASE_OPTIONS,
  ...RECORDED,
  "chat_template_path",
  "eos_token",
  "max_prompt_length",
  "temperature",
  "top_p",
  "top_k",
  "min_p",
  "repetition_penalty",
  "device",
  "dtype",
  "threads",
  "memory_limit",
  "max_decode_rows",
] as const;

export type ServedOptions = Pick<OptionValues, (typeof SERVED_OPTIONS)[number]>;

export const SERVED_COMPLETION_TOKENS = 4096;

export interface ServedModel {
  answer: Answerer;
  /** False for a model that takes one plain prompt at a time. */
  isChat: boolean;
}

/** `given` has only the options that the user set. */
export async function openServedModel(
  given: Partial<ServedOptions> & { model: string },
  resources: Resources,
  hooks: OpenOptions & { onNotice(message: string): void },
): Promise<ServedModel> {
  const { onNotice } = hooks;
  const [, recorded] = await withRecordedLayer([{ source: "command line", values: given }], RECORDED);
  const chosen: Partial<ServedOptions> = { ...recorded?.values, ...given };
  const defaults = Object.fromEntries(SERVED_OPTIONS.map((name) => [name, options[name].default])) as ServedOptions;
  const config = { ...defaults, max_completion_length: SERVED_COMPLETION_TOKENS, ...chosen };
  const asksForChat = needsTemplate(given);
  recorded?.notices?.forEach(onNotice);

  const world = new World();
  const hardware = await agreeOnHardware(config, world.comm);
  hardware.notices.forEach(onNotice);
  const source = {
    model: given.model,
    revision: config.model_revision ?? undefined,
    adapter: config.lora_adapter ?? undefined,
    loadsIn4Bit: config.load_in_4bit,
    quantizesScales: config.use_bnb_nested_quant,
  };
  const { model, tokenizer } = await openTokenizer(await openModel(source, hooks), config);
  const chat = chosen.chat ?? (asksForChat || (!recorded && tokenizer.hasChatTemplate));
  if (chat && !tokenizer.hasChatTemplate)
    throw badModel(`${given.model} has no chat template. Give --chat-template-path, or --no-chat for plain prompts.`);
  if (!chat && given.chat === undefined) {
    const reason = tokenizer.hasChatTemplate
      ? "was trained on plain prompts (--chat uses its template)"
      : "has no chat template";
    onNotice(`The model ${reason}, so each message is a prompt of its own.`);
  }

  const plan = planForServing(model, hardware, config.max_decode_rows);
  const { engine } = resources.hold(await TokenPolicy.open({ model, tokenizer, hardware, plan, world, trains: false }));
  const { vision } = model;
  const sizes = { ...DEFAULT_PICTURE_SETTINGS, minPixels: config.min_pixels, maxPixels: config.max_pixels };
  const pictures =
    vision && new PictureReader({ vision, tokenizer }, resources.hold(new Decoders(PAGE_SIZE)), sizes, () => ".");
  // A row that outgrew the whole cache could not be preempted in favour of anything.
  const context = Math.min(model.spec.context, plan.cacheTokens);
  const maxTokens = Math.min(config.max_prompt_length ?? context, context - 1);
  const prompter = new Prompter(tokenizer, pictures, {
    chat,
    systemPrompt: config.system_prompt,
    variables: config.chat_template_kwargs,
    maxTokens,
  });
  const settings = { ...filtersOf(config), maxTokens: config.max_completion_length };
  return { answer: modelAnswerer(engine, prompter, settings, context), isChat: chat };
}
