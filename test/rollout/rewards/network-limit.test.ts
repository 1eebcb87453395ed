import { once } from "node:events";
import { createServer, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import { expect, it, onTestFinished, vi } from "vitest";
import { DeadlinePool } from "../../../lib/common/workers/pool.js";
import { NetworkLimit } from "../../../lib/rollout/rewards/network-limit.js";
import { folderWith } from "../../common/workers/support.js";
import { open, values } from "./support.js";

it("doubles each round up to 256, holds for slower answers, and halves on a failure", () => {
  const limit = new NetworkLimit(16);
  const after = (calls: number, share: number, hasFailed = false) =>
    Array.from({ length: calls }, () => limit.after(share, hasFailed)).at(-1);
  expect([after(16, 0.1), after(32, 0.1), after(50, 0.3), after(1000, 0.1)]).toEqual([32, 64, 64, 256]);
  expect([after(1, 0.1, true), after(130, 0.1), after(1, 0.6), after(9, 0.6)]).toEqual([128, 129, 64, 16]);
});

/** Answers once `together` requests are open at once. */
async function judge() {
  const held: ServerResponse[] = [];
  const state = { together: 1, url: "" };
  const server = createServer((_, response) => {
    if (held.push(response) >= state.together) for (const each of held.splice(0)) each.end("1");
  }).listen(0, "127.0.0.1");
  onTestFinished(() => void server.close().closeAllConnections());
  await once(server, "listening");
  return Object.assign(state, { url: `http://127.0.0.1:${(server.address() as AddressInfo).port}` });
}

async function scorerOf(url: string, { before = "", exports = "" } = {}) {
  const code = `import { execFile } from "node:child_process"; ${exports}
    export default async () => { ${before}; return (await fetch("${url}")).json(); };`;
  return open([join(folderWith({ "judge.mjs": code }), "judge.mjs")], { timeoutSeconds: 120 });
}

it("lets a reward that waits on the network have more than 16 calls open", async () => {
  const server = await judge();
  const scorer = await scorerOf(server.url);
  await values(scorer, ...Array(32).fill(""));
  server.together = 48;
  expect(await values(scorer, ...Array(48).fill(""))).toEqual(Array(48).fill(1));
});

it.for([
  [{ before: 'execFile("true")' }, 16],
  [{ exports: "export const concurrency = 3;" }, 3],
] as const)("keeps the limit of a reward with %j", async ([code, limit]) => {
  const chosen = vi.spyOn(DeadlinePool.prototype, "concurrency", "set");
  onTestFinished(() => chosen.mockRestore());
  await values(await scorerOf((await judge()).url, code), "a", "b");
  expect(chosen.mock.calls).toEqual([[limit], [limit]]);
});
