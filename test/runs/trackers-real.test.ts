// Against TensorBoard's reader, the wandb client and an MLflow server.

import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { cpSync, readFileSync } from "node:fs";
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { expect, it, onTestFinished, vi } from "vitest";
import { chartName } from "../../lib/runs/trackers/tracker.js";
import { fixture, readJson } from "../support/models.js";
import { run, SMALL_RUN } from "../support/runs.js";
import { scratchFolder } from "../support/scratch.js";
import {
  heldBy,
  isolateTrackers,
  pretendRun,
  serve,
  setEnvironment,
  startMlflow,
  unusedAddress,
  useRealClients,
} from "./trackers-support.js";

isolateTrackers();

const SECRET = "s3cret-of-the-user";
const RUN = {
  threads: 1,
  save_steps: 2,
  lr_scheduler_type: "constant",
  eval_data: SMALL_RUN.data,
  eval_on_start: false,
  eval_strategy: "steps",
  eval_steps: 2,
  max_eval_rows: 1,
  run_name: "prüfung 1",
  project: "sums",
  chat_template_kwargs: { api_key: SECRET },
};

/** Steps 1 to 3, then again from the checkpoint of step 2, to step 4. */
async function resumedRun(options) {
  const { folder, notices } = await run({ ...RUN, ...options, max_steps: 3 });
  const from = join(folder, "checkpoint-2");
  const resumed = await run({ ...RUN, ...options, max_steps: 4, output_dir: folder, resume_from_checkpoint: from });
  expect(resumed.metrics().map(({ step }) => step)).toEqual([1, 2, 3, 4]);
  return { ...resumed, notices };
}

/** `[step, value]` for each step at which each metric has a value. */
function seriesOf(lines) {
  const series = {};
  for (const { step, ...metrics } of lines) {
    for (const [name, value] of Object.entries(metrics)) {
      if (value !== null) series[name] = [...(series[name] ?? []), [step, value]];
    }
  }
  return series;
}

const isRunning = (pid) => {
  try {
    return !/\) Z /.test(readFileSync(`/proc/${pid}/stat`, "utf8"));
  } catch {
    return false;
  }
};
const childrenOf = (pid) =>
  execFileSync("sh", ["-c", `cat /proc/${pid}/task/*/children`], { encoding: "utf8" })
    .split(" ")
    .filter(Boolean);

it("TensorBoard reads each step of a resumed run once", async () => {
  useRealClients();
  const { folder, metrics } = await resumedRun({ report_to: "tensorboard" });
  const { scalars, args } = await heldBy("tensorboard", join(folder, "runs"));
  const expected = Object.entries(seriesOf(metrics())).map(([name, points]) => [
    chartName(name),
    points.map(([step, value]) => [step, Math.fround(value)]),
  ]);
  // The first attempt evaluated at its last step, which the reader has to forget.
  const { "eval/reward": evaluated } = scalars;
  expect(evaluated.map(([step]) => step)).toEqual([2, 4]);
  expect(scalars).toEqual(Object.fromEntries(expected));
  expect(JSON.parse(args)).toMatchObject({ max_steps: 4, chat_template_kwargs: { api_key: "<secret withheld>" } });
});

it("the wandb client records a resumed run as one, with its completions", async () => {
  useRealClients();
  setEnvironment({ WANDB_PROJECT: "loses to the option" });
  const { folder, metrics, completions, notices } = await resumedRun({ report_to: "wandb", wandb_entity: "world" });
  const [first, second, ...others] = await heldBy("wandb", join(folder, "wandb"));
  expect(others).toEqual([]);
  expect(first.run).toMatchObject({ project: "sums", entity: "world", name: "prüfung 1" });
  expect(second.run).toEqual(first.run);
  expect([first.exit_code, second.exit_code]).toEqual([0, 0]);
  expect(second.config).toMatchObject({ max_steps: 4, chat_template_kwargs: { api_key: "<secret withheld>" } });

  const rows = [...first.rows, ...second.rows];
  expect(rows.map((row) => [row._step, row["train/global_step"], row["train/reward"], row["train/loss"]])).toEqual(
    metrics().map(({ step, reward, loss }) => [step, step, reward, loss]),
  );
  expect(rows[3]["eval/reward"]).toBe(metrics()[3].eval_reward);
  expect(rows[0].table.columns).toEqual(["step", "prompt", "completion", "rewards/residue", "reward", "advantage"]);
  expect(rows.flatMap(({ table }) => table.data)).toEqual(
    completions().map((line) => [line.step, line.prompt, line.completion, line.reward, line.reward, line.advantage]),
  );
  expect(notices).toEqual([expect.stringMatching(/offline; `wandb sync` uploads it from .*offline-run-/)]);
});

