// `cohort serve` and `cohort chat`, on real models.
import { readFileSync } from "node:fs";
import OpenAI from "openai";
import { expect, it, vi } from "vitest";
import { printable } from "../../lib/common/format.js";
import { loadPolicy } from "../../lib/index.js";
import { DEVICE } from "../support/device.js";
import { fixture } from "../support/models.js";
import { command, run, startCommand } from "../support/runs.js";

const HARDWARE = ["--device", DEVICE, "--dtype", "float32"];
const user = (content) => ({ role: "user", content });

async function serving(args, env = {}) {
  const started = startCommand(["serve", "--port", "0", ...HARDWARE, ...args], env);
  const baseURL = await vi.waitUntil(() => /http:\S+/.exec(started.output.stdout)?.[0], { timeout: 60_000 });
  return {
    ...started,
    baseURL,
    client: new OpenAI({ baseURL, apiKey: env.COHORT_API_KEY ?? "unused", maxRetries: 0 }),
  };
}

async function greedy(model, prompt, maxTokens) {
  await using policy = await loadPolicy(model, { device: DEVICE, dtype: "float32" });
  return (await policy.sample([prompt], { temperature: 0, maxTokens }))[0][0].text.trim();
}

it("serves and chats with an adapter as its run prompted it", async () => {
  const system = { role: "system", content: "Be brief." };
  const { folder } = await run({
    model: fixture("sft/model"),
    lora_r: 4,
    system_prompt: system.content,
    learning_rate: 0.05,
  });
  const wanted = await greedy(folder, [system, user("Hello")], 12);

  const key = "a-key-for-this-test-only";
  const server = await serving(["--model", folder, "--served-model-name", "mine"], { COHORT_API_KEY: key });
  const body = { model: "mine", input: "Hello", temperature: 0 };
  const all = await Promise.all(Array.from({ length: 40 }, () => server.client.responses.stream(body).finalResponse()));
  expect(new Set(all.map(({ output }) => output.at(-1).content[0].text))).toEqual(new Set([wanted]));
  expect((await fetch(`${server.baseURL}/models`)).status).toBe(401);
  server.child.kill("SIGTERM");
  const { status, stdout, stderr } = await server.ended;
  expect([status, (stdout + stderr).includes(key)]).toEqual([0, false]);
  expect(stderr).toContain('system_prompt "Be brief."');

  const second = await greedy(
    folder,
    [system, user("Hello"), { role: "assistant", content: wanted }, user("More")],
    12,
  );
  const chat = startCommand(["chat", "--model", folder, "--temperature", "0", ...HARDWARE]);
  chat.child.stdin.end("Hello\nMore\n/clear\nHello\n");
  expect(await chat.ended).toMatchObject({ status: 0, stdout: printable(`${wanted}\n${second}\n${wanted}\n`) });
});

it("gives plain prompts to a model that was trained on them", async () => {
  const { folder } = await run({ model: fixture("sft/model"), max_steps: 1 });
  const { client, output } = await serving(["--model", folder, "--temperature", "0"]);
  const ask = (...messages) => client.chat.completions.create({ model: folder, messages });
  expect((await ask(user("Hello"))).choices[0].message.content).toBe(await greedy(folder, "Hello", 12));
  await expect(ask(user("One"), user("Two"))).rejects.toThrow("without a chat template");
  expect(output.stderr).toContain("trained on plain prompts");
});

it("shows a picture to a vision model", async () => {
  const [model, image] = [fixture("vision/qwen3_vl"), fixture("vision/small.png")];
  const { client } = await serving(["--model", model, "--served-model-name", "m"]);
  const ask = (data) => {
    const content = [
      { type: "input_image", image_url: `data:image/png;base64,${data}` },
      { type: "input_text", text: "What?" },
    ];
    return client.responses.create({ model: "m", input: [user(content)], temperature: 0, max_output_tokens: 8 });
  };
  const wanted = await greedy(
    model,
    [
      user([
        { type: "image", image },
        { type: "text", text: "What?" },
      ]),
    ],
    8,
  );
  expect((await ask(readFileSync(image, "base64"))).output_text).toBe(wanted);
  await expect(ask("AAAA")).rejects.toMatchObject({ status: 400 });
});

it.for([
  [["serve"], "missing --model"],
  [["serve", "--model", "missing", "--host", "0.0.0.0"], "needs a key"],
  [["chat", "--model", "missing", "--beta", "1"], "unknown option --beta"],
  [["chat", "--model", "missing", "--no-chat", "--system-prompt", "S"], "needs the chat template"],
])("refuses %j", async ([args, message]) => {
  expect(await command(args, { COHORT_API_KEY: "" })).toMatchObject({
    status: 2,
    stderr: expect.stringContaining(message),
  });
});
