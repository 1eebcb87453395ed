// What the library leaves alone, each seen in a process of its own.
import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, it, onTestFinished } from "vitest";
import { randomModel } from "../../bench/shared/runs.js";
import { loadPolicy } from "../../lib/index.js";
import { SMALL_RUN } from "../support/runs.js";
import { scratchFolder } from "../support/scratch.js";

const MODEL = JSON.stringify(SMALL_RUN.model);

/** Gives the JSON that the program prints, which has to be all that is printed. */
async function inHost(program, ...flags) {
  const { stdout, stderr } = await promisify(execFile)(process.execPath, [
    ...flags,
    "--input-type=module",
    "-e",
    program,
  ]);
  expect(stderr).toBe("");
  return JSON.parse(stdout);
}

it("prints nothing, and adds no global and no listener to the process", async () => {
  const options = {
    ...SMALL_RUN,
    threads: 1,
    max_steps: 1,
    reward: "examples/rewards/word-limit.js",
    output_dir: await scratchFolder(),
  };
  const added = await inHost(`
    import { createServer } from "node:http";
    const hub = createServer((_, response) => response.writeHead(404).end()).listen(0, "127.0.0.1");
    await new Promise((resolve) => hub.once("listening", resolve));
    Object.assign(process.env, { HF_HUB_OFFLINE: "0", HF_ENDPOINT: "http://127.0.0.1:" + hub.address().port, HF_HUB_CACHE: ${JSON.stringify(await scratchFolder())}, NO_PROXY: "*", no_proxy: "*" });
    const names = () => [...Reflect.ownKeys(globalThis), ...process.eventNames().map((name) => String(name) + process.listenerCount(name))].map(String);
    const before = new Set(names());
    const { loadPolicy, train } = await import("cohort-rl");
    await train(${JSON.stringify(options)});
    const { code } = await loadPolicy("no/model").catch((error) => error);
    await (await loadPolicy(${MODEL})).sample(["a"], { maxTokens: 2 });
    hub.close();
    // Node makes its own dispatcher at the first use of fetch. The undici package's must not take its place.
    const dispatcher = Symbol.for("undici.globalDispatcher.1");
    const added = names().filter((name) => !before.has(name) && name !== String(dispatcher));
    const installed = globalThis[dispatcher];
    const isTakenOver = installed instanceof (await import("undici")).Dispatcher;
    console.log(JSON.stringify([code, isTakenOver, ...added]));`);
  expect(added).toEqual(["BAD_MODEL", false]);
});

it("keeps policies apart, in threads too, and outlives a thread that is ended at work", async () => {
  const work = `
    const { loadPolicy } = await import(library);
    const policy = await loadPolicy(${MODEL}, { threads: 1 });
    for (let step = 0; step < 20; step++) {
      await policy.forwardBackward([{ prompt: "a", tokens: [token], advantage: 1 }]);
      await policy.step({ learningRate: 0.01 });
    }
    const [[{ tokens }]] = await policy.sample(["a"], { maxTokens: 1, temperature: 0 });`;
  const answers = await inHost(`
    import { once } from "node:events";
    import { Worker } from "node:worker_threads";
    const library = import.meta.resolve("cohort-rl");
    const here = async (token) => { ${work} return tokens[0]; };
    async function inThread(token) {
      const code = \`(async () => {
        const { parentPort, workerData: { library, token } } = require("node:worker_threads"); ${work}
        policy.sample(["a"], { n: 9999, onToken: () => parentPort.postMessage(tokens[0]) });
      })()\`;
      const worker = new Worker(code, { eval: true, workerData: { library, token }, execArgv: [] });
      const [answer] = await once(worker, "message");
      await worker.terminate();
      return answer;
    }
    const first = await Promise.all([inThread(7), inThread(8)]);
    console.log(JSON.stringify([...first, ...(await Promise.all([here(3), here(4), inThread(5)])), await here(6)]));`);
  expect(answers).toEqual([7, 8, 3, 4, 5, 6]);
});

it("has the same memory after 100 loads and closes as after 20", async () => {
  const { resident, threads } = await inHost(
    `import { readdirSync } from "node:fs";
    import { loadPolicy } from "cohort-rl";
    const [resident, threads] = [[], []];
    for (let cycle = 1; cycle <= 100; cycle++) {
      const policy = await loadPolicy(${MODEL}, { threads: 2 });
      await policy.forwardBackward([{ prompt: "a", tokens: Array(600).fill(1), advantage: 1 }]);
      await policy.step({ learningRate: 0.1 });
      await policy.sample(["a"], { n: 8, maxTokens: 2 });
      await policy[Symbol.asyncDispose]();
      if (cycle % 80 !== 20) continue;
      gc();
      await new Promise((resolve) => setTimeout(resolve, 100));
      resident.push(process.memoryUsage.rss() / 2 ** 20);
      threads.push(readdirSync("/proc/self/task").length);
    }
    console.log(JSON.stringify({ resident, threads }));`,
    "--expose-gc",
    "--max-semi-space-size=1",
  );
  expect(resident[1] - resident[0]).toBeLessThan(16);
  expect(threads[1]).toBeLessThanOrEqual(threads[0]);
});

