// The settings that a run prompted its model with, read back from the run's folder. A model that is prompted in
// another way than it was trained can lose all that it has learned.

import { existsSync } from "node:fs";
import { realpath } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { badOption } from "../common/errors.js";
import { parseObject } from "../common/json.js";
import { HIDDEN } from "../common/secrets.js";
import { readTextFile } from "../common/text-file.js";
import type { Row } from "../common/values.js";
import { FORMAT_VERSION, HAS_CHATS } from "../config/layers.js";
import { flagOf } from "../config/names.js";
import { type OptionName, type OptionValues, options } from "../config/schema.js";
import { readNumber } from "../config/value-types.js";
import { isAdapterFolder } from "../models/hub/model-files.js";
import { openCheckpoint, STATE_FILE } from "./checkpoint.js";
import { RUN_CONFIG } from "./output-folder.js";

/** `chat_template_path` and `eos_token` are not here, because they are saved with the model. */
export const PROMPT_OPTIONS = [
  "chat",
  "system_prompt",
  "chat_template_kwargs",
  "stop_strings",
  "min_pixels",
  "max_pixels",
  "video_frames",
  "video_fps",
  "seconds_per_grid",
  "page_size",
] as const satisfies OptionName[];

/** An adapter's files do not say that its base was quantised as it loaded. */
export const BASE_OPTIONS = ["load_in_4bit", "use_bnb_nested_quant"] as const satisfies OptionName[];

/** Those that apply to a folder. A merged model has the quantised values in it already. */
export const baseOptionsOf = (folder: string) => (isAdapterFolder(folder) ? BASE_OPTIONS : []);

/** Whether the given options need the chat template. If they also turn it off, this throws. */
export function needsTemplate(given: Partial<OptionValues>): boolean {
  const needing = (["system_prompt", "chat_template_kwargs"] as const).find((name) => given[name]);
  if (needing && given.chat === false)
    throw badOption(`${flagOf(needing)} needs the chat template, which --no-chat turns off.`);
  return needing !== undefined;
}

export interface Recorded<Name extends OptionName> {
  /** The file that they come from. */
  source: string;
  /** The run's folder. An export has none, and nor has a checkpoint that was moved. */
  runFolder: string | undefined;
  /** Only those that differ from their defaults. */
  settings: Partial<Pick<OptionValues, Name>>;
  /** What could not be read, to tell the user. */
  notices: string[];
}

interface Source extends Pick<Recorded<never>, "source" | "runFolder"> {
  saved: Row | undefined;
}

/** An exported model has this file, which is a run_config.json with only the options for using the model. */
export const EXPORTED_SETTINGS = "cohort_settings.json";

/** The folders in which a run keeps other models than its last. */
const INSIDE_A_RUN = /^(checkpoint-\d+|merged|final_model)$/;

async function findSource(folder: string): Promise<Source | undefined> {
  const real = await realpath(folder).catch(() => undefined);
  if (real === undefined) return undefined;
  const homes = [folder, ...(INSIDE_A_RUN.test(basename(real)) ? [dirname(real)] : [])];
  const runFolder = homes.find((home) => existsSync(join(home, RUN_CONFIG)));
  const file = runFolder === undefined ? join(folder, EXPORTED_SETTINGS) : join(runFolder, RUN_CONFIG);
  if (existsSync(file))
    return { source: file, runFolder, saved: await readTextFile(file).then(parseObject, () => undefined) };
  const source = join(folder, STATE_FILE);
  if (!existsSync(source)) return undefined;
  const checkpoint = await openCheckpoint(folder).catch(() => undefined);
  return { source, runFolder, saved: checkpoint && parseObject(checkpoint.state.config) };
}

/** These options of the run that wrote a model, adapter or checkpoint folder. Undefined if no run did. */
export async function readRecorded<Name extends OptionName>(
  folder: string,
  names: readonly Name[],
): Promise<Recorded<Name> | undefined> {
  const found = await findSource(folder);
  if (!found) return undefined;
  const { saved, ...place } = found;
  if (!saved || readNumber(saved.format_version) !== FORMAT_VERSION)
    return { ...place, settings: {}, notices: [`${place.source} cannot be read, so its settings are not used.`] };
  const hasChats = saved[HAS_CHATS] === true || Boolean(saved.environment) || typeof saved.system_prompt === "string";
  const values: Row = { ...saved, ...(hasChats && { chat: true }) };
  const settings: Row = {};
  const notices: string[] = [];
  for (const name of names.filter((name) => name in values)) {
    const { success, data } = options[name].type.schema.safeParse(values[name]);
    const problem = JSON.stringify(values[name]).includes(HIDDEN) ? "held a secret" : !success && "is not valid";
    if (problem) notices.push(`${name} in ${place.source} ${problem}, so it is not used; give ${flagOf(name)}.`);
    else if (!isDeepStrictEqual(data, options[name].default)) settings[name] = data;
  }
  return { ...place, settings: settings as Recorded<Name>["settings"], notices };
}
