// The policy behind `loadPolicy`, as one rank opens it, and its saved state.

import { existsSync } from "node:fs";
import { readdir, readFile, realpath, rename, rm } from "node:fs/promises";
import { join, resolve } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { z } from "zod";
import { stored } from "../algorithms/algorithm.js";
import { usesReference } from "../algorithms/index.js";
import { type PpoState, ppoState } from "../algorithms/ppo.js";
import type { Tokenizer } from "../chat/tokenizer.js";
import { badOption, CohortError, located, messageOf, withCode } from "../common/errors.js";
import { jsonText, partialOf, readJsonObject } from "../common/files.js";
import { World } from "../distributed/world.js";
import { openTokenizer, withEos } from "../models/chat-setup.js";
import { fingerprintOf, type ModelFolder } from "../models/folder.js";
import { openModel } from "../models/open.js";
import type { LoadOptions } from "../policy/arguments.js";
import { agreeOnHardware } from "../policy/hardware.js";
import { planForPolicy } from "../policy/planner.js";
import { type PolicyMethods, TokenPolicy } from "../policy/policy.js";
import { hasPart, modelIn, openCheckpoint, restoreCheckpoint, STATE_FILE, saveTensors } from "../runs/checkpoint.js";
import { checkContents, checkSizes } from "../runs/checksums.js";
import { fileName } from "../runs/state.js";
import { adapterDifferences } from "./run-changes.js";

export interface Backend extends PolicyMethods {
  /** Why this machine can only sample and score, if that is so. */
  cannotTrain: string | undefined;
  saveState(folder: string, ppo: PpoState | null, eos: number | undefined): Promise<void>;
  loadState(folder: string): Promise<PpoState | null>;
}

const POLICY_STATE_FILE = "policy_state.json";
const MOMENTS = ["firstMoments", "secondMoments"] as const;

const sizes = z.record(fileName, stored.count);
const policyState = z.object({
  format_version: z.literal(1),
  updates: stored.count,
  ppo: ppoState.nullable(),
  /** Of an adapter's base. */
  base: z.string().optional(),
  files: sizes,
  checksums: sizes,
});

export const seedOf = ({ lora, ppo }: LoadOptions) => lora?.seed ?? ppo?.seed ?? 0;
export const keepsReference = ({ reference, ppo }: LoadOptions) => reference || (ppo?.settings.init_kl_coef ?? 0) !== 0;

export async function openPolicyFolder(model: string, options: LoadOptions) {
  const { revision, adapter, lora, vision, ppo } = options;
  const given = Object.entries(lora ?? {}).filter(([name, value]) => name !== "seed" && value !== undefined);
  const opened = await openModel({
    // Saving reads an adapter's base again, by when the program may have changed its directory.
    model: existsSync(model) ? resolve(model) : model,
    revision,
    adapter,
    loadsIn4Bit: options.loadIn4bit,
    quantizesScales: options.useBnbNestedQuant,
    lora: lora && Object.fromEntries(given),
    trainsTower: vision.tower === "trained",
    hasValueHead: ppo !== undefined,
    disablesDropout: ppo !== undefined,
  });
  return openTokenizer(opened, { chat_template_path: options.chatTemplatePath, eos_token: options.eosToken });
}

/** Checks every byte first, so that a folder which is refused leaves the policy as it was. */
async function readState(folder: string, model: ModelFolder): Promise<{ updates: number; ppo: PpoState | null }> {
  const refusal = (reason: string) => new CohortError("BAD_CHECKPOINT", `Cannot load ${folder}: ${reason}.`);
  const path = join(folder, POLICY_STATE_FILE);
  let state: Omit<z.infer<typeof policyState>, "format_version">;
  if (existsSync(path)) {
    state = await readFile(path, "utf8")
      .then((text) => policyState.parse(JSON.parse(text)))
      .catch(() => Promise.reject(refusal(`its ${POLICY_STATE_FILE} is damaged, or of a newer Cohort`)));
  } else {
    if (!existsSync(join(folder, STATE_FILE))) throw refusal("it was written neither by saveState nor by a run");
    const { progress, files, checksums, config, fingerprints } = (await openCheckpoint(folder)).state;
    const ppo = ppoState.safeParse(progress.algorithm).data ?? null;
    // With a reference, a run's hash also covers the adapter that it started from, and so does not identify the base.
    const base = model.adapter && !usesReference(JSON.parse(config)) ? fingerprints.model : undefined;
    state = { updates: progress.updates, ppo, base, files, checksums };
  }
  await checkSizes(folder, state);
  await checkContents(folder, state);
  if (!MOMENTS.every((part) => hasPart({ state }, part))) throw refusal("it has no optimizer state");
  const differences = await adapterDifferences(folder, model);
  if (differences.length > 0) throw refusal(differences.join("; "));
  if (state.base !== undefined && state.base !== (await fingerprintOf(model)))
    throw refusal("its adapter was trained on another base");
  const saved = await modelIn({ folder }, model);
  const architectureOf = ({ spec, adapter }: ModelFolder) => [spec, adapter?.spec, adapter?.towerSpec];
  if (!isDeepStrictEqual(architectureOf(saved), architectureOf(model))) throw refusal("it is of another model");
  if (model.hasValueHead && !saved.storedValueHead) throw refusal("it has no value head, which PPO needs");
  await located(`Cannot load ${folder}`, () => restoreCheckpoint({ folder }, model, async () => {}, MOMENTS));
  return state;
}

