import { isDeepStrictEqual } from "node:util";
import { badOption } from "../common/errors.js";
import { show } from "../common/secrets.js";
import { unsetDerived } from "./derived.js";
import { folds } from "./folded-options.js";
import { canonicalName, unknownOption } from "./names.js";
import { type OptionName, type OptionValues, options } from "./schema.js";
import { Faults, label, type Setting } from "./setting.js";
import { readNumber } from "./value-types.js";
import { DIGESTS } from "./withheld.js";

/** Options from one place, such as the command line or a file. */
export interface Layer {
  /** Names the place in messages. */
  source: string;
  values: Record<string, unknown>;
  /** How the user wrote a key of `values`, where that was another way: "--top-k" for top_k. */
  spellings?: Record<string, string>;
  /** The user did not choose these, so needs no notice of one that has no effect. */
  areDefaults?: boolean;
  following?: FollowingDefaults;
  /** What was found while reading the place. It is reported along with all the rest. */
  faults?: string[];
  notices?: string[];
}

/** Defaults for training that depend on other options. They apply only to options that no layer sets. */
export type FollowingDefaults = (
  values: OptionValues & { trainers: number },
  isSet: (name: OptionName) => boolean,
) => { defaults: Partial<OptionValues>; notice?: string };

/** Of run_config.json. */
export const FORMAT_VERSION = 1;

/** Whether a value in run_config.json only stands for rows or a function that a program passed. */
export function isDescription(value: unknown): value is string {
  return typeof value === "string" && value.startsWith("<in memory: ");
}

/** In run_config.json: the rows were chats, although `chat` is off. */
export const HAS_CHATS = "rows_are_chats";

/** Keys that say what a file is. */
export const FILE_KEYS = ["format_version", "$schema", DIGESTS, HAS_CHATS];

function readLayer({ source, values, spellings }: Layer, rank: number, faults: Faults): Map<string, Setting> {
  const replayed = values.format_version !== undefined;
  if (replayed && readNumber(values.format_version) !== FORMAT_VERSION) {
    const version = show(values.format_version);
    throw badOption(
      `format_version (${source}): expected ${FORMAT_VERSION}, got ${version}; it may need a newer Cohort`,
    );
  }
  const settings = new Map<string, Setting>();
  for (const [key, value] of Object.entries(replayed ? unsetDerived(values) : values)) {
    if (value === undefined || FILE_KEYS.includes(key)) continue;
    const name = canonicalName(key);
    if (name === undefined) {
      faults.add(unknownOption(key, source).message);
      continue;
    }
    const setting = { value, spelling: spellings?.[key] ?? key, source, rank, replayed };
    const twin = settings.get(name);
    // A config that lists every field has null under the name that it does not use.
    if (twin === undefined || twin.value === null) settings.set(name, setting);
    else if (value !== null && !isDeepStrictEqual(twin.value, value))
      faults.add(`${twin.spelling} and ${label(setting)} are the same option; give only one`, name);
  }
  return settings;
}

/** Folding each layer alone keeps the precedence: --bf16 on the command line beats dtype in a file. */
function applyFolds(settings: Map<string, Setting>, notices: string[], faults: Faults): void {
  for (const [foldName, fold] of folds) {
    const given = settings.get(foldName);
    settings.delete(foldName);
    for (const [name, folded] of (given && faults.attempt(() => fold.expand(given))) ?? []) {
      const direct = settings.get(name);
      if (direct === undefined || direct.value === null) {
        settings.set(name, folded);
        continue;
      }
      const [winner, loser] = fold.overrides(direct.value) ? [folded, direct] : [direct, folded];
      settings.set(name, winner);
      const read = ({ value }: Setting) => options[name].type.schema.safeParse(value).data;
      if (!isDeepStrictEqual(read(winner), read(loser))) {
        notices.push(`${label(loser)} is ignored: ${winner.spelling} overrides it`);
      }
    }
  }
}

/** The setting that wins for each option that any layer gives, under its snake_case name. The caller reports `faults`. */
export function mergeLayers(layers: readonly Layer[]) {
  const settings = new Map<string, Setting>();
  const notices = layers.flatMap((layer) => layer.notices ?? []);
  const faults = new Faults();
  for (const [rank, layer] of layers.entries()) {
    for (const message of layer.faults ?? []) faults.add(message);
    const given = readLayer(layer, rank, faults);
    applyFolds(given, notices, faults);
    for (const [name, setting] of given) if (!settings.has(name)) settings.set(name, setting);
  }
  return { settings, notices, faults };
}
