import { open, writeFile } from "node:fs/promises";

/** Waits until a file, or the list of a folder's entries, is on the disk. */
export async function syncToDisk(path: string): Promise<void> {
  const handle = await open(path);
  try {
    await handle.sync();
  } finally {
    await handle.close();
  }
}

export async function writeSynced(path: string, contents: string | Uint8Array): Promise<void> {
  await writeFile(path, contents);
  await syncToDisk(path);
}

export function jsonText(value: unknown): string {
  return `${JSON.stringify(value, null, 2)}\n`;
}
