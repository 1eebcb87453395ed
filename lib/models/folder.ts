// Reads and checks a Hugging Face model folder, without loading any weights.
import { createHash } from "node:crypto";
import { existsSync } from "node:fs";
import { readdir } from "node:fs/promises";
import { join } from "node:path";
import { isDeepStrictEqual } from "node:util";
import type { ModelSpec } from "../../bindings/model.js";
import { CARRIED, type Region } from "../../bindings/types.js";
import {
  processorFiles,
  readModelBytes,
  readModelJson,
  tokenizerFiles,
  toolTemplateFile,
} from "../chat/tokenizer-files.js";
import { badModel, badOption } from "../common/errors.js";
import { at, isRecord } from "../common/values.js";
import type { Adapter } from "./adapter.js";
import { ConfigFields } from "./config-fields.js";
import { readArchitecture } from "./families/index.js";
import { shardFiles, singleWeightsFile, weightsIndexFile } from "./hub/model-files.js";
import { locate, type StoredTensors } from "./locate.js";
import { NF4, quantizedAsStored, quantizedThroughout } from "./quantized.js";
import {
  type FileQuantization,
  locateWeights,
  readQuantization,
  SCALES_SUFFIX,
  valueShapeOf,
} from "./quantized-files.js";
import { elementsOf, readHeader, readTensorBytes, type StoredTensor } from "./safetensors.js";
import {
  classifierTensors,
  expertLayoutIn,
  HEAD_NAME,
  isClassifier,
  isInTower,
  type NamedTensor,
  parametersIn,
  tensorsOf,
  VALUE_HEAD_FILE,
  valueHeadTensors,
} from "./tensor-names.js";
import { type Vision, withProcessor } from "./vision.js";

/** What config.json alone says of a model, and how the run trains it. */
export interface ModelShape {
  /** The folder of its tokenizer. */
  path: string;
  family: string;
  /** config.json as it was read. */
  config: Record<string, unknown>;
  spec: ModelSpec;
  tensors: NamedTensor[];
  parameters: number;
  /** Tensors that it does not use, and keeps when it is saved whole. */
  carried?: { tensors: NamedTensor[]; regions: Region[] };
  /** With an adapter, all of the above describes the frozen base. */
  adapter?: Adapter;
  /** For a vision-language model. With an adapter, the tower is trained if the adapter targets it. */
  vision?: Vision;
  trainsTower?: boolean;
  /** Whether the engine has a value head. It starts from `storedValueHead`, if the folder has one. */
  hasValueHead?: boolean;
  /** The EOS ids that this run has added. */
  addedEos?: number[];
}

export interface ModelFolder extends ModelShape {
  /** The location of each of `tensors` on disk. */
  regions: Region[];
  /** Every EOS id that config.json or generation_config.json declares. */
  eosTokens: number[];
  /** The tokenizer, processor and generation files, held in memory because the folder may be gone when they are saved. */
  sideFiles: Map<string, Buffer>;
  storedValueHead?: Region[];
}

/** Buffers that some checkpoints store beside the weights. */
const NOT_WEIGHTS = /\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)$/;

async function readAllHeaders(folder: string): Promise<Map<string, StoredTensor>> {
  const single = existsSync(join(folder, singleWeightsFile));
  if (!single && !existsSync(join(folder, weightsIndexFile))) {
    const pickle = (await readdir(folder)).find((name) => /^pytorch_model.*\.bin$/.test(name));
    const advice = pickle ? ` ${pickle} is a pickle, which can run code and is never loaded; convert it.` : "";
    throw badModel(`${folder} has no ${singleWeightsFile} and no ${weightsIndexFile}.${advice}`);
  }
  const files = single ? [singleWeightsFile] : await shardFiles(folder, folder);
  const headers = await Promise.all(files.map((name) => readHeader(join(folder, name))));
  return new Map(headers.flatMap((header) => [...header]));
}

async function haveSameBytes(a: StoredTensor, b: StoredTensor): Promise<boolean> {
  const chunk = 1 << 22;
  for (let start = 0; start < a.bytes && a.bytes === b.bytes; start += chunk) {
    if (!(await readTensorBytes(a, start, chunk)).equals(await readTensorBytes(b, start, chunk))) return false;
  }
  return a.bytes === b.bytes;
}

/** A tied checkpoint may hold either tensor or both. Returns false if they differ: transformers then unties them. */
async function keepOneOfTied(stored: Map<string, StoredTensor>, embeddingName: string): Promise<boolean> {
  const head = stored.get(HEAD_NAME);
  const embedding = stored.get(embeddingName);
  if (!head) return true;
  if (embedding && !(await haveSameBytes(embedding, head))) return false;
  stored.set(embeddingName, head).delete(HEAD_NAME);
  return true;
}

