// Checks that a run may use an S3 prefix, and downloads the run from it if the output folder is behind.
import { createHash, randomUUID } from "node:crypto";
import { createWriteStream } from "node:fs";
import { mkdir, mkdtemp, readdir, rename, rm, rmdir } from "node:fs/promises";
import { dirname, join, posix, relative } from "node:path";
import { pipeline } from "node:stream/promises";
import { setTimeout as sleep } from "node:timers/promises";
import { badOption, CohortError } from "../../common/errors.js";
import { syncToDisk } from "../../common/files.js";
import { FINISHED, OutputFolder, SUPERSEDED } from "../output-folder.js";
import { bestStepIn } from "../ranking.js";
import type { Bucket, Digest } from "./bucket.js";
import { isTransient, reasonOf } from "./client.js";
import { type Identity, isCurrent, isUploaded, type LocalRun } from "./local-run.js";
import { isCheckpointName, MANIFEST, type Manifest, readManifest, stepOf, wholeCheckpointsIn } from "./manifest.js";
import type { MirrorListener } from "./mirror.js";

const ATTEMPTS = 3;
const PAUSE_MILLISECONDS = 500;

interface PrefixClaim {
  bucket: Bucket;
  local: LocalRun;
  /** As `resume_from_checkpoint`. */
  resume: string | boolean;
  listener: MirrorListener;
}

class Damaged extends Error {}

class Download {
  private readonly staging: string;

  constructor(
    private readonly claim: PrefixClaim,
    private readonly manifest: Manifest,
  ) {
    this.staging = join(claim.local.state, "download");
  }

  /**
   * Nothing in the folder changes until every file has arrived and been verified. The newest intact checkpoint is
   * downloaded even if an earlier one is `wanted`, since resuming from that may overwrite it in the bucket.
   */
  async run(identity: Identity, wanted: string | undefined): Promise<void> {
    const { bucket, local, listener } = this.claim;
    const clear = () => rm(this.staging, { recursive: true, force: true });
    try {
      await clear();
      await mkdir(this.staging, { recursive: true });
      const fetched: string[] = [];
      for (const folder of this.foldersToResume())
        fetched.push(...(await this.firstIntact(wholeCheckpointsIn(this.manifest, folder))));
      if (wanted && !fetched.includes(wanted)) fetched.push(...(await this.firstIntact([wanted])));
      for (const [name, digest] of Object.entries(this.manifest.files)) await this.file(name, digest, true);
      for (const checkpoint of fetched.slice()) fetched.push(...(await this.bestUpTo(checkpoint, fetched)));
      await this.moveIn(identity);
      const what = [...fetched, "the run's files"].join(" and ");
      listener.notice(`Fetched ${what} from ${bucket.url}.`);
    } catch (error) {
      if (!(error instanceof Damaged)) throw error;
      throw new CohortError("BAD_CHECKPOINT", `Cannot resume from --s3-save-path ${bucket.url}: ${error.message}.`);
    } finally {
      await clear();
      await rmdir(local.state).catch(() => {});
    }
  }

  /** A recipe's finished stage is needed only for its model. */
  private foldersToResume(): string[] {
    const folders = new Set(Object.keys(this.manifest.checkpoints).map((name) => posix.dirname(name)));
    return [...folders].filter((folder) => folder === "." || !(`${folder}/${FINISHED}` in this.manifest.files));
  }

  /** A run that resumes from `checkpoint` may end with an earlier one as its best. It can go on without it. */
  private async bestUpTo(checkpoint: string, fetched: readonly string[]): Promise<string[]> {
    const folder = posix.dirname(checkpoint);
    const earlier = wholeCheckpointsIn(this.manifest, folder).filter((name) => stepOf(name) <= stepOf(checkpoint));
    const step = await bestStepIn(new OutputFolder(join(this.staging, folder)), earlier.map(stepOf));
    return this.firstIntact(
      earlier.filter((name) => stepOf(name) === step && !fetched.includes(name)),
      false,
    );
  }

  private async firstIntact([checkpoint, ...older]: readonly string[], isNeeded = true): Promise<string[]> {
    if (checkpoint === undefined) return [];
    try {
      for (const [file, digest] of Object.entries(this.manifest.checkpoints[checkpoint]?.files ?? {}))
        await this.file(`${checkpoint}/${file}`, digest, false);
      return [checkpoint];
    } catch (error) {
      if (!(error instanceof Damaged) || (isNeeded && older.length === 0)) throw error;
      this.claim.listener.notice(`Passing over ${checkpoint} in ${this.claim.bucket.url}: ${error.message}.`);
      await rm(join(this.staging, checkpoint), { recursive: true, force: true });
      return this.firstIntact(older);
    }
  }

  /** The SDK does not retry once the response body has started. */
  private async file(name: string, digest: Digest, mayBeNewer: boolean): Promise<void> {
    for (let attempt = 1; ; attempt++) {
      try {
        return await this.download(name, digest, mayBeNewer);
      } catch (error) {
        if (!isTransient(error) || attempt === ATTEMPTS) throw error;
        await sleep(PAUSE_MILLISECONDS * attempt);
      }
    }
  }