it("an MLflow server shows a resumed run once, and gets what it missed while it was down", async () => {
  useRealClients();
  const address = await unusedAddress();
  setEnvironment({ MLFLOW_TRACKING_URI: address, MLFLOW_TAGS: '{"world": "rl"}' });
  const missed = await pretendRun({ report_to: "mlflow" });
  const oddNames = { "pass@1": 1, "rewards/größe (cm)/mean": 2, "a//../b/": 3, ["x".repeat(300)]: 4, none: Number.NaN };
  await missed.log(1, oddNames);
  const get = await startMlflow(address);
  const runIn = async (folder) => {
    const { run_id } = JSON.parse(readFileSync(join(folder, "mlflow_run.json"), "utf8"));
    return (await get("runs/get", { run_id })).run;
  };
  const byKey = (pairs) => Object.fromEntries(pairs.map(({ key, value }) => [key, value]));

  await missed.close("stopped");
  const late = await runIn(missed.folder);
  expect(late.info).toMatchObject({ experiment_id: "0", status: "KILLED" });
  expect(byKey(late.data.metrics)).toEqual({
    pass_1: 1,
    "rewards/größe _cm_/mean": 2,
    "a/_/_/b/_": 3,
    ["x".repeat(250)]: 4,
  });

  const { folder, metrics, notices } = await resumedRun({ report_to: "mlflow" });
  const { info, data } = await runIn(folder);
  const { experiment } = await get("experiments/get-by-name", { experiment_name: "sums" });
  expect(info).toMatchObject({ experiment_id: experiment.experiment_id, run_name: "prüfung 1", status: "FINISHED" });
  expect(notices).toEqual([expect.stringContaining(`/runs/${info.run_id}`)]);
  expect(byKey(data.params)).toMatchObject({ max_steps: "3", chat_template_kwargs: '{"api_key":"<secret withheld>"}' });
  expect(byKey(data.tags)).toMatchObject({ world: "rl", "resumed.max_steps": "4" });
  expect(data.metrics).toHaveLength(Object.keys(seriesOf(metrics())).length);
  for (const metric_key of ["reward", "loss", "rewards/residue/mean"]) {
    const history = await get("metrics/get-history", { run_id: info.run_id, metric_key });
    expect(history.metrics.map(({ step, value }) => [step, value])).toEqual(seriesOf(metrics())[metric_key]);
  }
  const times = await get("metrics/get-history", { run_id: info.run_id, metric_key: "step_time" });
  expect(times.metrics.map(({ step }) => step)).toEqual([1, 2, 3, 4]);
});

it("goes on with the W&B run that a file of format 1 names", async () => {
  useRealClients();
  const output_dir = await scratchFolder();
  cpSync(fixture("formats/trackers-v1"), output_dir, { recursive: true });
  const { id } = readJson(output_dir, "wandb_run.json");
  await (await pretendRun({ report_to: "wandb", output_dir }, { firstStep: 1 })).close();
  expect(await heldBy("wandb", join(output_dir, "wandb"))).toMatchObject([{ run: { id } }]);
});

it("says how to log in to W&B", async () => {
  useRealClients();
  setEnvironment({ WANDB_MODE: "online" });
  const { notices, close } = await pretendRun({ report_to: "wandb" });
  await close();
  expect(notices).toEqual([expect.stringContaining("Nothing is reported to W&B: run `wandb login`")]);
});

it("leaves no process of W&B behind when the run is killed while the client waits for its server", async () => {
  useRealClients();
  const { server, address } = await serve(() => {});
  setEnvironment({ WANDB_MODE: "online", WANDB_BASE_URL: address, WANDB_API_KEY: "0".repeat(40) });
  const program = join(process.env.HOME, "run.mjs");
  const tracker = new URL("../../dist/lib/runs/trackers/wandb.js", import.meta.url);
  await writeFile(
    program,
    `import { WandbTracker } from "${tracker}";
    const config = { output_dir: process.env.HOME, project: "sums", wandb_entity: null, run_name: null };
    await new WandbTracker({ config, env: process.env }).connect({ firstStep: 0, settings: {} });`,
  );
  const child = spawn(process.execPath, [program]);
  onTestFinished(() => void child.kill("SIGKILL"));
  await once(server, "request");
  const family = childrenOf(child.pid).flatMap((pid) => [pid, ...childrenOf(pid)]);
  expect(family.length).toBeGreaterThanOrEqual(2);
  child.kill("SIGKILL");
  await vi.waitFor(() => expect(family.filter(isRunning)).toEqual([]), { timeout: 15_000 });
});
