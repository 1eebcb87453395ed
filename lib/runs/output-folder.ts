// A run's output folder: what it may hold, its checkpoints, and the lock that keeps a second run out.
import { existsSync } from "node:fs";
import {
  access,
  constants,
  copyFile,
  type FileHandle,
  mkdir,
  mkdtemp,
  open,
  readdir,
  realpath,
  rename,
  rm,
  rmdir,
  stat,
  statfs,
} from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { z } from "zod";
import { addon } from "../common/addon.js";
import { badOption, CohortError, codeOf, messageOf } from "../common/errors.js";
import {
  cannotWrite,
  isPartial,
  jsonText,
  partialOf,
  readJsonObject,
  syncToDisk,
  writeSynced,
} from "../common/files.js";
import { dropLinesAfter, logLines } from "../common/json-lines.js";
import type { Row } from "../common/values.js";
import { type Checkpoint, openVerifiedCheckpoint } from "./checkpoint.js";
import { type Fingerprints, fingerprints, UnsupportedFormatError } from "./state.js";

const LOGS = { metrics: "metrics.jsonl", completions: "completions.jsonl", evalCompletions: "eval_completions.jsonl" };
export const RUN_CONFIG = "run_config.json";
export const EVALUATION = "evaluation.json";
export const FINISHED = "finished.json";
/** The prefix of folders that hold files moved aside by a resume. */
export const SUPERSEDED = "superseded-";
/** The folder in which --s3-save-path keeps its own state. */
export const UPLOAD_STATE = ".s3";
const LOCK_FILE = ".lock";

/** A folder that holds only these counts as empty. */
export const isHousekeeping = (name: string) => name === UPLOAD_STATE || name === LOCK_FILE || isPartial(name);

const bestCheckpoint = z.object({
  step: z.int(),
  /** As in metrics.jsonl. */
  metric: z.string(),
  value: z.number(),
});
export type BestCheckpoint = z.infer<typeof bestCheckpoint>;

/** What finished.json says. */
export interface Finish {
  step: number;
  /** The step whose weights are at the top of the folder: the last, or the best. */
  modelStep: number;
  best?: BestCheckpoint;
  isStopped: boolean;
  fingerprints?: Fingerprints;
}

export class OutputFolder {
  /** `reserved` names a recipe's own entries, which do not make the folder non-empty. */
  constructor(
    readonly path: string,
    private readonly reserved: readonly string[] = [],
  ) {}

  log(name: keyof typeof LOGS): string {
    return join(this.path, LOGS[name]);
  }

  get merged(): string {
    return join(this.path, "merged");
  }

  checkpoint(step: number): string {
    return join(this.path, `checkpoint-${step}`);
  }

  /** Refuses a folder that cannot be written, or that holds something which this run would overwrite. */
  async check(resuming: boolean, advice: string): Promise<void> {
    const entries = await this.entries();
    await this.checkWritable();
    if (entries.length === 0) return;
    if (!resuming) throw this.refusal(`is not empty. ${advice}`);
    if (!entries.includes(RUN_CONFIG) && (await this.checkpointSteps()).length === 0) {
      throw this.refusal(`is not empty and holds no ${RUN_CONFIG}, so it is not a run's folder`);
    }
  }

  async checkWritable(): Promise<void> {
    await this.entries();
    await access(this.nearestExisting(), constants.W_OK).catch((error) => {
      throw this.refusal(`cannot be written (${messageOf(error)})`);
    });
  }

  /** Rejects a named checkpoint if resuming from it here would overwrite a model or mix two runs. */
  async checkCanResumeFrom(checkpoint: string): Promise<void> {
    const [steps, finished] = [await this.checkpointSteps(), await this.finishedStep()];
    if (steps.length === 0 && finished === undefined) return;
    const home = await realpath(dirname(resolve(checkpoint))).catch(() => undefined);
    if (home !== (await realpath(this.path))) {
      throw this.refusal(
        `holds a run that ${checkpoint} is not part of. Choose another folder, or continue that run by giving --resume-from-checkpoint alone`,
      );
    }
    if (finished !== undefined && !steps.includes(finished)) {
      throw this.refusal(
        `holds a model of step ${finished} that no checkpoint has, and would lose it. Choose another folder`,
      );
    }
  }