it.for(["float32", "bfloat16"])("keeps little for each new length of pass in %s", async (dtype) => {
  const model = await randomModel(await scratchFolder(), {
    vocab_size: 256,
    hidden_size: 128,
    intermediate_size: 384,
    num_hidden_layers: 1,
    num_attention_heads: 2,
  });
  const { grown, left, variables } = await inHost(
    `import { loadPolicy } from "cohort-rl";
    const resident = () => (gc(), process.memoryUsage.rss() / 2 ** 20);
    process.env.COHORT_PRODUCTS = "onednn";
    const before = new Set(Object.keys(process.env));
    const policy = await loadPolicy(${JSON.stringify(model)}, { device: "cpu", dtype: "${dtype}", threads: 1 });
    const opened = resident();
    for (let length = 260; length < 320; length++)
      await policy.forwardBackward([{ prompt: "w1", tokens: Array(length).fill(1), advantage: 1 }]);
    const [grown, variables] = [resident() - opened, Object.keys(process.env).filter((name) => !before.has(name))];
    await policy.close();
    console.log(JSON.stringify({ grown, left: resident() - opened, variables }));`,
    "--expose-gc",
  );
  // With oneDNN's default caches, both are over 300 MiB.
  expect(grown).toBeLessThan(120);
  expect(left).toBeLessThan(60);
  expect(variables).toEqual([]);
});

it("examples/service.js streams answers, learns from feedback, refuses bad requests, and saves", async () => {
  const folder = join(await scratchFolder(), "saved");
  const service = spawn(process.execPath, ["examples/service.js", SMALL_RUN.model, "0", folder], {
    stdio: ["ignore", "pipe", "inherit"],
  });
  onTestFinished(() => void service.kill("SIGKILL"));
  const [address] = /http:\S+/.exec(String(await once(service.stdout, "data")));
  async function post(path, body, headers = { "content-type": "application/json" }) {
    const response = await fetch(address + path, { method: "POST", headers, body: JSON.stringify(body) });
    return {
      status: response.status,
      lines: (await response.text())
        .trim()
        .split("\n")
        .map((line) => JSON.parse(line)),
    };
  }

  const long = (await post("/answers", { prompt: "Hello", maxTokens: 20 })).lines;
  expect(
    long
      .slice(0, -1)
      .map(({ text }) => text)
      .join(""),
  ).toBe(long.at(-1).answer);
  const isLetter = (text) => /^[a-z]$/.test(text);
  for (let round = 0; round < 4; round++) {
    const answers = await Promise.all(
      Array.from({ length: 16 }, () => post("/answers", { prompt: "Q", maxTokens: 1 })),
    );
    for (const { id, answer } of answers.map(({ lines }) => lines.at(-1)))
      expect((await post("/feedback", { id, reward: Number(isLetter(answer)) })).status).toBe(200);
  }
  const refused = [
    post("/answers", { prompt: 5 }),
    post("/answers", { prompt: "a" }, {}),
    post("/feedback", { id: "none", reward: 1 }),
    post("/feedback", { id: long.at(-1).id, reward: "good" }),
  ];
  expect((await Promise.all(refused)).map(({ status }) => status)).toEqual([400, 415, 404, 400]);
  await expect.poll(async () => (await (await fetch(`${address}/status`)).json()).updates, { timeout: 30_000 }).toBe(4);

  service.kill("SIGTERM");
  expect((await once(service, "close"))[0]).toBe(0);
  expect(existsSync(join(folder, "model.safetensors"))).toBe(true);
  async function chanceOfLetter(model) {
    await using policy = await loadPolicy(model);
    const letters = [..."abcdefghijklmnopqrstuvwxyz"].map((letter) => ({
      prompt: "Q",
      tokens: [letter.charCodeAt(0) - 33],
    }));
    return (await policy.logprobs(letters)).reduce((total, [logprob]) => total + Math.exp(logprob), 0);
  }
  expect(await chanceOfLetter(folder)).toBeGreaterThan(await chanceOfLetter(SMALL_RUN.model));
});
