// What a checkpoint holds besides tensors. Changing it means a new version, and a migration from this one.

import { crc32 } from "node:zlib";
import { Packr } from "msgpackr";
import { z } from "zod";
import { stored } from "../algorithms/algorithm.js";
import { algorithmOf } from "../algorithms/index.js";
import { CohortError, messageOf } from "../common/errors.js";
import { isRecord, type Row } from "../common/values.js";
import type { RunConfig } from "../config/schema.js";

const STATE_VERSION = 5;
const OLDEST_VERSION = 4;

const { count, ints, floats, bytes: optionalBytes, branches } = stored;
export const fileName = z.string().refine((name) => !name.split(/[\\/]/).includes(".."));
const anyNumber = z.custom<number>((value) => typeof value === "number");

const messages = z.array(z.looseObject({ role: z.string() }));

const episodeLog = z.object({
  prompt: messages.optional(),
  branches: count.optional(),
  messages,
  turns: count,
  calls: count,
  malformedCalls: count,
  failedCalls: count,
  faults: z.array(z.string()),
});

const rollout = z.object({
  tokens: ints,
  mask: optionalBytes,
  routes: optionalBytes,
  promptRoutes: optionalBytes,
  branches,
  log: episodeLog.optional(),
  logprobs: floats,
  entropies: floats,
  finishReason: z.enum(["stop", "length"]),
  text: z.string(),
  results: z.array(
    z.object({
      value: z.number().nullable(),
      metrics: z.record(z.string(), anyNumber),
      isSummed: z.boolean().optional(),
      failure: z.string().optional(),
    }),
  ),
});

/** The training loop's state between two steps. */
const progress = z.object({
  step: count,
  /** Optimizer updates that were applied (Adam's step count), and that were skipped. */
  updates: count,
  skippedUpdates: count,
  promptsTaken: count,
  tokens: count,
  /** The next step's first groups, which dedicated samplers made before this step's update. */
  sampledAhead: z.array(z.array(rollout)),
  /** The algorithm's own state, which its schema checks. */
  algorithm: z.unknown(),
  /** A recipe has ended the run at this step. */
  isStopped: z.boolean().optional(),
  /** While the step's evaluation is not done: the rest of its line in metrics.jsonl. */
  unfinishedLine: z.record(z.string(), anyNumber).nullable(),
  window: z.record(z.string(), z.tuple([anyNumber, count])),
});

export const fingerprints = z.object({
  data: z.string(),
  rows: count,
  model: z.string(),
  /** Version 4 may lack these three. */
  code: z.record(z.string(), z.string()).optional(),
  pictures: z.string().optional(),
  evalData: z.string().optional(),
});

const checkpointState = z.object({
  progress,
  /** The text of run_config.json. */
  config: z.string(),
  fingerprints,
  plan: z.object({
    decodeRows: count,
    cacheTokens: count,
    passTokens: count,
    /** Version 4 lacks this, and version 5 may. */
    prefillTokens: count.optional(),
    headSlice: count,
    keptTokens: count,
    recompute: z.boolean(),
    zeroStage: count,
    gatherForSampling: z.boolean(),
  }),
  /** The size and the CRC-32 of each other file of the checkpoint. */
  files: z.record(fileName, count),
  checksums: z.record(fileName, count),
});

export type Fingerprints = z.infer<typeof fingerprints>;
export type Progress = z.infer<typeof progress>;
export type CheckpointState = z.infer<typeof checkpointState>;

// Without moreTypes, typed arrays come back as plain bytes.
const codec = new Packr({ moreTypes: true, useRecords: false, variableMapSize: true });

/** Every version is wrapped in this, so that damage can be told from a newer format. */
const envelope = z.object({ version: count, checksum: count, body: z.instanceof(Uint8Array) });

const checksumOf = (version: number, body: Uint8Array) => crc32(body, crc32(String(version)));

export function encodeState(state: CheckpointState, version = STATE_VERSION): Uint8Array {
  const body = Buffer.from(codec.pack(state));
  return codec.pack({ version, checksum: checksumOf(version, body), body });
}

/** The checkpoint is intact but too old or too new to read, so a resume must stop and not fall back to another one. */
export class UnsupportedFormatError extends CohortError {}

/** Version 4 had the state of every algorithm among the progress. */
function fromVersion4(progress: Row, algorithm: unknown): Row {
  const { generation, entropyBonus, ppo, ...common } = progress;
  if (algorithm === "ppo")
    return { ...common, algorithm: ppo ?? null, skippedUpdates: isRecord(ppo) ? ppo.skippedUpdates : 0 };
  const skippedUpdates = Number(common.step) - Number(common.updates);
  return { ...common, algorithm: algorithm === "sft" ? null : { generation, entropyBonus }, skippedUpdates };
}

export function decodeState(bytes: Uint8Array, path: string): CheckpointState {
  const damaged = (reason: string) => new CohortError("BAD_CHECKPOINT", `${path} is damaged: ${reason}.`);
  function attempt(read: () => unknown): unknown {
    try {
      return read();
    } catch (error) {
      throw damaged(messageOf(error).slice(0, 80));
    }
  }
  function checked<T>(schema: z.ZodType<T>, value: unknown, within = ""): T {
    const result = schema.safeParse(value);
    if (result.success) return result.data;
    throw damaged(`${within}${result.error.issues[0]?.path.join(".")} is missing or wrong`);
  }
  const outer = attempt(() => codec.unpack(bytes));
  if (!isRecord(outer) || typeof outer.version !== "number") throw damaged("it has no version");
  const unsupported = (version: number, advice: string) =>
    new UnsupportedFormatError(
      "BAD_CHECKPOINT",
      `${path} has format ${version}, and this version of Cohort reads formats ${OLDEST_VERSION} to ${STATE_VERSION}. ${advice}`,
    );
  // Older formats have no envelope. An envelope with a low version is a damaged one, which its checksum will show.
  if (outer.version < OLDEST_VERSION && !("body" in outer))
    throw unsupported(outer.version, "To start a new run from its weights, give its folder as --model.");
  const sealed = envelope.safeParse(outer).data;
  if (!sealed || sealed.checksum !== checksumOf(sealed.version, sealed.body))
    throw damaged("it does not match its checksum");
  if (sealed.version > STATE_VERSION) throw unsupported(sealed.version, "Upgrade Cohort to resume it.");
  const body = checked(
    z.looseObject({ progress: z.looseObject({}), config: z.string() }),
    attempt(() => codec.unpack(sealed.body)),
  );
  const options = checked(
    z.looseObject({}),
    attempt(() => JSON.parse(body.config)),
    "config",
  );
  const upgraded = sealed.version === 4 ? fromVersion4(body.progress, options.algorithm) : body.progress;
  const state = checked(checkpointState, { ...body, progress: upgraded });
  const { state: schema } = algorithmOf(options as Partial<RunConfig>);
  state.progress.algorithm = checked(schema.nullable(), state.progress.algorithm, "progress.algorithm.");
  return state;
}
