// Brings the bucket up to date with the output folder, in an order that keeps it resumable at every moment.
import { randomUUID } from "node:crypto";
import { stat } from "node:fs/promises";
import { join, posix } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { jsonText, readJsonObject } from "../../common/files.js";
import { openCheckpoint, STATE_FILE } from "../checkpoint.js";
import { FINISHED, OutputFolder, RUN_CONFIG } from "../output-folder.js";
import { bestStepIn } from "../ranking.js";
import type { Bucket } from "./bucket.js";
import { isTransient, reasonOf } from "./client.js";
import { type Contents, type Identity, isCurrent, type LocalRun, type Source, SourceFiles } from "./local-run.js";
import {
  checkpointsIn,
  MANIFEST,
  MANIFEST_VERSION,
  type Manifest,
  namesIn,
  readManifest,
  stepOf,
  wholeCheckpointsIn,
} from "./manifest.js";

/** Continuing would overwrite someone else's objects. It is not retried. */
export class Conflict extends Error {}

export interface MirrorListener {
  notice(message: string): void;
  /** Called when a transfer or a checksum gets further than any earlier attempt did. */
  progress(activity?: { name: string; bytes: number; size: number }): void;
}

const isFinishMark = (name: string) => posix.basename(name) === FINISHED;

/** Sorts the file that marks completion last, for users who copy the objects without reading the manifest. */
function withLast(names: readonly string[], isLast: (name: string) => boolean): string[] {
  return [...names.filter((name) => !isLast(name)), ...names.filter(isLast)];
}

export class Mirror {
  private manifest: Manifest;
  private readonly sources: SourceFiles;
  /** For each folder, the step that training resumed from, until the manifest records it. */
  private readonly rewinds = new Map<string, number>();
  /** Checkpoints after a resume point. They are uploaded again in full, since one may have been skipped as damaged. */
  private readonly abandoned = new Set<string>();
  private readonly bytesSent = new Map<string, number>();
  private hasTrained = false;
  private mayHaveIncompleteUploads = true;
  private mayDelete = true;

  constructor(
    private readonly bucket: Bucket,
    private readonly local: LocalRun,
    private readonly identity: Identity,
    private readonly listener: MirrorListener,
  ) {
    this.manifest = this.emptyManifest();
    this.sources = new SourceFiles(() => listener.progress());
  }

  /** Training in `folder` resumes from `step`, so later checkpoints in the bucket are obsolete. */
  rewind(folder: string, step: number): void {
    this.rewinds.set(folder, step);
    this.hasTrained = true;
  }

  /** Uploads the changed files and the newest checkpoint that the bucket lacks. Returns whether it lacks more. */
  async advance(): Promise<boolean> {
    if (!isDeepStrictEqual(await this.local.identity(), this.identity)) await this.local.setIdentity(this.identity);
    this.manifest = await this.ownManifest();
    await this.applyRewinds();
    const contents = await this.local.contents();
    const [checkpoint, ...others] = await this.missingCheckpoints(contents);
    const sendFiles = async () => {
      if (this.mayHaveIncompleteUploads) await this.abortIncompleteUploads(contents);
      this.mayHaveIncompleteUploads = true;
      await this.sendFiles(contents.files);
    };
    if (checkpoint === undefined) await sendFiles();
    else {
      await this.local.withHardLinks(checkpoint, async (folder, files) => {
        // First, since a resume from the checkpoint needs its logs and the models of earlier stages.
        await sendFiles();
        await this.sendCheckpoint(checkpoint, folder, files);
      });
    }
    this.mayHaveIncompleteUploads = false;
    await this.prune(contents);
    return others.length > 0;
  }

  private emptyManifest(): Manifest {
    const { run } = this.identity;
    return { format_version: MANIFEST_VERSION, run, writer: "", revision: "", files: {}, checkpoints: {} };
  }

  private async ownManifest(): Promise<Manifest> {
    const found = await readManifest(this.bucket);
    if (found && !isCurrent(this.identity, found)) throw new Conflict("another run has written there in the meantime");
    return found ?? this.emptyManifest();
  }

  private async commit(): Promise<void> {
    const { writer } = this.identity;
    const stored = await this.ownManifest();
    // Downloading a finished run without training it does not make this folder its writer.
    const isClaimed = stored.writer === writer || (stored.writer !== "" && !this.hasTrained);
    if (isClaimed && isDeepStrictEqual(stored, this.manifest)) return;
    this.manifest = { ...this.manifest, writer, revision: randomUUID() };
    await this.bucket.writeJson(MANIFEST, jsonText(this.manifest));
  }

  private async applyRewinds(): Promise<void> {
    const rewinds = [...this.rewinds];
    for (const [folder, step] of rewinds) {
      for (const name of wholeCheckpointsIn(this.manifest, folder).filter((name) => stepOf(name) > step)) {
        this.setWhole(name, false);
        this.abandoned.add(name);
      }
    }
    if (rewinds.length > 0 || this.manifest.writer !== this.identity.writer) await this.commit();
    for (const [folder] of rewinds) this.rewinds.delete(folder);
  }

  private setWhole(checkpoint: string, whole: boolean): void {
    const entry = this.manifest.checkpoints[checkpoint];
    if (entry) entry.whole = whole;
  }

