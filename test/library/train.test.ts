// train() as a host sees it, on one process and on two.
import { existsSync } from "node:fs";
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { train } from "../../lib/index.js";
import { readJson } from "../support/models.js";
import { residue, run, SMALL_RUN } from "../support/runs.js";
import { scratchFolder } from "../support/scratch.js";

async function fromFiles(options) {
  const reward = join(await scratchFolder(), "residue.js");
  await writeFile(reward, `export default ${residue}`);
  return run({ reward, threads: 1, per_device_train_batch_size: 8 / options.processes, ...options });
}

describe.for([1, 2])("on %i processes", (processes) => {
  it("tells of its progress, stops when it is aborted, and goes on to the result", async () => {
    const [output_dir, stop, events] = [await scratchFolder(), new AbortController(), []];
    const options = {
      processes,
      output_dir,
      max_steps: 400,
      eval_data: SMALL_RUN.data,
      max_eval_rows: 2,
      lr_scheduler_type: "constant",
    };
    const onProgress = ({ type }) => type === "step" && stop.abort(new Error("enough"));
    await expect(fromFiles({ ...options, signal: stop.signal, onProgress })).rejects.toThrow("enough");

    const saved = Array.from({ length: 400 }, (_, step) => step).find((step) =>
      existsSync(join(output_dir, `checkpoint-${step}`)),
    );
    const again = { max_steps: saved + 1, resume_from_checkpoint: true, onProgress: (event) => events.push(event) };
    const { result, notices, metrics } = await fromFiles({ ...options, ...again });
    expect(events).toMatchObject([
      { type: "start", step: saved, totalSteps: saved + 1 },
      { type: "step", step: saved + 1, metrics: { reward: metrics().at(-1).reward } },
      { type: "evaluation", step: saved + 1, metrics: { eval_reward: metrics().at(-1).eval_reward } },
      { type: "checkpoint", folder: join(output_dir, `checkpoint-${saved + 1}`) },
    ]);
    expect(result).toMatchObject({
      outputDir: output_dir,
      step: saved + 1,
      metrics: { reward: metrics().at(-1).reward },
    });
    expect(notices).toContainEqual(expect.stringContaining("evaluated only at the start and at the end"));
  });

  it("names metrics alike in events, the result and the file, and returns them again once finished", async () => {
    const heard = {};
    const options = { processes, max_steps: 1, eval_data: SMALL_RUN.data, max_eval_rows: 2 };
    const onProgress = (event) => Object.assign(heard, event.metrics);
    const { result, metrics, folder } = await fromFiles({ ...options, onProgress });
    const line = metrics().at(-1);
    expect(line).toMatchObject({ reward: expect.any(Number), eval_reward: expect.any(Number) });
    // JSON writes NaN as null.
    expect(JSON.parse(JSON.stringify(result.metrics))).toEqual(line);
    expect(line).toMatchObject(JSON.parse(JSON.stringify(heard)));
    expect(Object.keys(line).filter((name) => !(name in heard))).toEqual(["step"]);

    const again = await fromFiles({ ...options, output_dir: folder, resume_from_checkpoint: true });
    expect(again.notices).toContainEqual(expect.stringContaining("has already finished"));
    expect(again.result).toEqual(result);
  });

  it("rejects with a coded error that names the cause", async () => {
    const error = { code: "BAD_DATA", message: expect.stringContaining("absent") };
    await expect(fromFiles({ processes, prompt_column: "absent" })).rejects.toMatchObject(error);
  });
});

it.for([() => expect.fail("mine"), async () => expect.fail("mine")])(
  "saves before it rejects with a listener's error",
  async (fail) => {
    const output_dir = await scratchFolder();
    await expect(run({ output_dir, onProgress: ({ type }) => type === "step" && fail() })).rejects.toThrow("mine");
    expect(existsSync(join(output_dir, "checkpoint-1"))).toBe(true);
  },
);

it("reads config files, where a later file and then the call's own options win", async () => {
  const folder = await scratchFolder();
  const config = [join(folder, "first.json"), join(folder, "second.yaml")];
  await writeFile(config[0], JSON.stringify({ ...SMALL_RUN, seed: 1, temperature: 0.5 }));
  await writeFile(config[1], "seed: 2\nmax_steps: 2\n");
  const { outputDir, step } = await train({ config, reward: residue, maxSteps: 1, outputDir: join(folder, "run") });
  expect(step).toBe(1);
  expect(readJson(outputDir, "run_config.json")).toMatchObject({ temperature: 0.5, seed: 2, max_steps: 1 });
});

const ADD = { name: "add", run: ({ a, b }) => a + b };

it.for([
  [{ processes: 2 }, /reward must be a file/],
  [{ processes: 2, reward: "length", data: [{ prompt: "a" }] }, /data must be a file/],
  [{ processes: 2, reward: "length", tools: [ADD] }, /tools must be in a file/],
  [{ tools: [ADD], environment: "examples/environments/guess.js" }, /tools and environment cannot both be given/],
  [{ tools: [] }, /The tools option cannot be used: it is empty/],
  [{ tools: [{ name: "add" }] }, /it has no run function in the tool add/],
  [{ config: 3 }, /config must be the path of a file/],
  [{ config: "absent.yaml" }, /absent.yaml/],
  [{ signal: true }, /signal must be an AbortSignal/],
  [{ onProgress: "log" }, /onProgress must be a function/],
])("refuses %o", ([options, message]) =>
  expect(run(options)).rejects.toMatchObject({ code: "BAD_OPTION", message: expect.stringMatching(message) }),
);

it("gives a code to the failure of a stream of rows, and does nothing once aborted", async () => {
  async function* data() {
    yield { prompt: "a" };
    throw new Error("the queue is down");
  }
  await expect(run({ data: data() })).rejects.toMatchObject({
    name: "CohortError",
    message: expect.stringContaining("queue is down"),
  });
  await expect(train({ signal: AbortSignal.abort("early") })).rejects.toBe("early");
});