  async freeBytes(): Promise<number> {
    const { bavail, bsize } = await statfs(this.nearestExisting());
    return bavail * bsize;
  }

  /** Oldest first. */
  async checkpointSteps(): Promise<number[]> {
    const steps = (await this.entries()).flatMap((name) => /^checkpoint-(0|[1-9]\d*)$/.exec(name)?.[1] ?? []);
    return steps.map(Number).sort((a, b) => a - b);
  }

  async newestCheckpoint(onDamaged: (message: string) => void): Promise<Checkpoint | undefined> {
    for (const step of (await this.checkpointSteps()).reverse()) {
      try {
        return await openVerifiedCheckpoint(this.checkpoint(step));
      } catch (error) {
        if (!(error instanceof CohortError) || error instanceof UnsupportedFormatError) throw error;
        onDamaged(`Passing over checkpoint-${step}: ${error.message}`);
      }
    }
    return undefined;
  }

  /** The last line of metrics.jsonl, in which null stands for NaN. */
  async lastMetrics(): Promise<Record<string, number>> {
    let last = {};
    if (existsSync(this.log("metrics")))
      for await (const { record } of logLines(this.log("metrics"))) last = record ?? last;
    return Object.fromEntries(Object.entries(last).map(([name, value]) => [name, Number(value ?? Number.NaN)]));
  }

  /** The step at which the run ended and saved its model, if it has. */
  async finishedStep(): Promise<number | undefined> {
    return (await this.finish())?.step;
  }

  async finish(): Promise<Finish | undefined> {
    const mark = await this.readRecord(FINISHED);
    if (!mark) return undefined;
    const hashes = fingerprints.safeParse(mark.fingerprints).data;
    const [step, best] = [Number(mark.step), bestCheckpoint.safeParse(mark.best).data];
    const modelStep = Number(mark.model_step ?? step);
    return { step, modelStep, best, isStopped: mark.stopped_early === true, fingerprints: hashes };
  }

  /** Undefined if the file is absent or damaged. */
  readRecord(name: string): Promise<Row | undefined> {
    return readJsonObject(join(this.path, name));
  }

  markFinished({ step, modelStep, best, isStopped, fingerprints }: Finish): Promise<void> {
    const model_step = modelStep === step ? undefined : modelStep;
    const mark = { format_version: 1, step, model_step, best, stopped_early: isStopped || undefined, fingerprints };
    return writeSynced(join(this.path, FINISHED), jsonText(mark));
  }

  /**
   * Readies the folder for the steps after `step`. Later checkpoints belong to another history:
   * they are moved aside with a copy of the logs, into the folder that this returns.
   */
  async begin(step: number, runConfig: string, evaluatesAgain = true): Promise<string | undefined> {
    await mkdir(this.path, { recursive: true }).catch((error) => {
      throw this.refusal(`cannot be made (${messageOf(error)})`);
    });
    const later = (await this.checkpointSteps()).filter((other) => other > step);
    const aside = later.length > 0 ? await mkdtemp(join(this.path, SUPERSEDED)) : undefined;
    if (aside) {
      for (const name of [RUN_CONFIG, ...Object.values(LOGS)]) {
        if (existsSync(join(this.path, name))) await copyFile(join(this.path, name), join(aside, name));
      }
      for (const other of later) await rename(this.checkpoint(other), join(aside, `checkpoint-${other}`));
    }
    for (const name of await readdir(this.path)) {
      if (name === FINISHED || isPartial(name)) await rm(join(this.path, name), { recursive: true, force: true });
    }
    // If the folder has no checkpoint, its logs are from a failed attempt and are dropped.
    const kept = (await this.checkpointSteps()).length > 0 ? step : -1;
    await dropLinesAfter(this.log("completions"), kept);
    for (const name of ["metrics", "evalCompletions"] as const)
      await dropLinesAfter(this.log(name), kept - Number(evaluatesAgain));
    await writeSynced(join(this.path, RUN_CONFIG), runConfig);
    return aside;
  }

