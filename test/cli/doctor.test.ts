import { readFileSync } from "node:fs";
import { afterEach, expect, it, vi } from "vitest";
import { loadAddon } from "../../bindings/load.js";
import { parseArguments } from "../../lib/cli/arguments.js";
import { runDoctor } from "../../lib/cli/doctor.js";
import { packageRoot } from "../../lib/common/files.js";
import { resolveModel } from "../../lib/models/hub/resolve.js";
import { resolveConfig } from "../../lib/trainer/config.js";
import { modelId, startHub } from "../models/hub/mock-hub.js";
import { fixture } from "../support/models.js";
import { command } from "../support/runs.js";
import { scratchFolder } from "../support/scratch.js";

vi.mock("../../bindings/load.js", { spy: true });
afterEach(() => {
  vi.mocked(loadAddon).mockReset();
  vi.unstubAllEnvs();
});

const SEVEN_B = ["--model", fixture("shapes/qwen2.5-7b")];
const EIGHT_GPUS = ["--gpus", "8", "--gpu-memory", "80"];

async function doctor(...args: string[]) {
  const { layers, doctor: flags } = await parseArguments(["doctor", ...args]);
  let text = "";
  const status = await runDoctor(layers, flags, (printed) => {
    text += `${printed}\n`;
  });
  return { status, text };
}
const report = async (...args: string[]) => JSON.parse((await doctor("--json", ...args)).text);

it("shows libtorch, the devices and the self-checks, with no options", async () => {
  const { status, stdout } = await command(["doctor"]);
  expect(stdout).toMatch(/libtorch: 2\.\d+.*cpu: .*self-check: cpu, float32: ([1-9]\d*) of \1 kernels passed/s);
  expect(status).toBe(0);
});

it("shows memory by part for GPUs that are only described", async () => {
  const { status, text } = await doctor(...SEVEN_B, ...EIGHT_GPUS, "--zero-stage", "2", "--offload");
  expect(text).toMatch(
    /8 trainers on cuda, bfloat16, 80.0 GiB each.*weights +14.2 GiB.*margin +2.0 GiB.*host: moments +7.1 GiB.*It fits/s,
  );
  expect(status).toBe(0);
});

it("says when the only plan that fits is a slow one", async () => {
  const { status, text } = await doctor(...SEVEN_B, "--gpus", "8", "--gpu-memory", "28");
  expect(text).toMatch(/note: Memory is short, so this plan is slow: it samples from shards.*faster with --offload/);
  expect(status).toBe(0);
});

it("says what would make a run fit", async () => {
  const { status, text } = await doctor(...SEVEN_B, "--gpus", "1", "--gpu-memory", "80");
  expect(text).toContain("It would fit with --offload");
  expect(status).toBe(2);
});

it("plans for this machine, with the longest prompt in the rows", async () => {
  const { run } = await report("--model", fixture("trl/model"), "--data", fixture("trl/rows.jsonl"), "--device", "cpu");
  expect(run).toMatchObject({ fits: true, hardware: { device: "cpu" }, prompt: { tokens: "Name a colour:".length } });
});

it("fetches only config.json of a hub model, and leaves no snapshot that looks whole", async () => {
  const config = readFileSync(fixture("shapes/qwen2.5-7b/config.json"), "utf8");
  const hub = await startHub({ "config.json": config, "tokenizer.json": "{}", "model.safetensors": "weights" });
  const env = { HF_ENDPOINT: hub.url, HF_HOME: await scratchFolder(), HF_HUB_CACHE: await scratchFolder() };
  for (const [name, value] of Object.entries({ ...env, HF_HUB_OFFLINE: "0", HF_TOKEN: "", no_proxy: "127.0.0.1" })) {
    vi.stubEnv(name, value);
  }
  expect((await report("--model", modelId, ...EIGHT_GPUS)).run.model.parameters).toBe(7_615_616_512);
  expect(Object.keys(hub.files).filter((path) => hub.downloads(path).length > 0)).toEqual(["config.json"]);
  await expect(resolveModel(modelId, { env: { ...env, HF_HUB_OFFLINE: "1" } })).rejects.toThrow("not complete");
});

it("says why the engine does not load, and plans nothing", async () => {
  vi.mocked(loadAddon).mockImplementation(() => {
    throw new Error("libtorch_cpu.so: cannot open shared object file");
  });
  const { status, text } = await doctor(...SEVEN_B, ...EIGHT_GPUS);
  expect(text).toMatch(/problem: .*libtorch_cpu\.so.*npm run setup/);
  expect(text).not.toContain("Estimated memory");
  expect(status).toBe(1);
});

it("names a kernel that fails its check", async () => {
  const { describeDevices } = loadAddon(packageRoot);
  const checkKernels = async () => [{ kernel: "attend", passed: false, detail: "error 0.5" }];
  vi.mocked(loadAddon).mockReturnValue({ describeDevices, checkKernels });
  expect(await doctor()).toEqual({ status: 1, text: expect.stringContaining("failed: attend: error 0.5") });
});

it.each([
  [["--gpus", "0"], "--gpus (command line): expected a whole number"],
  [["--gpu-memry", "80"], "did you mean --gpu-memory?"],
  [EIGHT_GPUS, "need a --model"],
  [[...SEVEN_B, ...EIGHT_GPUS, "--sampler-processes", "8"], "must be below --gpus 8"],
])("refuses %j", async (args, message) => {
  await expect(doctor(...args)).rejects.toThrow(message);
});

it("keeps its flags from the other commands", async () => {
  const { layers } = await parseArguments(["--gpus", "8"]);
  expect(() => resolveConfig("train", layers)).toThrow("unknown option --gpus");
});
