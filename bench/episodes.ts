// `npm run bench:episodes`: steps on episodes of four turns, beside steps on single turns with as many tokens.

import { writeFileSync } from "node:fs";
import { availableParallelism, cpus } from "node:os";
import { join } from "node:path";
import { CohortError } from "../lib/common/errors.js";
import { at } from "../lib/common/values.js";
import { type Environment, openEnvironment } from "../lib/index.js";
import type { Engine } from "../lib/policy/engine.js";
import { lossSettingsOf } from "../lib/policy/loss.js";
import type { Responder } from "../lib/policy/rows-in-flight.js";
import { EpisodeRunner } from "../lib/rollout/episode.js";
import { GROUP_SIZE, PROMPTS_PER_STEP, workloads } from "./peer/workloads.js";
import { flagParser, runBenchmark, wholeNumber, writeResult } from "./shared/command.js";
import { OPTIMIZER, openOnCpu, UNFILTERED } from "./shared/engine.js";
import { randomChatModel } from "./shared/runs.js";
import { formatSpread, spreadOf } from "./shared/spread.js";
import { formatTable } from "./shared/table.js";

const [PROMPT, TOKENS, TURNS] = [128, 224, 4];
const CASES = [
  { name: "One turn", turn: TOKENS, reply: 0 },
  { name: "Four turns, short replies", turn: 53, reply: 4 },
  { name: "Four turns, long replies", turn: 32, reply: 32 },
];
/** The template makes a reply two tokens longer than its text. */
const ENVIRONMENT = `export const step = ({ row, turn }) => ({ observation: "w1 ".repeat(row.words), done: turn === ${TURNS} });`;

/** Random weights never end a turn, so a turn that reaches its length limit is treated as complete. */
function responderFor(environment: Environment, { tokenizer }: Engine, words: number): Responder {
  const source = { index: 0, position: 0, row: { words }, prompt: "", ids: new Int32Array() };
  const { respond } = new EpisodeRunner(environment, tokenizer, source, Number.POSITIVE_INFINITY);
  return (turn, room) => respond({ ...turn, finishReason: "stop" }, room);
}

async function secondsOfStep(
  engine: Engine,
  environment: Environment,
  { turn, reply }: (typeof CASES)[number],
): Promise<number> {
  const began = performance.now();
  const groups = Array.from({ length: PROMPTS_PER_STEP }, (_, group) => ({
    prompt: Int32Array.from({ length: PROMPT }, (_, index) => group + index),
    size: GROUP_SIZE,
    key: [group],
    responders:
      reply > 0 ? Array.from({ length: GROUP_SIZE }, () => responderFor(environment, engine, reply - 2)) : undefined,
  }));
  const sampling = engine.sample(groups, {
    ...UNFILTERED,
    maxTokens: TOKENS,
    turnTokens: turn,
    keepsActivations: true,
  });
  const rows = await Promise.all(
    sampling.flatMap((rows, group) =>
      rows.map(async (row) => ({ ...(await row), prompt: at(groups, group).prompt, advantage: 1, weight: 1 })),
    ),
  );
  if (rows.some(({ tokens }) => tokens.length !== TOKENS))
    throw new CohortError("RUN_FAILED", `A row did not have ${TOKENS} tokens.`);
  await engine.forwardBackward(rows, lossSettingsOf({}));
  await engine.step({ ...OPTIMIZER, step: 1 });
  return (performance.now() - began) / 1000;
}

await runBenchmark(async (args, scratch) => {
  const { rounds, threads, json } = flagParser(args, "npm run bench:episodes -- [flags]")
    .options({
      rounds: { default: 3, coerce: wholeNumber("rounds", 1), describe: "Steps of each kind, taken in turn" },
      threads: { default: availableParallelism(), coerce: wholeNumber("threads", 1) },
    })
    .parseSync();
  const model = await randomChatModel(scratch, workloads["smol-128"].shape);
  writeFileSync(join(scratch, "replies.mjs"), ENVIRONMENT);
  await using environment = await openEnvironment(join(scratch, "replies.mjs"));
  const engine = await openOnCpu(model, threads, { keptTokens: PROMPTS_PER_STEP * (PROMPT + GROUP_SIZE * TOKENS) });

  const seconds = CASES.map((): number[] => []);
  await secondsOfStep(engine, environment, at(CASES, 2));
  for (let round = 0; round < rounds; round++) {
    for (const [index, kind] of CASES.entries())
      at(seconds, index).push(await secondsOfStep(engine, environment, kind));
  }
  await engine.close();

  const results = CASES.map((kind, index) => ({ ...kind, seconds: spreadOf(at(seconds, index)) }));
  const rows = results.map(({ name, turn, reply, seconds }) => [
    name,
    reply > 0 ? `${TURNS} × ${turn} + ${TURNS - 1} × ${reply}` : `${turn}`,
    formatSpread(seconds),
    `${(seconds.median / at(results, 0).seconds.median).toFixed(2)}×`,
  ]);
  const processor = cpus()[0]?.model;
  console.log(`${processor}\n\n${formatTable(["Row", "Sampled + inserted tokens", "Seconds a step", "Cost"], rows)}\n`);
  writeResult({ processor, threads, results }, json);
});
