// `npm run bench:serve`: how many streams `cohort serve` holds at once, and its memory over many requests. Linux only.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { cpus } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { CohortError } from "../lib/common/errors.js";
import { packageRoot } from "../lib/common/files.js";
import { flagParser, runBenchmark, wholeNumber, writeResult } from "./shared/command.js";
import { flagsOf, randomChatModel, SMALL } from "./shared/runs.js";
import { formatTable } from "./shared/table.js";

/** So small that the server's own work and memory are what is measured. */
const TINY = { ...SMALL, hidden_size: 64, intermediate_size: 128, num_hidden_layers: 2 };
const [LONG_TOKENS, SHORT_TOKENS, READINGS] = [128, 8, 10];

interface Target {
  baseUrl: string;
  store: boolean;
}

/** Odd requests use Responses. No two have the same prompt, so the prefix cache fills too. */
async function stream(
  { baseUrl, store }: Target,
  index: number,
  tokens: number,
  onFirstToken = () => {},
): Promise<void> {
  const content = Array.from({ length: 40 }, (_, at) => `w${Math.floor(index / 2000 ** (at % 2)) % 2000}`).join(" ");
  const [path, fields, end] =
    index % 2 === 1
      ? ["responses", { input: content, max_output_tokens: tokens, store }, "response.incomplete"]
      : ["chat/completions", { messages: [{ role: "user", content }], max_tokens: tokens }, "[DONE]"];
  const body = JSON.stringify({ model: "m", stream: true, ...fields });
  const response = await fetch(`${baseUrl}/${path}`, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body,
  });
  // A stream's headers come with its first token.
  onFirstToken();
  const text = await response.text();
  if (!text.includes(end)) throw new CohortError("RUN_FAILED", `Request ${index} ended with: ${text.slice(-200)}`);
}

async function mostAtOnce(target: Target, streams: number): Promise<number> {
  let [open, most] = [0, 0];
  const noteOpened = () => {
    most = Math.max(most, ++open);
  };
  await Promise.all(
    Array.from({ length: streams }, (_, index) => stream(target, index, LONG_TOKENS, noteOpened).then(() => open--)),
  );
  return most;
}

const residentMiB = (pid: number | undefined) =>
  Math.round(Number(/VmRSS:\s*(\d+)/.exec(readFileSync(`/proc/${pid}/status`, "utf8"))?.[1]) / 1024);

await runBenchmark(async (args, scratch) => {
  const { streams, requests, store, json } = flagParser(args, "npm run bench:serve -- [flags]")
    .options({
      streams: { default: 256, coerce: wholeNumber("streams", 1), describe: "Requests in flight" },
      requests: { default: 10_000, coerce: wholeNumber("requests", READINGS) },
      store: { default: true, type: "boolean", describe: "Let the server keep responses" },
    })
    .parseSync();
  const flags = {
    model: await randomChatModel(scratch, TINY),
    "served-model-name": "m",
    port: 0,
    device: "cpu",
    threads: 1,
  };
  const server = spawn(process.execPath, [join(packageRoot, "bin/train.js"), "serve", ...flagsOf(flags)], {
    stdio: ["ignore", "pipe", "inherit"],
  });
  try {
    const [line] = await Promise.race([once(createInterface(server.stdout), "line"), once(server, "exit")]);
    const baseUrl = /http:\S+/.exec(String(line))?.[0];
    if (!baseUrl) throw new CohortError("RUN_FAILED", "The server did not start.");
    const target = { baseUrl, store };
    const atOnce = await mostAtOnce(target, streams);

    const memory: [requests: number, mib: number][] = [];
    const began = performance.now();
    let [begun, done] = [0, 0];
    const client = async () => {
      while (begun < requests) {
        await stream(target, streams + begun++, SHORT_TOKENS);
        if (++done % Math.floor(requests / READINGS) === 0) memory.push([done, residentMiB(server.pid)]);
      }
    };
    await Promise.all(Array.from({ length: streams }, client));
    const perSecond = Math.round((1000 * requests) / (performance.now() - began));

    const processor = cpus()[0]?.model;
    const table = formatTable(
      ["Requests", "Resident MiB"],
      memory.map((reading) => reading.map(String)),
    );
    console.log(
      `${processor}\n\n${atOnce} of ${streams} streams at once; ${perSecond} requests a second\n\n${table}\n`,
    );
    writeResult({ processor, streams, store, atOnce, perSecond, memory }, json);
  } finally {
    server.kill();
  }
});
