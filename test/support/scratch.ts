import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { onTestFinished } from "vitest";

/** An empty folder that lasts for the current test. Its name has a space and an accent, as people's folders do. */
export async function scratchFolder(): Promise<string> {
  const folder = await mkdtemp(join(tmpdir(), "cohort é "));
  onTestFinished(() => rm(folder, { recursive: true, force: true }));
  return folder;
}
