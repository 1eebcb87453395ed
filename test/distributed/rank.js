// A rank that does what the test asks, in place of training. Its argument says what, for each rank.
import { spawn } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { isDeepStrictEqual } from "node:util";
import { loadTokenizer } from "../../dist/lib/chat/tokenizer.js";
import { CohortError } from "../../dist/lib/common/errors.js";
import { joinWorld } from "../../dist/lib/distributed/member.js";
import {
  distributedAddon,
  failureOf,
  isBadInput,
  isStopSignal,
  ReportedByOtherRank,
  statusFor,
} from "../../dist/lib/distributed/outcome.js";
import { readPlacement } from "../../dist/lib/distributed/placement.js";
import { openModel } from "../../dist/lib/models/open.js";
import { Engine } from "../../dist/lib/policy/engine.js";

const { acts, timeout } = JSON.parse(process.argv[2]);
const forEver = () => new Promise(() => {});
const sampleOf = (rank) => ({
  rank,
  floats: Float32Array.from({ length: 2000 * rank + 1 }, (_, index) => index || Number.NaN),
  ids: new Int32Array([rank, -1]),
  rest: [undefined, null, Number.NaN, Number.NEGATIVE_INFINITY, 0.1, "é\n", new Map([[1, 2]])],
});

const ACTS = {
  async exchange(comm) {
    const values = await comm.allGather(sampleOf(comm.rank));
    const intact = isDeepStrictEqual(
      values,
      acts.map((_, rank) => sampleOf(rank)),
    );
    const grouped = (await comm.processGroup(2, "cpu")) !== undefined;
    console.log(JSON.stringify({ intact, grouped, localRank: comm.localRank, localSize: comm.localSize }));
  },
  /** A paused row waits for a later request, which can only end if it joins the rollout. */
  async sampleLate(comm) {
    const model = await openModel({ model: fileURLToPath(new URL("../fixtures/sft/model", import.meta.url)) });
    const plan = { decodeRows: 4, cacheTokens: 256, passTokens: 64, headSlice: 64, keptTokens: 0, recompute: false };
    const engine = await Engine.open(
      model,
      await loadTokenizer(model.path),
      { ...plan, zeroStage: 2, gatherForSampling: true },
      { device: "cpu", dtype: "float32", threads: 1, trains: true, offload: false, float32Head: false, tf32: false },
      await comm.processGroup(2, "cpu"),
    );
    await engine.load();
    const settings = { temperature: 0, topK: 0, topP: 1, minP: 0, repetitionPenalty: 1, stopStrings: [], maxTokens: 3 };
    const group = { prompt: Int32Array.of(5), key: [0], size: 1 };
    const askLate = async () => console.log((await engine.sample([group], settings)[0][0]).tokens.length);
    await engine.sample([{ ...group, responders: [askLate] }], { ...settings, turnTokens: 1 })[0][0];
    await engine.close();
  },
  gather: (comm) => comm.allGather(1),
  idle: forEver,
  spin: () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0),
  die: () => process.kill(process.pid, "SIGKILL"),
  freeze: () => process.kill(process.pid, "SIGSTOP"),
  reject: () => Promise.reject(new CohortError("BAD_DATA", "rows.jsonl, line 3: no prompt")),
  interrupted: () => Promise.reject("SIGTERM"),
  finish() {},
  async nap(comm) {
    spawn("sh", ["-c", `sleep ${timeout + 1}; kill -CONT ${process.pid}`], { stdio: "ignore" });
    process.kill(process.pid, "SIGSTOP");
    await sleep(1000);
    await comm.allGather(1);
  },
  async download(comm, progress) {
    const timer = setInterval(progress, 50);
    await sleep(timeout * 2000);
    clearInterval(timer);
    await comm.allGather(1);
  },
};

const placement = readPlacement(process.env);
const work = async (comm, progress) => {
  // All have joined by the end of this, so no act cuts another rank's joining short.
  await comm.allGather(0);
  await ACTS[acts[comm.rank]](comm, progress);
};
let status = 0;
try {
  await joinWorld({ placement, timeout, signal: new AbortController().signal }, work);
} catch (error) {
  const failure = failureOf(error);
  if (isStopSignal(error)) status = statusFor(error);
  else status = isBadInput(failure) ? 2 : 1;
  if (!isStopSignal(error) && !(error instanceof ReportedByOtherRank)) console.error(`error: ${failure.message}`);
}
distributedAddon().exitNow(status);
