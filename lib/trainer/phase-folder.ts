// The folder of one phase of a recipe. In a multi-run recipe, the trained model is moved into its final_model/.
import { existsSync } from "node:fs";
import { mkdir, readdir, rename, rm } from "node:fs/promises";
import { basename, join } from "node:path";
import { tokenizerFiles } from "../chat/tokenizer-files.js";
import { hasPart } from "../runs/checkpoint.js";
import { OutputFolder } from "../runs/output-folder.js";
import { resultIn, type TrainResult } from "./run.js";

const MODEL_FILE = /\.safetensors(\.index\.json)?$|^(\w+_)?config\.json$/;
const isModelFile = (name: string) =>
  name !== "run_config.json" && (MODEL_FILE.test(name) || tokenizerFiles.includes(name));

async function hasWeights(folder: string): Promise<boolean> {
  return (await readdir(folder).catch(() => [])).some((name) => name.endsWith(".safetensors"));
}

export class PhaseFolder extends OutputFolder {
  readonly model = join(this.path, "final_model");
  private readonly moving = `${this.model}.moving`;

  hasModel(): Promise<boolean> {
    return hasWeights(this.model);
  }

  /** Whether only `collectModel` is left to do. A finished run whose model was deleted goes on from its checkpoint. */
  async isTrained(): Promise<boolean> {
    if ((await this.finishedStep()) === undefined) return false;
    if ((await hasWeights(this.path)) || (await hasWeights(this.moving))) return true;
    await rm(join(this.path, "finished.json"));
    return false;
  }

  /** Safe to interrupt and repeat: the folder gets its final name only once it is complete. */
  async collectModel(): Promise<void> {
    await (existsSync(this.model) ? rename(this.model, this.moving) : mkdir(this.moving, { recursive: true }));
    for (const name of (await readdir(this.path)).filter(isModelFile))
      await rename(join(this.path, name), join(this.moving, name));
    await rename(this.moving, this.model);
  }

  /**
   * Checkpoints without an optimizer cannot be resumed. They are put aside, and the phase starts over from the
   * weights of the newest, whose folder this gives.
   */
  async weightsToStartFrom(): Promise<string | undefined> {
    const aside = (attempt: number) => new OutputFolder(join(this.path, `interrupted-${attempt}`));
    let attempts = 0;
    while (existsSync(aside(attempts + 1).path)) attempts++;
    const newest = await this.newestCheckpoint(() => {});
    if (newest && !hasPart(newest, "firstMoments")) {
      const { path } = aside(++attempts);
      await mkdir(path);
      for (const folder of (await this.checkpointSteps()).map((step) => this.checkpoint(step)))
        await rename(folder, join(path, basename(folder)));
    }
    return (await aside(attempts).newestCheckpoint(() => {}))?.folder;
  }

  async stepsDone(): Promise<number> {
    return (await this.newestCheckpoint(() => {}))?.state.progress.step ?? 0;
  }

  /** What the finished run returned, with its model now in `outputDir`. */
  async result(outputDir: string): Promise<TrainResult> {
    return { ...(await resultIn(this)), outputDir };
  }
}
