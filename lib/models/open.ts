// Opens the model that a user names: a full model, a new adapter on it, or a saved adapter on its base.
import { existsSync } from "node:fs";
import { join, resolve } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { tokenizerFiles } from "../chat/tokenizer-files.js";
import { badModel, badOption, CohortError } from "../common/errors.js";
import { type Adapter, adapterFor, type LoraSettings, PEFT_DEFAULTS } from "./adapter.js";
import { type AdapterConfig, readAdapter, readAdapterConfig } from "./adapter-files.js";
import {
  type LoadSettings,
  type ModelFolder,
  type ModelShape,
  openModelFolder,
  readModelShape,
  valueHeadIn,
  withTokenizerOf,
} from "./folder.js";
import { hasAllWeights, isAdapterFolder } from "./hub/model-files.js";
import { type ResolveOptions, resolveModel } from "./hub/resolve.js";

export interface ModelRequest extends LoadSettings {
  model: string;
  revision?: string;
  /** A saved adapter to put on `model`, whatever base it names. */
  adapter?: string;
  /** The LoRA settings that were given. Without any, all weights are trained. */
  lora?: Partial<LoraSettings>;
  /** For the settings of a new adapter that were not given. */
  loraDefaults?: LoraSettings;
  disablesDropout?: boolean;
  trainsTower?: boolean;
  hasValueHead?: boolean;
}

interface Found {
  folder: string;
  base: Adapter["base"];
  saved?: AdapterConfig & { folder: string };
}

/** A local base gets an absolute path, so that the adapter loads from any working directory. */
const baseNamed = (name: string, revision: string | null, folder: string) =>
  name === folder ? { name: resolve(name), revision: null } : { name, revision };

async function find({ model, revision, adapter }: ModelRequest, options: ResolveOptions): Promise<Found> {
  const folder = await resolveModel(model, { ...options, revision });
  if (!isAdapterFolder(folder)) {
    const own = adapter === undefined ? undefined : await resolveModel(adapter, options);
    const saved = own === undefined ? undefined : { ...(await readAdapterConfig(own)), folder: own };
    return { folder, base: baseNamed(model, revision ?? null, folder), saved };
  }
  if (adapter !== undefined) throw badOption(`${model} is an adapter itself; give --lora-adapter a whole model.`);
  const saved = { ...(await readAdapterConfig(folder)), folder };
  const { name, revision: baseRevision } = saved.base;
  const advice = `Give the base as --model, and ${model} as --lora-adapter.`;
  if (name === null) throw badModel(`The adapter ${model} names no base model. ${advice}`);
  const base = await resolveModel(name, { ...options, revision: baseRevision ?? undefined }).catch((cause) => {
    if (!(cause instanceof CohortError)) throw cause;
    throw new CohortError(cause.code, `The base of the adapter ${model}: ${cause.message} ${advice}`, { cause });
  });
  return { folder: base, base: baseNamed(name, baseRevision, base), saved };
}

const FLAGS = {
  r: "--lora-r",
  alpha: "--lora-alpha",
  bias: "--lora-bias",
  rslora: "--use-rslora",
  targetModules: "--lora-target-modules",
  targetParameters: "--lora-target-parameters",
} as const;

/** A saved adapter's tensors depend on all its settings but dropout, so given settings must match them. */
function checkAgreement(model: ModelFolder, saved: Adapter, given: Partial<LoraSettings>, folder: string): void {
  const wanted = { ...saved.settings, ...given };
  const asked = given.targetModules || given.targetParameters ? adapterFor(model, wanted, saved.base).settings : wanted;
  for (const name of Object.keys(FLAGS) as (keyof typeof FLAGS)[]) {
    if (isDeepStrictEqual(asked[name], saved.settings[name])) continue;
    const values = `is ${asked[name]}, but the adapter in ${folder} has ${saved.settings[name]}`;
    throw badOption(`${FLAGS[name]} ${values}. Leave it out, or merge that adapter and train a new one.`);
  }
}

function withDropout(settings: LoraSettings, { lora, disablesDropout }: ModelRequest): LoraSettings {
  return { ...settings, dropout: disablesDropout ? 0 : (lora?.dropout ?? settings.dropout) };
}

const newSettings = (request: ModelRequest) =>
  withDropout({ ...(request.loraDefaults ?? PEFT_DEFAULTS), ...request.lora }, request);

function withAdapter<Model extends ModelShape>(model: Model, adapter: Adapter): Model {
  return { ...model, adapter, trainsTower: adapter.towerSpec !== undefined };
}

/** Applies the requested training mode, when there is no saved adapter to dictate it. */
function asRequested<Model extends ModelShape>(whole: Model, request: ModelRequest, base: Adapter["base"]): Model {
  const model = { ...whole, trainsTower: whole.vision && request.trainsTower };
  return request.lora ? withAdapter(model, adapterFor(model, newSettings(request), base)) : model;
}

export type OpenOptions = ResolveOptions & { onNotice?(message: string): void };

/** No weights are loaded. */
export async function openModel(request: ModelRequest, options: OpenOptions = {}): Promise<ModelFolder> {
  return wholeOf(await find(request, options), request, options);
}

async function wholeOf(
  { folder, base, saved }: Found,
  request: ModelRequest,
  options: OpenOptions,
): Promise<ModelFolder> {
  const whole = await openModelFolder(folder, { ...request, mayClassify: request.mayClassify && !saved });
  const model = {
    ...whole,
    hasValueHead: request.hasValueHead || whole.hasValueHead,
    storedValueHead: (saved && (await valueHeadIn(saved.folder, whole.spec))) ?? whole.storedValueHead,
  };
  if (!saved) return asRequested(model, request, base);
  const adapter = await readAdapter(saved.folder, model, withDropout(saved.settings, request), base);
  checkAgreement(withAdapter(model, adapter), adapter, request.lora ?? {}, saved.folder);
  const hasTokenizer = existsSync(join(saved.folder, "tokenizer.json"));
  if (hasTokenizer) return withAdapter(await withTokenizerOf(saved.folder, model), adapter);
  const unused = tokenizerFiles.find((name) => existsSync(join(saved.folder, name)));
  if (unused)
    options.onNotice?.(
      `${saved.folder} has ${unused} but no tokenizer.json, so the base's tokenizer and template are used.`,
    );
  return withAdapter(model, adapter);
}

/** From the base's config.json alone, so that no weights of it are downloaded. */
export async function openShape(request: ModelRequest): Promise<ModelShape> {
  return shapeOf(await find(request, { configOnly: true }), request);
}

/** The whole model if it is on this machine, and else its shape, with its tokenizer. */
export async function openWithoutDownload(
  request: ModelRequest,
  options: OpenOptions,
): Promise<ModelShape | ModelFolder> {
  const found = await find(request, { ...options, skipsWeights: true });
  const { folder, base, saved } = found;
  const isLocal = base.name === resolve(folder);
  if (isLocal || (await hasAllWeights(folder, folder))) return wholeOf(found, request, options);
  const path = saved && existsSync(join(saved.folder, "tokenizer.json")) ? saved.folder : folder;
  return { ...(await shapeOf(found, request)), path };
}

async function shapeOf({ folder, base, saved }: Found, request: ModelRequest): Promise<ModelShape> {
  const shape = await readModelShape(folder, request);
  if (!saved) return asRequested(shape, request, base);
  return withAdapter(shape, await readAdapter(saved.folder, shape, withDropout(saved.settings, request), base));
}
