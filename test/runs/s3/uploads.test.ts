// Runs with --s3-save-path against SeaweedFS. One file, since the server takes seconds to start.
import { execFile } from "node:child_process";
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import { describe, expect, it, vi } from "vitest";
import { defer } from "../../../lib/common/deferred.js";
import { packageRoot } from "../../../lib/common/files.js";
import { writeRandomModel } from "../../../lib/models/random-model.js";
import { Uploader } from "../../../lib/runs/s3/uploader.js";
import { fixture, readJson, readLines } from "../../support/models.js";
import { command, flagsOf, residue, resultsIn, run, SMALL_RUN, startCommand } from "../../support/runs.js";
import { scratchFolder } from "../../support/scratch.js";
import { checkpointsIn, scripted } from "../../trainer/scripted.js";
import { KEYS, READER, useSeaweed } from "./seaweed.js";

const server = useSeaweed();

const BASE = { threads: 1, save_steps: 1, lr_scheduler_type: "constant" };
const upload = (options = {}) => run({ ...BASE, s3_save_path: server.path, ...options });
const resume = (options = {}) => upload({ resume_from_checkpoint: true, ...options });
const refused = (code, message) => ({ code, message: expect.stringMatching(message) });
const stepsOf = ({ metrics }) => metrics().map(({ step }) => step);
const until = (check) => vi.waitFor(check, { timeout: 60_000, interval: 20 });
const untilThere = (...path) => until(() => expect(existsSync(join(...path))).toBe(true));
const writes = () => server.requests.filter((line) => /^(PUT|DELETE) /.test(line) && !line.includes("uploadId"));

async function expectMirrored(folder) {
  const local = readdirSync(folder, { recursive: true, withFileTypes: true })
    .filter((entry) => entry.isFile())
    .map((entry) => join(entry.parentPath, entry.name).slice(folder.length + 1))
    .filter((name) => !/^(\.s3\/|superseded-)/.test(name));
  expect(local.length).toBeGreaterThan(5);
  for (const name of local) expect((await server.get(name)).equals(readFileSync(join(folder, name))), name).toBe(true);
  return local;
}

async function rewardFile(body = `export default ${residue}`) {
  const file = join(await scratchFolder(), "residue.js");
  await writeFile(file, body);
  return file;
}

