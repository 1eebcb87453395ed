import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, watch } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { expect, it } from "vitest";
import { isPartial } from "../../lib/common/files.js";
import { randomFrom } from "../../lib/common/random.js";
import { fixture } from "../support/models.js";
import { faultyRun, PROCESS_COUNTS, RESUME } from "./support.js";

/** A kill costs a few seconds, so CI has fewer than the 50 that a change to saving deserves. */
const KILLS = Number(process.env.COHORT_KILLS ?? 8);
// Batches that are used twice, evaluations, and a logging window that spans checkpoints all have state to lose.
const OPTIONS = {
  ...{ max_steps: 24, save_steps: 2, save_total_limit: 2, logging_steps: 3, num_iterations: 3, beta: 0.1 },
  ...{ eval_data: fixture("trl/rows.jsonl"), max_eval_rows: 2, eval_strategy: "steps", eval_steps: 8 },
  ...{ log_completions: true, num_completions_to_print: 0 },
};

const loaded = ({ child }) => new Promise((resolve) => child.stdout.once("data", resolve));

function resultsOf(run) {
  const untimed = (line) => Object.entries(line).filter(([name]) => !/time|per_second/.test(name));
  const logs = ["completions.jsonl", "eval_completions.jsonl"].map((name) =>
    readFileSync(join(run.folder, name), "utf8"),
  );
  return { weights: run.weights().toString("base64"), metrics: run.metrics().map(untimed), logs };
}

function beginsToSave(folder, name, { child }) {
  return new Promise((resolve) => {
    const watcher = watch(folder, (_, file) => isPartial(file) && name.test(file) && resolve());
    child.on("close", () => watcher.close());
  });
}

it.for(PROCESS_COUNTS)(
  `loses nothing to kill -9 at ${KILLS} random moments, on %i`,
  { timeout: 900_000 },
  async (processes) => {
    const run = await faultyRun(processes, { ...OPTIONS, zero_stage: 2 });
    const [whole, startedAt] = [run.start(), performance.now()];
    await loaded(whole);
    const loadMs = performance.now() - startedAt;
    expect(await whole.ended).toMatchObject({ status: 0 });
    const trainMs = performance.now() - startedAt - loadMs;
    const expected = resultsOf(run);
    expect(run.metrics().map(({ step }) => step)).toEqual([0, 3, 6, 8, 9, 12, 15, 16, 18, 21, 24]);

    const random = randomFrom("kill", processes);
    const moments = [
      () => sleep(random() * loadMs),
      (attempt) => loaded(attempt).then(() => sleep((random() * trainMs) / 3)),
      (attempt) => loaded(attempt).then(() => sleep((random() * trainMs) / 3)),
      (attempt) =>
        loaded(attempt)
          .then(() => beginsToSave(run.folder, /checkpoint/, attempt))
          .then(() => sleep(random() * 20)),
      (attempt) =>
        loaded(attempt).then(() => Promise.race([beginsToSave(run.folder, /model/, attempt), sleep(trainMs / 3)])),
    ];
    let [kills, whileSaving] = [0, 0];
    while (kills < KILLS) {
      rmSync(run.folder, { recursive: true });
      mkdirSync(run.folder);
      for (let status = null; status !== 0; ) {
        const attempt = run.start([RESUME]);
        if (kills < KILLS) await Promise.race([moments[kills % moments.length](attempt), attempt.ended]);
        else await attempt.ended;
        // The whole group, the first process alone, or one rank.
        const ranks = run.processes(`RANK=${kills % 2}`).filter(({ args }) => args.includes("train.js"));
        const victims = [-attempt.child.pid, attempt.child.pid, ...ranks.map(({ pid }) => pid)];
        try {
          process.kill(victims[Math.floor(random() * victims.length)], "SIGKILL");
        } catch {
          // It has finished.
        }
        const ended = await attempt.ended;
        ({ status } = ended);
        await run.allGone();
        if (status === 0) continue;
        expect(ended.stderr).toMatch(status === null ? /^(?!.*(error|Passing over))/s : /killed by SIGKILL/);
        kills++;
        whileSaving += readdirSync(run.folder).some((name) => isPartial(name) && /checkpoint|model/.test(name));
      }
      expect(existsSync(join(run.folder, "finished.json"))).toBe(true);
      expect(resultsOf(run)).toEqual(expected);
    }
    expect(whileSaving).toBeGreaterThan(0);
  },
);