async function readEosTokens(folder: string, config: Record<string, unknown>, vocabulary: number): Promise<number[]> {
  // Only the ids are taken from this file. Its temperature and filters would silently change a run.
  const generation = await readModelJson(folder, "generation_config.json");
  const ids = [generation, config, config.text_config].filter(isRecord).flatMap((settings) => settings.eos_token_id);
  return [
    ...new Set(ids.filter((id): id is number => Number.isInteger(id) && Number(id) >= 0 && Number(id) < vocabulary)),
  ];
}

async function readSideFiles(folder: string): Promise<Map<string, Buffer>> {
  const files = new Map<string, Buffer>();
  for (const name of [...tokenizerFiles, toolTemplateFile, ...processorFiles, "generation_config.json"]) {
    const bytes = await readModelBytes(folder, name);
    if (bytes) files.set(name, bytes);
  }
  return files;
}

export interface LoadSettings {
  /** Accept a sequence classifier. */
  mayClassify?: boolean;
  /** Quantise the linear layers to NF4 as they load, unless they are already. */
  loadsIn4Bit?: boolean;
  /** Double quantisation, unless this is false. */
  quantizesScales?: boolean;
}

async function readConfig(path: string, { loadsIn4Bit }: LoadSettings) {
  const configPath = join(path, "config.json");
  if (!existsSync(configPath)) throw badModel(`${path} has no config.json, so it is not a Hugging Face model folder.`);
  const config = await readModelJson(path, "config.json");
  const fields = new ConfigFields(config, configPath);
  const [architecture, quantization] = [readArchitecture(fields), readQuantization(fields)];
  if (loadsIn4Bit && quantization?.format === "fp8")
    throw badOption(`--load-in-4bit: ${path} is in FP8 already. Leave it out, or give the unquantized model.`);
  const { spec, vision } = architecture;
  const side = spec.tower && vision && (await withProcessor(path, { tower: spec.tower, vision }));
  return {
    config,
    quantization,
    ...architecture,
    ...(side && { spec: { ...spec, tower: side.tower }, vision: side.vision }),
  };
}

export function towerParametersOf({ tensors, spec }: Pick<ModelShape, "tensors" | "spec">): number {
  return parametersIn(tensors.filter(({ place }) => isInTower(spec, place)));
}

/** The trainable tensors. */
export function trainedPartOf(model: ModelShape): Pick<ModelShape, "tensors" | "parameters"> {
  const tensors = model.tensors.filter(({ place }) => model.trainsTower || !isInTower(model.spec, place));
  const all = [...(model.adapter?.tensors ?? tensors), ...(model.hasValueHead ? valueHeadTensors(model.spec) : [])];
  return { tensors: all, parameters: parametersIn(all) };
}

/** From config.json alone, so the folder needs no weights. */
export async function readModelShape(path: string, settings: LoadSettings = {}): Promise<ModelShape> {
  const { config, family, spec: plain, names, vision, quantization: stored } = await readConfig(path, settings);
  const tensors = tensorsOf(plain, names);
  const quantization = stored?.format === "fp8" ? { format: stored.format, block: stored.blockColumns } : NF4;
  const spec = stored || settings.loadsIn4Bit ? quantizedThroughout(plain, quantization) : plain;
  return { path, family, config, spec, vision, tensors, parameters: parametersIn(tensors) };
}

/** The value head that a PPO run saved beside its model or adapter. */
export async function valueHeadIn(folder: string, spec: ModelSpec): Promise<Region[] | undefined> {
  const file = join(folder, VALUE_HEAD_FILE);
  return existsSync(file) ? locate(valueHeadTensors(spec), await readHeader(file), file) : undefined;
}

/** Takes a head's tensors out of `stored`, if they are there. */
function takeHead(tensors: NamedTensor[], stored: Map<string, StoredTensor>, where: string): Region[] | undefined {
  if (!tensors.some(({ name }) => stored.has(name))) return undefined;
  const regions = locate(tensors, stored, where, "a head with one output");
  for (const { name } of tensors) stored.delete(name);
  return regions;
}

async function locateCarried(
  names: string[],
  stored: StoredTensors,
  where: string,
  quantization: FileQuantization | undefined,
) {
  const tensors: NamedTensor[] = [];
  for (const name of names) {
    const shape = await valueShapeOf(name, stored, where);
    const [rows, columns, matrices] = [
      elementsOf(shape.slice(0, -1)),
      shape.at(-1) ?? 1,
      elementsOf(shape.slice(0, -2)),
    ];
    if (rows * columns === 0) throw badModel(`${where} holds the empty tensor ${name}.`);
    tensors.push({
      name,
      shape,
      place: { bucket: CARRIED, slot: name, firstRow: 0, rows, columns, matrices, transposed: false },
    });
  }
  return { tensors, regions: await locateWeights(tensors, stored, where, quantization) };
}

