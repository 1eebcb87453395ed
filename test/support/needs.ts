// The only reasons for which a test skips itself. An error, such as a failed download, is never one.
import { existsSync } from "node:fs";
import { TestRunner } from "vitest";

const skip = (reason: string) => TestRunner.getCurrentTest().context.skip(reason);

/** Without an outside tool the current test is skipped. CI installs every tool, so there it fails instead. */
export function needTool(isInstalled: unknown, tool: string): void {
  if (isInstalled) return;
  if (process.env.CI) throw new Error(`This test needs ${tool}. With CI set, a missing tool is a failure.`);
  skip(`needs ${tool}`);
}

/** Skips the current test without a data set that is not part of the repository. `variable` can name another place. */
export function needData(path: string, variable?: string): void {
  if (!existsSync(path)) skip(`needs the data in ${path}${variable ? `; set ${variable}` : ""}`);
}

/** Skips the current test if the user has ruled out downloads. */
export function needHub(): void {
  if (process.env.HF_HUB_OFFLINE) skip("needs the hub, and HF_HUB_OFFLINE is set");
}
