// Ranks with no launcher to watch them, as under srun. Most of the time goes in waiting, so they run side by side.
import { join } from "node:path";
import { expect, it } from "vitest";
import { rankVariables, start } from "./support.js";

/** A frozen rank is left out of the results. */
async function play(acts: string[], { timeout = 600 } = {}) {
  const command = [process.execPath, join(import.meta.dirname, "rank.js"), JSON.stringify({ acts, timeout })];
  const ranks = (await rankVariables(acts.length)).map((own) => start(command, own));
  const results = await Promise.all(ranks.filter((_, rank) => acts[rank] !== "freeze").map(({ ended }) => ended));
  return {
    statuses: results.map(({ status }) => status),
    stdout: results.map(({ stdout }) => stdout).join(""),
    stderr: results.map(({ stderr }) => stderr).join(""),
  };
}

it("passes values intact, and finds the local ranks that the launcher did not give", async () => {
  const { statuses, stdout, stderr } = await play(["exchange", "exchange", "exchange"]);
  expect({ statuses, stderr }).toEqual({ statuses: [0, 0, 0], stderr: "" });
  expect(JSON.parse(`[${stdout.trim().split("\n")}]`)).toEqual(
    [0, 1, 2].map((localRank) => ({ intact: true, grouped: localRank < 2, localRank, localSize: 3 })),
  );
});

it("lets a request join a rank's running rollout, as an agent's do", async () => {
  expect(await play(["sampleLate", "sampleLate"])).toEqual({ statuses: [0, 0], stdout: "3\n3\n", stderr: "" });
});

it("ends every rank, with one message, when one dies, freezes or hangs", async () => {
  const cases = [
    [["gather", "gather", "die"], 600, [1, 1, null], /^error: rank 2: no heartbeat for 3 s.*\n$/],
    [["die", "idle"], 600, [null, 1], /^error: rank 0: its store at 127.0.0.1 port \d+ is gone.*\n$/],
    [["idle", "freeze"], 4, [1], /^error: rank 1: no heartbeat for 4 s.*\n$/],
    [["freeze", "gather"], 4, [1], /^error: rank 0: no heartbeat for 4 s.*\n$/],
    [["gather", "spin"], 2, [1, 1], /^error: rank 1: kept the other ranks waiting for more than 2 s.*\n$/],
    [["spin", "gather"], 2, [1, 1], /^error: rank 0: kept the other ranks waiting for more than 2 s.*\n$/],
  ] as const;
  await Promise.all(
    cases.map(async ([acts, timeout, statuses, message]) => {
      const result = await play([...acts], { timeout });
      expect(result, `${acts}`).toEqual({ statuses, stdout: "", stderr: expect.stringMatching(message) });
    }),
  );
});

it.for([
  [["idle", "reject"], [2, 2], /^error: rank 1: rows.jsonl, line 3: no prompt\n$/],
  [["reject", "reject"], [2, 2], /^error: rank \d: rows.jsonl, line 3: no prompt\n$/],
  [["gather", "finish"], [1, 1], /^error: rank 1 finished while others still needed it\n$/],
  [["gather", "interrupted"], [143, 143], /^$/],
] as const)("gives all ranks one outcome for %j", async ([acts, statuses, message]) => {
  expect(await play([...acts])).toEqual({ statuses, stdout: "", stderr: expect.stringMatching(message) });
});

it("sees no fault in a download past the timeout, nor in a run that is suspended as a whole", async () => {
  const results = await Promise.all([
    play(["gather", "download"], { timeout: 2 }),
    play(["nap", "nap"], { timeout: 3 }),
  ]);
  expect(results).toEqual(Array(2).fill({ statuses: [0, 0], stdout: "", stderr: "" }));
});