export async function openModelFolder(path: string, settings: LoadSettings = {}): Promise<ModelFolder> {
  const { config, family, spec, names, vision, quantization } = await readConfig(path, settings);
  const classifies = isClassifier(config);
  if (classifies && !settings.mayClassify)
    throw badModel(`${path} is a classifier, and cannot write text. To score with it, give --reward model:${path}.`);
  const headers = await readAllHeaders(path);
  // TRL saves its value head among the model's tensors.
  const ownHead = takeHead((classifies ? classifierTensors : valueHeadTensors)(spec), headers, path);
  if (classifies && !ownHead) throw badModel(`${path} is a classifier, but lacks the tensor score.weight.`);
  const storedValueHead = ownHead ?? (await valueHeadIn(path, spec));
  // A classifier has no LM head. Tying it to the embedding costs no memory.
  spec.tiedHead ||= classifies;
  const withPrefix =
    names.savedName ??
    ((name: string) => (name === HEAD_NAME || name.startsWith(names.prefix) ? name : names.prefix + name));
  const stored = new Map([...headers].map(([name, tensor]) => [withPrefix(name), tensor]));
  spec.tiedHead &&= await keepOneOfTied(stored, `${names.prefix}${names.root.embedding}.weight`);
  const tensors = tensorsOf(spec, { ...names, expertLayout: expertLayoutIn(stored, spec, names) });
  const located = await locateWeights(tensors, stored, path, quantization);
  const quantizes = settings.loadsIn4Bit && !quantization;
  const regions = located.map((region, index) =>
    quantizes && at(tensors, index).isProjection
      ? { ...region, quantizes, quantizesScales: settings.quantizesScales ?? true }
      : region,
  );
  const carriedNames = [...stored.keys()].filter((name) => names.carried?.test(name) && !SCALES_SUFFIX.test(name));
  const carried = await locateCarried(carriedNames, stored, path, quantization);

  // Ignoring an unexpected weight would give a model that runs but is wrong.
  const allRegions = [...regions, ...carried.regions];
  const known = new Map([...tensors, ...carried.tensors].map(({ name }, index) => [name, at(allRegions, index)]));
  const isKnown = (name: string) => known.has(name) || known.get(name.replace(SCALES_SUFFIX, ""))?.quantization;
  const unexpected = [...stored.keys()].find((name) => !isKnown(name) && !NOT_WEIGHTS.test(name));
  if (unexpected)
    throw badModel(`${path} holds the tensor ${unexpected}, which the model in its config.json does not have.`);

  const parameters = parametersIn(tensors);
  const eosTokens = await readEosTokens(path, config, spec.vocabulary);
  const sideFiles = await readSideFiles(path);
  const head = { hasValueHead: classifies, storedValueHead };
  const held = quantizes || quantization ? quantizedAsStored(spec, tensors, regions) : spec;
  return {
    path,
    family,
    config,
    spec: held,
    vision,
    tensors,
    regions,
    carried,
    parameters,
    eosTokens,
    sideFiles,
    ...head,
  };
}

/** An adapter may bring a tokenizer and template of its own. */
export async function withTokenizerOf(folder: string, model: ModelFolder): Promise<ModelFolder> {
  const staying = [...model.sideFiles].filter(([name]) => [...processorFiles, "generation_config.json"].includes(name));
  const eosTokens = await readEosTokens(folder, { eos_token_id: model.eosTokens }, model.spec.vocabulary);
  return { ...model, path: folder, eosTokens, sideFiles: new Map([...staying, ...(await readSideFiles(folder))]) };
}

/** Whether two models differ in nothing but their weights. One may lack an EOS that a run has added to the other. */
export function haveSameSettings(a: ModelFolder, b: ModelFolder): boolean {
  const settingsOf = ({ spec, vision, eosTokens, sideFiles }: ModelFolder) => [
    spec,
    vision,
    new Set([...eosTokens, ...(a.addedEos ?? []), ...(b.addedEos ?? [])]),
    tokenizerFiles.map((name) => sideFiles.get(name)),
  ];
  return isDeepStrictEqual(settingsOf(a), settingsOf(b));
}

/** A hash of the first bytes of each tensor, which is enough to tell sets of weights apart. */
export async function fingerprintOf(model: ModelFolder, withAdapter = false): Promise<string> {
  const hash = createHash("sha256");
  for (const [index, { file, offset, dtype, quantization, quantizes, quantizesScales }] of model.regions.entries()) {
    const { shape } = at(model.tensors, index);
    const bytes = Math.floor((quantization ? 0.5 : 2) * elementsOf(shape));
    hash.update(await readTensorBytes({ file, offset, dtype, shape, bytes }, 0, 4096));
    if (quantizes) hash.update(`${NF4.format} ${quantizesScales}`);
  }
  for (const { file, offset, dtype, rows } of (withAdapter && model.adapter?.stored) || []) {
    hash.update(await readTensorBytes({ file, offset, dtype, shape: [rows], bytes: 2 * rows }, 0, 4096));
  }
  return hash.digest("hex");
}
