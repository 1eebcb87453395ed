// An engine in a group of ranks takes no new call while it samples, so requests that came one by one would be sampled
// one by one. This gathers those that arrive during one wave, and submits them together as the next.
import { setTimeout as sleep } from "node:timers/promises";
import { isDeepStrictEqual } from "node:util";
import { type Deferred, defer, onAbortDuring, untilAborted } from "../../common/deferred.js";
import { at } from "../../common/values.js";
import type { Engine, GroupRequest, SampleSettings } from "../../policy/engine.js";
import type { SampledRow } from "../../policy/rows-in-flight.js";

/** Time for the agents that a wave answered last to ask again. */
const GATHER_MS = 25;

interface Waiting {
  group: GroupRequest;
  settings: SampleSettings;
  signal: AbortSignal | undefined;
  rows: Deferred<Promise<SampledRow>[]>;
}

export function inWaves(engine: Pick<Engine, "sample">): Engine["sample"] {
  let waiting: Waiting[] = [];
  let isRunning = false;

  /** One call has one set of settings, so it takes the oldest request and those like it. */
  async function sampleWave(): Promise<void> {
    const live = waiting.filter(({ signal }) => !signal?.aborted);
    const settings = live[0]?.settings;
    const isAlike = (other: Waiting) => isDeepStrictEqual(other.settings, settings);
    const wave = live.filter(isAlike);
    waiting = live.filter((other) => !isAlike(other));
    if (!settings) return;
    const stop = new AbortController();
    const groups = wave.map(({ group }) => group);
    const submitted = (async () => engine.sample(groups, settings, stop.signal))();
    const ended = submitted.then(
      (sampled) => Promise.allSettled(sampled.flat()),
      () => {},
    );
    for (const [index, { rows, signal }] of wave.entries()) {
      submitted.then((sampled) => rows.resolve(at(sampled, index)), rows.reject);
      onAbortDuring(ended, signal, () => wave.every((each) => each.signal?.aborted) && stop.abort(signal?.reason));
    }
    await ended;
  }

  async function run(): Promise<void> {
    isRunning = true;
    while (waiting.length > 0) await sleep(GATHER_MS).then(sampleWave);
    isRunning = false;
  }

  return (groups, settings, signal) =>
    groups.map((group) => {
      const rows = defer<Promise<SampledRow>[]>();
      waiting.push({ group, settings, signal, rows });
      if (!isRunning) void run();
      const rowOf = async (member: number) => at(await rows.promise, member);
      return Array.from({ length: group.size }, (_, member) => untilAborted(rowOf(member), signal));
    });
}
