// The vision side of Qwen2.5-VL, Qwen3-VL and Qwen3.5: the tower's sizes, and how pictures become its input.
import { join } from "node:path";
import type { LayerSpec, ModelSpec, TowerSpec } from "../../bindings/model.js";
import { processorFiles, readModelJson } from "../chat/tokenizer-files.js";
import { sum } from "../common/values.js";
import { ConfigFields } from "./config-fields.js";

/** Areas, in pixels. */
export interface PixelRange {
  min: number;
  max: number;
}

export interface Vision {
  tokens: { start: number; end: number; image: number; video: number };
  /** The side, in pixels, of the square that becomes one token. */
  tokenSize: number;
  image: PixelRange;
  video: PixelRange;
  /**
   * How video time is encoded: in the temporal positions, or as a text timestamp before each pair of frames. With
   * timestamps, `video` bounds the area of all frames together.
   */
  time: { positionsPerSecond: number } | "timestamps";
}

export interface VisionSide {
  tower: TowerSpec;
  vision: Vision;
}

function sectionsOf(text: ConfigFields, spec: ModelSpec, defaults: number[]): number[] {
  const rope = text.section("rope_scaling") ?? text.section("rope_parameters");
  const sections = rope?.indexes("mrope_section", defaults) ?? defaults;
  if (sections.length === 3 && sum(sections) === spec.frequencies.length) return sections;
  throw text.refusal(`mrope_section [${sections}] must be three numbers that add up to ${spec.frequencies.length}`);
}

function tokensOf(config: ConfigFields, vocabulary: number): Vision["tokens"] {
  function read(name: string, defaults: number): number {
    const id = config.size(`${name}_token_id`, defaults);
    if (id >= vocabulary) throw config.refusal(`${name}_token_id ${id} is beyond the vocabulary of ${vocabulary}`);
    return id;
  }
  return {
    start: read("vision_start", 151652),
    end: read("vision_end", 151653),
    image: read("image", 151655),
    video: read("video", 151656),
  };
}

/** The settings that both families share. The defaults are transformers'. */
function shared(
  config: ConfigFields,
  spec: ModelSpec,
  defaults: Record<"depth" | "width" | "mlp" | "patch", number>,
  { layerNorm, gated }: Record<"layerNorm" | "gated", boolean>,
) {
  const own = config.section("vision_config");
  if (!own) throw config.refusal("vision_config is missing");
  for (const name of ["in_channels", "in_chans"]) own.allowOnly(name, 3);
  for (const name of ["spatial_merge_size", "temporal_patch_size"]) own.allowOnly(name, 2);
  own.allowOnly("out_hidden_size", spec.width);
  const [width, heads] = [own.size("hidden_size", defaults.width), own.size("num_heads", 16)];
  const quarter = width / heads / 4;
  if (!Number.isInteger(quarter)) throw own.refusal(`hidden_size ${width} is not a multiple of 4 × num_heads ${heads}`);
  const attention = { heads, keyHeads: heads, headSize: width / heads };
  const layers = own.layers<LayerSpec>("depth", defaults.depth, {
    mixer: { kind: "attention", ...attention, queryKeyNorm: false, qkvBias: true, outputBias: true },
    feedForward: { kind: "mlp", width: own.size("intermediate_size", defaults.mlp), gated, bias: true },
  });
  const theta = own.section("rope_parameters")?.number("rope_theta", 10_000) ?? 10_000;
  const [tokens, patch] = [tokensOf(config, spec.vocabulary), own.size("patch_size", defaults.patch)];
  const tower = {
    width,
    layers,
    norm: { epsilon: 1e-6, layerNorm },
    patch,
    frequencies: Float32Array.from({ length: quarter }, (_, index) => theta ** (-index / quarter)),
    placeholders: Int32Array.from(Object.values(tokens)),
  };
  return { own, tower, tokens, tokenSize: 2 * patch };
}

export function qwen25Vision(config: ConfigFields, text: ConfigFields, spec: ModelSpec): VisionSide {
  const defaults = { depth: 32, width: 3584, mlp: 3420, patch: 14 };
  const { own, tower, tokens, tokenSize } = shared(config, spec, defaults, { layerNorm: false, gated: true });
  own.allowOnly("hidden_act", "silu", "swish");
  const window = Math.floor(own.size("window_size", 112) / tokenSize);
  if (window === 0) throw own.refusal(`window_size is under the ${tokenSize} pixels of one token`);
  return {
    tower: {
      ...tower,
      patchBias: false,
      window,
      fullLayers: Int32Array.from(own.indexes("fullatt_block_indexes", [7, 15, 23, 31])),
      positionSide: 0,
      deepstackLayers: new Int32Array(),
      mean: Float32Array.of(0.48145466, 0.4578275, 0.40821073),
      std: Float32Array.of(0.26862954, 0.26130258, 0.27577711),
      axes: Int32Array.from(sectionsOf(text, spec, [16, 24, 24]).flatMap((length, axis) => Array(length).fill(axis))),
    },
    vision: {
      tokens,
      tokenSize,
      image: { min: 56 ** 2, max: 1280 * 28 ** 2 },
      video: { min: 128 * 28 ** 2, max: 768 * 28 ** 2 },
      time: { positionsPerSecond: own.number("tokens_per_second", 4) },
    },
  };
}