  /** After a power cut, a checkpoint must not be ahead of the logs. */
  async syncLogs(): Promise<void> {
    for (const name of Object.values(LOGS)) {
      const path = join(this.path, name);
      if (existsSync(path)) await syncToDisk(path).catch((cause) => Promise.reject(cannotWrite(path, cause)));
    }
  }

  /** As in transformers, the best counts toward the limit, but a limit of 1 keeps both it and the newest. */
  async keepNewestCheckpoints(count: number, best?: number): Promise<void> {
    const steps = await this.checkpointSteps();
    const removable = steps.slice(0, -1).filter((step) => step !== best);
    for (const step of removable.slice(0, Math.max(0, steps.length - count))) {
      // Rename it first, so that an upload never sees a half-deleted checkpoint.
      const renamed = partialOf(this.checkpoint(step));
      await rename(this.checkpoint(step), renamed);
      await rm(renamed, { recursive: true });
    }
  }

  private async entries(): Promise<string[]> {
    try {
      return (await readdir(this.path)).filter((name) => !isHousekeeping(name) && !this.reserved.includes(name));
    } catch (error) {
      if (codeOf(error) === "ENOENT") return [];
      throw this.refusal(
        codeOf(error) === "ENOTDIR" ? "is a file, or lies under one" : `cannot be read (${messageOf(error)})`,
      );
    }
  }

  private nearestExisting(): string {
    let folder = resolve(this.path);
    while (!existsSync(folder)) folder = dirname(folder);
    return folder;
  }

  private refusal(reason: string): CohortError {
    return badOption(`--output-dir ${this.path} ${reason}.`);
  }
}

/** A large process that has just been killed takes a while to release its lock. */
const LOCK_TIMEOUT_MS = 2000;
const POLL_MS = 100;

async function isStillAt(path: string, file: FileHandle): Promise<boolean> {
  return (await stat(path).catch(() => undefined))?.ino === (await file.stat()).ino;
}

/** A run that is refused leaves no folder behind. */
async function removeIfEmpty(folder: string, topMade: string | undefined): Promise<void> {
  for (let path = folder; topMade !== undefined && path.length >= topMade.length; path = dirname(path)) {
    await rmdir(path);
  }
}

/** Creates and locks the folder, and returns the function that unlocks it. The OS releases the lock of a killed run. */
export async function lockFolder(given: string, notice: (message: string) => void): Promise<() => Promise<void>> {
  const folder = resolve(given);
  const path = join(folder, LOCK_FILE);
  const refusal = (reason: string) => badOption(`--output-dir ${given} ${reason}.`);
  await new OutputFolder(given).checkWritable();
  const { tryLock } = addon();
  let topMade: string | undefined;
  for (let waited = 0; waited <= LOCK_TIMEOUT_MS; waited += POLL_MS) {
    let file: FileHandle;
    try {
      topMade = (await mkdir(folder, { recursive: true })) ?? topMade;
      file = await open(path, "a");
    } catch (error) {
      // Another run has just removed the empty folder.
      if (codeOf(error) === "ENOENT" && waited < LOCK_TIMEOUT_MS) continue;
      throw refusal(`cannot be written (${messageOf(error)})`);
    }
    const outcome = tryLock(file.fd);
    if (outcome === "unsupported") notice(`${given} is on a file system without locks, so start no second run in it.`);
    if (outcome !== "busy" && (await isStillAt(path, file))) {
      return async () => {
        await rm(path, { force: true })
          .then(() => removeIfEmpty(folder, topMade))
          .catch(() => {});
        await file.close();
      };
    }
    await file.close();
    await sleep(POLL_MS);
  }
  throw refusal("is in use by a run that is still going. Stop that run, or choose another folder");
}
