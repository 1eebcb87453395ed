import { readFile, rm, stat, utimes, writeFile } from "node:fs/promises";
import { hostname } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import { codeOf } from "../shared/errors.js";

const pollMs = 100;
const heartbeatMs = 5_000;
const abandonedAfterMs = 60_000;

function isRunning(pid: number): boolean {
  try {
    return process.kill(pid, 0);
  } catch (error) {
    return codeOf(error) !== "ESRCH";
  }
}

async function isAbandoned(path: string): Promise<boolean> {
  try {
    const [host, pid] = (await readFile(path, "utf8")).split("\n");
    if (host === hostname() && Number(pid) > 0 && !isRunning(Number(pid))) return true;
    return Date.now() - (await stat(path)).mtimeMs > abandonedAfterMs;
  } catch (error) {
    if (codeOf(error) === "ENOENT") return false;
    throw error;
  }
}

async function tryLock(path: string): Promise<boolean> {
  try {
    await writeFile(path, `${hostname()}\n${process.pid}`, { flag: "wx" });
    return true;
  } catch (error) {
    if (codeOf(error) !== "EEXIST") throw error;
    if (await isAbandoned(path)) await rm(path, { force: true });
    return false;
  }
}

/**
 * Runs `work` once no other process holds the lock file. Two that take over a dead holder's lock at the same moment can
 * both get in, so the lock only saves effort: `work` must stay correct without it.
 */
export async function withLock(
  path: string,
  signal: AbortSignal | undefined,
  onWait: () => Promise<void>,
  work: () => Promise<void>,
): Promise<void> {
  while (!(await tryLock(path))) {
    await onWait();
    await sleep(pollMs, undefined, { signal });
  }
  // A missed beat does no more than let another process in.
  const heartbeat = setInterval(() => utimes(path, new Date(), new Date()).catch(() => undefined), heartbeatMs);
  try {
    await work();
  } finally {
    clearInterval(heartbeat);
    await rm(path, { force: true });
  }
}
