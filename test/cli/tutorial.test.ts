// The tutorial's own files and commands, with few steps and rows.
import { execFile, spawn } from "node:child_process";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, it, onTestFinished, vi } from "vitest";
import { packageRoot } from "../../lib/common/files.js";
import { readJson } from "../support/models.js";
import { needHub } from "../support/needs.js";
import { scratchFolder } from "../support/scratch.js";

const page = readFileSync(join(packageRoot, "docs/tutorial.md"), "utf8");
const COHORT = `cohort() {
  case $1 in --*) set -- "$@" --max-steps 2 ;; eval) set -- "$@" --max-eval-rows 4 ;; esac
  exec "${process.execPath}" "${join(packageRoot, "bin/train.js")}" "$@"
}`;

it("goes from rows to a served model", { timeout: 300_000 }, async () => {
  needHub();
  const cwd = await scratchFolder();
  for (const [, name, text] of page.matchAll(/Save this as `(.+?)`.*?```\w+\n(.*?)```/gs))
    writeFileSync(join(cwd, name), text);
  const commands = [...page.matchAll(/```sh\n(.*?)```/gs)]
    .flatMap(([, block]) => block.replaceAll("\\\n", "").trim().split("\n"))
    .filter((line) => !line.startsWith("npm "));
  const [serve, curl] = commands.splice(-2);
  const said = [];
  for (const line of commands) said.push(await promisify(execFile)("bash", ["-c", `${COHORT}\n${line}`], { cwd }));
  const outputOf = (words) => said[commands.findIndex((line) => line.includes(words))].stdout;

  expect(readJson(cwd, "runs/grpo/run_config.json")).toMatchObject({ learning_rate: 5e-5, lora_alpha: null });
  expect(outputOf("cohort report")).toMatch(/after - before: reward .* of 4 rows/);
  expect(existsSync(join(cwd, "date-model/Modelfile"))).toBe(true);

  const server = spawn("bash", ["-c", `${COHORT}\n${serve.replace("8000", "0")}`], { cwd });
  onTestFinished(() => void server.kill("SIGKILL"));
  let printed = "";
  server.stdout.on("data", (text) => {
    printed += text;
  });
  const baseURL = await vi.waitUntil(() => /http:\S+/.exec(printed)?.[0], { timeout: 60_000 });
  const [, path, body] = /\/v1(\S+) .*'(.*)'/.exec(curl);
  const response = await fetch(baseURL + path, {
    method: "POST",
    body,
    headers: { "content-type": "application/json" },
  });
  expect((await response.json()).choices[0].message.content).toMatch(/\d/);
  expect(outputOf("cohort chat")).toMatch(/\d/);
});