/** A family's default `mrope_section` and, if it has DeepStack, its default blocks for that. */
interface Qwen3Variation {
  sections: number[];
  deepstack?: number[];
}

export function qwen3Vision(
  config: ConfigFields,
  text: ConfigFields,
  spec: ModelSpec,
  variation: Qwen3Variation = { sections: [24, 20, 20], deepstack: [8, 16, 24] },
): VisionSide {
  const defaults = { depth: 27, width: 1152, mlp: 4304, patch: 16 };
  const { own, tower, tokens, tokenSize } = shared(config, spec, defaults, { layerNorm: true, gated: false });
  own.allowOnly("hidden_act", "gelu_pytorch_tanh", "gelu_new");
  const positionSide = Math.sqrt(own.size("num_position_embeddings", 2304));
  if (!Number.isInteger(positionSide)) throw own.refusal("num_position_embeddings is not a square");
  const deepstack = own.indexes("deepstack_visual_indexes", variation.deepstack ?? []);
  if (deepstack.length > 0 && !variation.deepstack) throw own.refusal("this family has no deepstack_visual_indexes");
  if (
    deepstack.length > spec.layers.length ||
    deepstack.some((block, i) => block >= (deepstack[i + 1] ?? tower.layers.length))
  ) {
    throw own.refusal("deepstack_visual_indexes must be blocks in rising order, and no more than the text has layers");
  }
  const sections = sectionsOf(text, spec, variation.sections);
  return {
    tower: {
      ...tower,
      patchBias: true,
      window: 0,
      fullLayers: new Int32Array(),
      positionSide,
      deepstackLayers: Int32Array.from(deepstack),
      mean: Float32Array.of(0.5, 0.5, 0.5),
      std: Float32Array.of(0.5, 0.5, 0.5),
      axes: Int32Array.from(spec.frequencies, (_, index) => (index < 3 * (sections[index % 3] ?? 0) ? index % 3 : 0)),
    },
    vision: {
      tokens,
      tokenSize,
      image: { min: 56 ** 2, max: 1280 * 28 ** 2 },
      video: { min: 128 * 32 ** 2, max: 768 * 32 ** 2 },
      time: "timestamps",
    },
  };
}

function rangeIn(settings: ConfigFields | undefined, defaults: PixelRange): PixelRange {
  const size = settings?.section("size");
  const read = (name: string, older: string, fallback: number) => {
    const inSize = size?.number(name, size.number(older, fallback)) ?? fallback;
    return settings?.number(older, inSize) ?? inSize;
  };
  return {
    min: read("shortest_edge", "min_pixels", defaults.min),
    max: read("longest_edge", "max_pixels", defaults.max),
  };
}

/** Overrides the family's defaults with the folder's processor files. */
export async function withProcessor(folder: string, { tower, vision }: VisionSide): Promise<VisionSide> {
  const [both, images, videos] = await Promise.all(
    processorFiles.map(async (name) => {
      const values = await readModelJson(folder, name);
      return Object.keys(values).length > 0 ? new ConfigFields(values, join(folder, name)) : undefined;
    }),
  );
  const image = both?.section("image_processor") ?? images;
  const video = both?.section("video_processor") ?? videos ?? images;
  for (const name of ["do_normalize", "do_rescale"]) image?.allowOnly(name, true);
  image?.allowOnly("patch_size", tower.patch);
  const channels = (name: string, defaults: Float32Array) => {
    const given = image?.raw(name) ?? [...defaults];
    const values: unknown[] = Array.isArray(given) ? given : [given, given, given];
    if (image && (values.length !== 3 || !values.every(Number.isFinite)))
      throw image.refusal(`${name} must be three numbers`);
    return Float32Array.from(values, Number);
  };
  return {
    tower: { ...tower, mean: channels("image_mean", tower.mean), std: channels("image_std", tower.std) },
    vision: { ...vision, image: rangeIn(image, vision.image), video: rangeIn(video, vision.video) },
  };
}