  /** Newest first. */
  private async missingCheckpoints({ checkpoints }: Contents): Promise<string[]> {
    const found: { name: string; savedAt: number }[] = [];
    for (const name of checkpoints) {
      const [folder, entry] = [join(this.local.path, name), this.manifest.checkpoints[name]];
      const state = await this.sources.open(`${name}/${STATE_FILE}`, join(folder, STATE_FILE)).catch(() => undefined);
      if (entry?.whole && entry.files[STATE_FILE]?.sha256 === state?.digest.sha256) continue;
      // One that is damaged, or has just been removed, is of no use.
      if (await openCheckpoint(folder).catch(() => undefined))
        found.push({ name, savedAt: (await stat(join(folder, STATE_FILE))).mtimeMs });
    }
    return found.sort((a, b) => b.savedAt - a.savedAt || stepOf(b.name) - stepOf(a.name)).map(({ name }) => name);
  }

  /** Best effort: the credentials may not allow it. */
  private async abortIncompleteUploads({ files }: Contents): Promise<void> {
    const ours = new Set([...namesIn(this.manifest), ...files]);
    await this.bucket
      .abortMultipartUploads((name) => ours.has(name))
      .catch((error) => isTransient(error) && Promise.reject(error));
  }

  private async sendFiles(names: readonly string[]): Promise<void> {
    const open = (name: string) => this.sources.open(name, join(this.local.path, name));
    const listed = namesIn(this.manifest);
    const { files } = this.manifest;
    // While a model is being replaced, the bucket must not say that it is finished.
    for (const name of Object.keys(files).filter(isFinishMark)) {
      if (names.includes(name) ? (await open(name)).digest.sha256 === files[name]?.sha256 : !this.hasTrained) continue;
      delete files[name];
      await this.commit();
      await this.remove(name);
    }
    for (const name of withLast(names, isFinishMark)) {
      const source = await open(name);
      if (files[name]?.sha256 === source.digest.sha256) continue;
      if (!(await this.isThere(name, source, listed))) await this.send(name, source);
      files[name] = source.digest;
    }
    // If nothing was trained, a missing file was deleted by the user, who may rely on the bucket's copy.
    if (this.hasTrained) for (const name of Object.keys(files)) if (!names.includes(name)) delete files[name];
    await this.commit();
  }

  private async sendCheckpoint(checkpoint: string, folder: string, files: readonly string[]): Promise<void> {
    const listed = namesIn(this.manifest);
    const entry: Manifest["checkpoints"][string] = { whole: false, files: {} };
    const toSend = new Map<string, Source>();
    for (const file of withLast(files, (file) => file === STATE_FILE)) {
      const name = `${checkpoint}/${file}`;
      const source = await this.sources.open(name, join(folder, file));
      entry.files[file] = source.digest;
      if (!(await this.isThere(name, source, listed)) || this.abandoned.has(checkpoint)) toSend.set(name, source);
    }
    this.manifest.checkpoints[checkpoint] = entry;
    await this.commit();
    for (const [name, source] of toSend) await this.send(name, source);
    entry.whole = true;
    await this.commit();
    this.abandoned.delete(checkpoint);
  }

  /** Whether an interrupted attempt has already uploaded this file. */
  private async isThere(name: string, { digest }: Source, listed: ReadonlySet<string>): Promise<boolean> {
    const found = await this.bucket.head(name);
    if (found && found.sha256 === undefined && !listed.has(name))
      throw new Conflict(`it would overwrite ${name}, which Cohort did not write`);
    return isDeepStrictEqual(found, digest);
  }

  private send(name: string, { digest, contents }: Source): Promise<void> {
    const id = `${name} ${digest.sha256}`;
    return this.bucket.upload(name, digest, contents(), (bytes) => {
      if (bytes <= (this.bytesSent.get(id) ?? -1)) return;
      this.bytesSent.set(id, bytes);
      this.listener.progress({ name, bytes, size: digest.size });
    });
  }

  /** Applies each folder's `save_total_limit`, counting only the checkpoints that are whole in the bucket. */
  private async prune({ files, checkpoints }: Contents): Promise<void> {
    for (const config of files.filter((name) => posix.basename(name) === RUN_CONFIG)) {
      const limit = (await readJsonObject(join(this.local.path, config)))?.save_total_limit;
      const folder = posix.dirname(config);
      const whole = wholeCheckpointsIn(this.manifest, folder).map(stepOf);
      const oldestKept = typeof limit === "number" ? whole[limit - 1] : undefined;
      if (oldestKept === undefined) continue;
      // The bucket's best stays until a better one has arrived.
      const best = await bestStepIn(new OutputFolder(join(this.local.path, folder)), whole);
      for (const name of checkpointsIn(this.manifest, folder)) {
        if (stepOf(name) < oldestKept && stepOf(name) !== best && !checkpoints.includes(name))
          await this.removeCheckpoint(name);
      }
    }
  }

  private async removeCheckpoint(checkpoint: string): Promise<void> {
    if (!this.mayDelete) return;
    const files = Object.keys(this.manifest.checkpoints[checkpoint]?.files ?? {});
    this.setWhole(checkpoint, false);
    await this.commit();
    for (const file of withLast(files, (file) => file === STATE_FILE).reverse())
      await this.remove(`${checkpoint}/${file}`);
    if (this.mayDelete) delete this.manifest.checkpoints[checkpoint];
    await this.commit();
  }

  private async remove(name: string): Promise<void> {
    if (!this.mayDelete || (await this.bucket.head(name))?.sha256 === undefined) return;
    try {
      await this.bucket.delete(name);
    } catch (error) {
      if (isTransient(error)) throw error;
      this.mayDelete = false;
      this.listener.notice(`Old checkpoints stay in ${this.bucket.url}: deleting failed (${reasonOf(error)}).`);
    }
  }
}