describe("uploading", () => {
  it("mirrors the folder, and an empty machine goes on to the same weights and logs", async () => {
    const first = await upload({ max_steps: 2 });
    expect(first.notices).toEqual([]);
    expect((await server.names()).sort()).toEqual(
      [...(await expectMirrored(first.folder)), "cohort_manifest.json"].sort(),
    );
    expect(await server.wholeCheckpoints()).toEqual(["checkpoint-1", "checkpoint-2"]);
    expect(await server.unfinishedUploads()).toEqual([]);
    for (const name of ["run_config.json", "cohort_manifest.json"])
      expect(String(await server.get(name))).not.toContain("made-up");

    const [second, straight] = [await resume({ max_steps: 4 }), await run({ ...BASE, max_steps: 4 })];
    expect(second.notices[0]).toContain("Fetched checkpoint-2 and the run's files");
    expect(second.weights().equals(straight.weights())).toBe(true);
    expect(second.completions()).toEqual(straight.completions());
    expect(stepsOf(second)).toEqual([1, 2, 3, 4]);
    await expectMirrored(second.folder);

    // The first machine is now behind.
    const again = await resume({ max_steps: 4, output_dir: first.folder });
    expect(again.notices.join()).toMatch(/is ahead of .* moved to .*superseded-.*has already finished, at step 4/);
    expect(again.weights().equals(straight.weights())).toBe(true);
  });

  it("keeps the best checkpoint past the limit, and an empty machine ends with it", async () => {
    const [values, best] = [[0, 5, 1, 2, 3, 4], { load_best_model_at_end: true, save_total_limit: 1 }];
    const first = await upload({ ...scripted(values), ...best, max_steps: 3 });
    expect(await server.wholeCheckpoints()).toEqual(["checkpoint-1", "checkpoint-3"]);
    const second = await resume({ ...scripted(values), ...best });
    expect(second.notices[0]).toContain("Fetched checkpoint-3 and checkpoint-1 and the run's files");
    expect(second.weights().equals(first.weights())).toBe(true);
    for (const kept of [checkpointsIn(second.folder), await server.wholeCheckpoints()])
      expect(kept).toEqual(["checkpoint-1", "checkpoint-5"]);
  });

  it("never marks a checkpoint whose server is killed between two parts, trains on, and catches up", async () => {
    const model = await scratchFolder();
    const words = Array.from({ length: 200 }, (_, index) => `w${index}`);
    const shape = { hidden_size: 128, intermediate_size: 3000, num_hidden_layers: 2, vocab_size: words.length + 1 };
    await writeRandomModel(model, { ...readJson(fixture("sft/model/config.json")), ...shape, eos_token_id: 1 }, words);
    const [output_dir, killed] = [await scratchFolder(), defer()];
    let isKilled = false;
    server.intercept = async (line) => {
      if (isKilled || !/checkpoint-1\/model.safetensors.*partNumber=2/.test(line)) return;
      isKilled = true;
      const { checkpoints } = await server.manifest();
      await server.kill();
      killed.resolve(checkpoints);
    };
    let calls = 0;
    const reward = async (input) => {
      if (++calls > 8) await killed.promise;
      return residue(input);
    };
    const options = {
      model,
      data: [{ prompt: "w3 w4" }, { prompt: "w5" }],
      max_steps: 2,
      max_completion_length: 3,
      reward,
    };
    const notices = [];
    const running = upload({ ...options, output_dir, onNotice: (text) => notices.push(text) });
    expect(await killed.promise).toMatchObject({ "checkpoint-1": { whole: false } });
    await untilThere(output_dir, "finished.json");

    await until(() => expect(notices).toHaveLength(1));

    const looked = defer();
    server.intercept = () => looked.promise;
    await server.start();
    expect(await server.wholeCheckpoints()).toEqual([]);
    expect(await server.names()).not.toContain("checkpoint-1/model.safetensors");
    looked.resolve();
    await running;
    expect(notices).toEqual([
      expect.stringMatching(/Uploading to .* failed .* tried again/),
      expect.stringContaining("caught up"),
    ]);
    expect(await server.wholeCheckpoints()).toEqual(["checkpoint-1", "checkpoint-2"]);
    expect(await server.unfinishedUploads()).toEqual([]);
    await expectMirrored(output_dir);
  });

  it("finishes a checkpoint that save_total_limit removes, then deletes only its own objects", async () => {
    await server.put("notes.txt", "mine");
    await server.put("checkpoint-1/notes.txt", "mine too");
    const output_dir = await scratchFolder();
    const held = defer();
    let wasWhole = false;
    server.intercept = async (line) => {
      if (/^PUT .*checkpoint-1\//.test(line)) {
        held.resolve();
        await untilThere(output_dir, "finished.json");
      } else if (/^PUT .*checkpoint-3\//.test(line))
        wasWhole ||= (await server.wholeCheckpoints())[0] === "checkpoint-1";
    };
    let calls = 0;
    const reward = async (input) => (++calls > 8 ? held.promise.then(() => residue(input)) : residue(input));
    expect((await upload({ output_dir, save_total_limit: 1, reward })).notices).toEqual([]);
    expect(wasWhole).toBe(true);
    expect(Object.keys((await server.manifest()).checkpoints)).toEqual(["checkpoint-3"]);
    const others = ["cohort_manifest.json", "notes.txt", "checkpoint-1/notes.txt"];
    expect((await server.names()).sort()).toEqual([...(await expectMirrored(output_dir)), ...others].sort());
    expect(readdirSync(join(output_dir, ".s3"))).toEqual(["run.json"]);
  });

  it("keeps old checkpoints, saying so once, where it may not delete", async () => {
    await upload({ max_steps: 2 });
    server.intercept = (line) => (line.startsWith("DELETE") ? 403 : undefined);
    const { notices } = await resume({ max_steps: 4, save_total_limit: 1 });
    expect(notices.filter((text) => text.includes("Old checkpoints stay"))).toHaveLength(1);
    expect(await server.wholeCheckpoints()).toContain("checkpoint-4");
  });

  it("exits with 1 if the model cannot be uploaded, and a resume uploads only what is lacking", async () => {
    const [output_dir, reward] = [await scratchFolder(), await rewardFile()];
    const args = flagsOf({ ...SMALL_RUN, ...BASE, reward, output_dir, s3_save_path: server.path });
    server.intercept = (line) => (/^PUT .*run \d+\/model.safetensors/.test(line) ? 503 : undefined);
    const { status, stderr } = await command(args, { COHORT_S3_WAIT: "0.5" });
    expect(status).toBe(1);
    expect(stderr).toMatch(/error: Not all of .* has reached --s3-save-path .*HTTP 503.*--resume-from-checkpoint/);
    expect(await server.names()).not.toContain("finished.json");

    [server.intercept, server.requests] = [undefined, []];
    expect((await resume({ output_dir, reward })).notices.at(-1)).toContain("already finished");
    expect(writes().filter((line) => line.includes("run_config.json"))).toEqual([]);
    await expectMirrored(output_dir);
    server.requests = [];
    expect((await resume({ reward })).weights().equals(resultsIn(output_dir).weights())).toBe(true);
    expect(writes()).toEqual([]);
  });

  it("uploads the checkpoint of a Ctrl-C from two processes, which then resume on an empty machine", async () => {
    const options = { ...SMALL_RUN, ...BASE, save_steps: 1000, processes: 2, per_device_train_batch_size: 4 };
    const args = flagsOf({ ...options, max_steps: [], reward: await rewardFile(), s3_save_path: server.path });
    const [first, second] = [await scratchFolder(), await scratchFolder()];
    const running = startCommand([...args, ...flagsOf({ output_dir: first, max_steps: 1000 })]);
    await untilThere(first, "metrics.jsonl");
    process.kill(-running.child.pid, "SIGINT");
    expect((await running.ended).status).toBe(130);
    const steps = readLines(first, "metrics.jsonl").length;
    expect(await server.wholeCheckpoints()).toEqual([`checkpoint-${steps}`]);

    const more = flagsOf({ output_dir: second, max_steps: steps + 1, resume_from_checkpoint: true });
    const { status, stdout, stderr } = await command([...args, ...more]);
    expect(status, stderr).toBe(0);
    expect(stdout).toContain(`saved the run in ${server.path}`);
    expect(readLines(second, "metrics.jsonl")).toHaveLength(steps + 1);
    await expectMirrored(second);
  });

  it("lets ranks that a broken reward stops wait for a slow upload of their checkpoint", async () => {
    const reward = await rewardFile("export default () => { throw new Error('broken'); }");
    const options = { ...SMALL_RUN, threads: 1, max_steps: 9, processes: 2, reward, output_dir: await scratchFolder() };
    server.intercept = (line) =>
      /^PUT .*state.msgpack/.test(line) && new Promise((resolve) => setTimeout(resolve, 2000));
    expect((await command(flagsOf({ ...options, s3_save_path: server.path }))).status).toBe(1);
    expect(await server.wholeCheckpoints()).toEqual(["checkpoint-3"]);
  });

  it("prints nothing and holds no handle as a library, also after giving up on a silent server", async () => {
    const options = {
      ...SMALL_RUN,
      ...BASE,
      max_steps: 1,
      s3_save_path: server.path,
      output_dir: await scratchFolder(),
    };
    const script = `const { train } = await import(${JSON.stringify(join(packageRoot, "dist/lib/index.js"))});
      await train({ ...${JSON.stringify(options)}, reward: () => 1 }).catch((error) => console.log(error.message));`;
    server.intercept = (line) => /^PUT .*state.msgpack/.test(line) && new Promise(() => {});
    const env = { ...process.env, COHORT_S3_WAIT: "0.5" };
    const { stdout, stderr } = await promisify(execFile)(process.execPath, ["--input-type=module", "-e", script], {
      env,
    });
    expect(stdout).toMatch(/^Not all of .*the server does not answer[^\n]*\n$/);
    expect(stderr).toBe("");
  });
});

describe("resuming", () => {
  it("passes over a checkpoint that is damaged in the bucket, and replaces it", async () => {
    const { weights } = await upload({ max_steps: 2 });
    const name = "checkpoint-2/model.safetensors";
    const { sha256, size } = (await server.manifest()).checkpoints["checkpoint-2"].files["model.safetensors"];
    const { files, ...manifest } = await server.manifest();
    delete files["finished.json"];
    await server.put("cohort_manifest.json", JSON.stringify({ ...manifest, files }));
    await server.put(name, Buffer.alloc(size), { Metadata: { "cohort-sha256": sha256 } });
    const { notices, folder } = await resume({ max_steps: 2 });
    expect(notices[0]).toMatch(/Passing over checkpoint-2 .*does not match its checksum/);
    expect((await server.get(name)).equals(weights())).toBe(true);
    await expectMirrored(folder);
  });

  it("refuses a damaged bucket, a name that leads out of the folder and a newer format, and writes nothing", async () => {
    await upload({ max_steps: 1 });
    const [manifest, parent] = [await server.manifest(), await scratchFolder()];
    const expectRefused = async (changes, message) => {
      await server.put("cohort_manifest.json", JSON.stringify({ ...manifest, ...changes }));
      await expect(resume({ output_dir: join(parent, "out") })).rejects.toMatchObject(
        refused("BAD_CHECKPOINT", message),
      );
      expect(readdirSync(parent, { recursive: true }).filter((name) => name !== "out")).toEqual([]);
    };
    const digest = manifest.files["run_config.json"];
    for (const name of ["../../../escaped", join(parent, "escaped"), "a\\..\\b", ".s3/run.json"]) {
      await expectRefused({ files: { [name]: digest } }, /cohort_manifest.json is damaged/);
      await expectRefused(
        { checkpoints: { "checkpoint-1": { whole: true, files: { [name]: digest } } } },
        /is damaged/,
      );
    }
    await expectRefused({ checkpoints: { "../checkpoint-1": { whole: true, files: {} } } }, /is damaged/);
    await expectRefused({ format_version: 2 }, /has format 2.*Upgrade Cohort/);
    await expectRefused({ files: { "absent.json": digest } }, /absent.json is missing/);
    await server.put("metrics.jsonl", "{}\n");
    await expectRefused({}, /metrics.jsonl does not match its checksum/);
    await server.put("checkpoint-1/config.json", "{}");
    await expectRefused({}, /checkpoint-1\/config.json does not match its checksum/);
  });

  it("goes back to a named checkpoint of the bucket, after which later ones no longer count", async () => {
    await upload({ max_steps: 3 });
    const output_dir = await scratchFolder();
    await upload({ output_dir, max_steps: 2, resume_from_checkpoint: join(output_dir, "checkpoint-1") });
    expect(await server.wholeCheckpoints()).toEqual(["checkpoint-1", "checkpoint-2"]);
    expect(JSON.parse(await server.get("finished.json")).step).toBe(2);
  });

  it("fetches checkpoints that were removed locally, and goes on from local ones during an outage", async () => {
    const { folder: output_dir } = await upload({ max_steps: 1 });
    await rm(join(output_dir, "checkpoint-1"), { recursive: true });
    expect((await resume({ output_dir, max_steps: 2 })).notices.join()).toContain("Fetched checkpoint-1");

    server.intercept = () => (existsSync(join(output_dir, "checkpoint-3")) ? undefined : 503);
    const third = await resume({ output_dir, max_steps: 3 });
    expect(third.notices[0]).toMatch(/Going on from .* without a look at/);
    expect(stepsOf(third)).toEqual([1, 2, 3]);
    await expectMirrored(output_dir);
  });

  it("takes in a run that began without a bucket", async () => {
    const { folder: output_dir } = await run({ ...BASE, max_steps: 2 });
    await resume({ output_dir, max_steps: 2 });
    expect(await server.wholeCheckpoints()).toEqual(["checkpoint-1", "checkpoint-2"]);
    await expectMirrored(output_dir);
  });

  it("resumes a bucket of format 1", async () => {
    const { checkpoints, files } = readJson(fixture("formats/s3-v1/cohort_manifest.json"));
    const saved = fixture("formats/v4-ppo");
    const names = [
      ...Object.keys(files),
      ...Object.keys(checkpoints["checkpoint-1"].files).map((f) => `checkpoint-1/${f}`),
    ];
    for (const name of names) await server.put(name, readFileSync(join(saved, name)));
    await server.put("cohort_manifest.json", readFileSync(fixture("formats/s3-v1/cohort_manifest.json")));
    const folder = await scratchFolder();
    await (await Uploader.open({ path: server.path, folder, resume: true, notice() {}, onTransfer() {} })).close();
    expect(names).toContain("checkpoint-1/state.msgpack");
    for (const name of names)
      expect(readFileSync(join(folder, name)).equals(readFileSync(join(saved, name)))).toBe(true);
    expect(existsSync(join(folder, "checkpoint-2"))).toBe(false);
  });
});

describe("refusing", () => {
  it("leaves another run's prefix as it is", async () => {
    await upload({ max_steps: 1 });
    const other = await run({ ...BASE, max_steps: 1 });
    server.requests = [];
    await expect(upload()).rejects.toMatchObject(refused("BAD_OPTION", /--s3-save-path .* holds a run already/));
    await expect(resume({ output_dir: other.folder })).rejects.toMatchObject(
      refused("BAD_OPTION", /holds another run/),
    );
    await expect(upload({ resume_from_checkpoint: join(other.folder, "checkpoint-1") })).rejects.toThrow(/not part of/);
    await expect(resume({ seed: 1 })).rejects.toThrow(/seed was 42 and is now 1/);
    expect(writes()).toEqual([]);
  });

  it("stops uploading once another machine has taken the run over", async () => {
    let calls = 0;
    const taken = defer();
    const reward = async (input) => (++calls > 8 ? taken.promise.then(() => residue(input)) : residue(input));
    const first = upload({ max_steps: 2, reward: Object.defineProperty(reward, "name", { value: "residue" }) });
    first.catch(() => {});
    await until(async () => expect(await server.wholeCheckpoints()).toEqual(["checkpoint-1"]));
    const second = await resume({ max_steps: 3 }).finally(taken.resolve);
    await expect(first).rejects.toMatchObject(refused("RUN_FAILED", /another run has written there/));
    await expectMirrored(second.folder);
  });

  it("overwrites no object of another program", async () => {
    await server.put("memory.json", "mine");
    await expect(upload({ max_steps: 1 })).rejects.toMatchObject(refused("RUN_FAILED", /would overwrite memory.json/));
    expect(String(await server.get("memory.json"))).toBe("mine");
    server.nextTest();
    await server.put("checkpoint-50/model.safetensors", "mine");
    await expect(resume()).rejects.toMatchObject(
      refused("BAD_OPTION", /holds checkpoint-50\/model.safetensors but no/),
    );
  });

  it.for([
    [{ AWS_SECRET_ACCESS_KEY: "made-up-wrong" }, /credentials were refused: HTTP 403 SignatureDoesNotMatch/],
    [
      { AWS_ACCESS_KEY_ID: READER.accessKey, AWS_SECRET_ACCESS_KEY: READER.secretKey },
      /refused: HTTP 403 AccessDenied/,
    ],
    [{ AWS_ACCESS_KEY_ID: undefined, AWS_SECRET_ACCESS_KEY: undefined }, /no credentials were found/],
    [{ COHORT_S3_WAIT: "soon" }, /COHORT_S3_WAIT: expected a number/],
  ])("refuses %j before it looks for the model", async ([variables, message]) => {
    for (const [name, value] of Object.entries(variables)) vi.stubEnv(name, value);
    const error = await upload({ model: "./absent" }).catch((error) => error);
    expect(error).toMatchObject(refused("BAD_OPTION", message));
    expect(error.message).not.toContain("made-up");
  });

  it("refuses a bucket that does not exist, and a server that is away", async () => {
    await expect(upload({ s3_save_path: "s3://absent/run" })).rejects.toThrow(/s3:\/\/absent\/run .*does not exist/);
    server.intercept = () => 503;
    await expect(upload()).rejects.toMatchObject(refused("BAD_OPTION", /cannot be used: the server answered HTTP 503/));
  });

  it("takes the endpoint and the keys from AWS's files, and a host name without one for each bucket", async () => {
    const file = join(await scratchFolder(), "config");
    const keys = `aws_access_key_id = ${KEYS.accessKey}\naws_secret_access_key = ${KEYS.secretKey}`;
    await writeFile(file, `[default]\nendpoint_url = http://localhost:${server.port}\n${keys}\n`);
    for (const name of ["AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]) vi.stubEnv(name, undefined);
    vi.stubEnv("AWS_CONFIG_FILE", file);
    await expectMirrored((await upload({ max_steps: 1 })).folder);
  });
});