/** Only an earlier state is replaced, and only once the new one is whole. */
async function replaceState(given: string, write: (path: string) => Promise<void>): Promise<void> {
  // The folder is renamed into place, which must not replace a symbolic link or the working directory.
  const folder = await realpath(given).catch(() => resolve(given));
  if (folder === process.cwd()) throw badOption(`${folder} is the working directory. Give a folder inside it.`);
  const entries = await readdir(folder, { recursive: true }).catch((): string[] => []);
  if (entries.length === 0) return write(folder);
  const earlier = policyState.safeParse(await readJsonObject(join(folder, POLICY_STATE_FILE))).data;
  if (!earlier) throw badOption(`${folder} is not empty, and holds no saved state that can be read.`);
  const own = [POLICY_STATE_FILE, ...Object.keys(earlier.files)];
  const other = entries.find((entry) => !own.some((name) => name === entry || name.startsWith(`${entry}/`)));
  if (other) throw badOption(`${folder} holds ${other}, which is no part of a saved state and would be lost.`);
  const [next, old] = [partialOf(`${folder}-new`), partialOf(`${folder}-old`)];
  for (const path of [next, old]) await rm(path, { recursive: true, force: true });
  await write(next);
  await rename(folder, old);
  await rename(next, folder);
  await rm(old, { recursive: true });
}

export async function openBackend(
  { model, tokenizer }: { model: ModelFolder; tokenizer: Tokenizer },
  options: LoadOptions,
  world = new World(),
): Promise<Backend> {
  const { device, dtype, threads = null, memoryLimit = null, processes, offload } = options;
  const hardware = await agreeOnHardware({ device, dtype, threads, memory_limit: memoryLimit }, world.comm);
  const { plan, cannotTrain } = planForPolicy(model, hardware, keepsReference(options), {
    max_tokens_per_pass: options.maxTokensPerPass ?? null,
    zero_stage: options.zeroStage ?? null,
    processes,
    offload,
  });
  const trains = !cannotTrain;
  const policy = await TokenPolicy.open(
    { model, tokenizer, hardware, plan, world, trains, offload: offload && trains },
    { seed: seedOf(options), withReference: keepsReference(options) && trains },
  );
  return Object.assign(policy, {
    cannotTrain: cannotTrain ? messageOf(cannotTrain) : undefined,

    saveState: (folder: string, ppo: PpoState | null, eos: number | undefined) =>
      policy.writing(async (write) => {
        const base = model.adapter && (await fingerprintOf(model));
        const state = { format_version: 1, updates: policy.updates, ppo, base };
        const manifest = (listing: object): [string, string] => [POLICY_STATE_FILE, jsonText({ ...state, ...listing })];
        // Any error but a CohortError would end all the ranks, and lose what they have learned.
        await withCode(
          replaceState(folder, (path) => saveTensors(path, withEos(model, eos), write, MOMENTS, manifest)),
        );
      }),

    async loadState(folder: string) {
      const { updates, ppo } = await world.onRankZero(() => withCode(readState(folder, model)));
      await policy.zeroGrad();
      await policy.engine.load(seedOf(options), await modelIn({ folder }, model));
      await restoreCheckpoint({ folder }, model, policy.read, MOMENTS);
      policy.updates = updates;
      return ppo;
    },
  });
}