  /** A log is newer than the manifest if its run died between the two uploads. Its own checksum then applies. */
  private async download(name: string, { sha256 }: Digest, mayBeNewer: boolean): Promise<void> {
    const path = join(this.staging, name);
    await mkdir(dirname(path), { recursive: true });
    const { bucket, listener } = this.claim;
    const found = await bucket.read(name);
    if (!found) throw new Damaged(`${name} is missing`);
    const hash = createHash("sha256");
    let bytes = 0;
    await pipeline(
      found.body,
      async function* (chunks: AsyncIterable<Buffer>) {
        for await (const chunk of chunks) {
          hash.update(chunk);
          bytes += chunk.length;
          listener.progress({ name, bytes, size: found.size });
          yield chunk;
        }
      },
      createWriteStream(path),
    );
    const accepted = mayBeNewer ? [sha256, found.sha256] : [sha256];
    if (!accepted.includes(hash.digest("hex"))) throw new Damaged(`${name} does not match its checksum`);
    await syncToDisk(path);
  }

  /** `fetched` is recorded last, so that a folder whose move was interrupted is downloaded again. */
  private async moveIn(identity: Identity): Promise<void> {
    const { bucket, local, listener } = this.claim;
    await local.setIdentity({ ...identity, fetched: undefined });
    const earlier = (await readdir(local.path)).filter(isUploaded);
    if (earlier.length > 0) {
      const aside = await mkdtemp(join(local.path, SUPERSEDED));
      for (const name of earlier) await rename(join(local.path, name), join(aside, name));
      listener.notice(`${bucket.url} is ahead of ${local.path}, whose files were moved to ${aside}.`);
    }
    for (const name of await readdir(this.staging)) await rename(join(this.staging, name), join(local.path, name));
    await syncToDisk(local.path);
    await local.setIdentity(identity);
  }
}

/** Files that indicate a model or a run, whatever program wrote it. */
const FILE_OF_A_RUN = /(^|\/)((\w+_)?config\.json|tokenizer\.json|metrics\.jsonl|[^/]*\.safetensors)$/;

const newIdentity = (run: string = randomUUID()): Identity => ({ format_version: 1, run, writer: randomUUID() });

const refusal = ({ url }: Bucket, reason: string) => badOption(`--s3-save-path ${url} ${reason}.`);

async function checkUnused(bucket: Bucket, top: readonly string[]): Promise<void> {
  const names = [...top];
  for (const folder of top.filter((name) => name.endsWith("/") && isCheckpointName(name.slice(0, -1))))
    names.push(...(await bucket.list(folder)));
  const clash = names.find((name) => FILE_OF_A_RUN.test(name));
  if (clash) throw refusal(bucket, `holds ${clash} but no ${MANIFEST}, so it is not Cohort's. Choose another prefix`);
}

/** The user may have removed checkpoints, knowing that the bucket has them. */
async function lacksCheckpoint(
  { local }: PrefixClaim,
  manifest: Manifest,
  wanted: string | undefined,
): Promise<boolean> {
  const output = new OutputFolder(local.path);
  if (wanted) return !(await output.checkpointSteps()).includes(stepOf(wanted));
  const [newest] = wholeCheckpointsIn(manifest, ".");
  return (
    newest !== undefined && stepOf(newest) > ((await output.newestCheckpoint(() => {}))?.state.progress.step ?? -1)
  );
}

async function joinRun(claim: PrefixClaim, manifest: Manifest, known: Identity | undefined): Promise<Identity> {
  const { bucket, local, resume } = claim;
  if (resume === false)
    throw refusal(bucket, "holds a run already. Add --resume-from-checkpoint to continue it, or choose another prefix");
  if (known?.run !== manifest.run && !(await local.isEmpty())) {
    const advice = "Choose another prefix, or an empty --output-dir to continue the bucket's run";
    throw refusal(bucket, `holds another run than the one in ${local.path}. ${advice}`);
  }
  const named = resume === true ? undefined : relative(local.path, resume);
  const isOnlyLocal = named !== undefined && !wholeCheckpointsIn(manifest, ".").includes(named);
  if (known && isCurrent(known, manifest) && (isOnlyLocal || !(await lacksCheckpoint(claim, manifest, named))))
    return known;
  if (isOnlyLocal)
    throw refusal(
      bucket,
      `holds a run that ${resume} is not part of. Give --resume-from-checkpoint alone to continue it`,
    );
  await new OutputFolder(local.path).checkWritable();
  const identity = { ...newIdentity(manifest.run), fetched: manifest.revision };
  await new Download(claim, manifest).run(identity, named);
  return identity;
}

/** Changes nothing in the bucket. Gives the identity under which the folder may upload. */
export async function claimPrefix(claim: PrefixClaim): Promise<Identity> {
  const { bucket, local, listener } = claim;
  // `rm -r folder/*` leaves this hidden folder behind.
  if (await local.isEmpty()) await rm(local.state, { recursive: true, force: true }).catch(() => {});
  const known = await local.identity();
  let manifest: Manifest | undefined;
  try {
    const top = await bucket.list();
    manifest = await readManifest(bucket);
    if (!manifest) await checkUnused(bucket, top);
    await bucket.checkWritable(MANIFEST);
  } catch (error) {
    if (error instanceof CohortError) throw error;
    if (!known || !isTransient(error) || (await local.contents()).checkpoints.length === 0)
      throw refusal(bucket, `cannot be used: ${reasonOf(error)}`);
    listener.notice(`Going on from ${local.path} without a look at ${bucket.url} (${reasonOf(error)}).`);
  }
  try {
    return manifest ? await joinRun(claim, manifest, known) : (known ?? newIdentity());
  } catch (error) {
    if (error instanceof CohortError) throw error;
    throw new CohortError(
      "RUN_FAILED",
      `Could not fetch the run from --s3-save-path ${bucket.url}: ${reasonOf(error)}.`,
    );
  }
}
