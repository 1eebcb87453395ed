// `npm run bench:agents`: steps on an agent's rollouts, beside steps on episodes of the same shape in an environment.

import { availableParallelism, cpus } from "node:os";
import { fileURLToPath } from "node:url";
import { rowsOf } from "../../lib/algorithms/algorithm.js";
import { CohortError } from "../../lib/common/errors.js";
import { Resources } from "../../lib/common/resources.js";
import { at, type Row, sum } from "../../lib/common/values.js";
import { World } from "../../lib/distributed/world.js";
import { planWork } from "../../lib/policy/planner.js";
import type { GroupPrompt, TokenPolicy } from "../../lib/policy/policy.js";
import type { Responder } from "../../lib/policy/rows-in-flight.js";
import { groupOf, startSampling } from "../../lib/rollout/groups.js";
import { resolveConfig } from "../../lib/trainer/config.js";
import { jobFor, openInputs, openSession } from "../../lib/trainer/inputs.js";
import { workloads } from "../peer/workloads.js";
import { flagParser, runBenchmark, wholeNumber, writeResult } from "../shared/command.js";
import { OPTIMIZER } from "../shared/engine.js";
import { madeUpRows, randomChatModel } from "../shared/runs.js";
import { formatSpread, spreadOf } from "../shared/spread.js";
import { formatTable } from "../shared/table.js";
import { TURN_TOKENS } from "./talker.js";

const [PROMPT, GROUP] = [128, 8];
const TALKER = fileURLToPath(new URL("./talker.js", import.meta.url));

/** Random weights never end a turn, so a turn that reaches its length limit is treated as complete. */
function withWholeTurns({ responder, ...prompt }: GroupPrompt): GroupPrompt {
  const whole =
    (respond: Responder): Responder =>
    (turn, room) =>
      respond({ ...turn, finishReason: "stop" }, room);
  return { ...prompt, responder: responder && (() => whole(responder())) };
}

/** Gives a function that does one step as a run does it, and says how long it took and how many tokens its rows had. */
async function stepper(values: Row, resources: Resources) {
  const { config } = resolveConfig("train", [{ source: "the benchmark", values }]);
  const hooks = { emit() {} };
  const inputs = await openInputs(config, true, new World(), resources, hooks);
  const plan = planWork(jobFor(config, inputs, true));
  const session = await openSession(config, inputs, { plan, trains: true }, resources, hooks);
  const { task, policy } = session;
  if (task.kind !== "prompts") throw new CohortError("RUN_FAILED", "The task has no prompts.");
  const sample: TokenPolicy["sample"] = (prompts, ...rest) => policy.sample(prompts.map(withWholeTurns), ...rest);
  const context = { ...session, ...task, policy: { sample, engine: policy.engine } };
  const sources = await Promise.all(Array.from({ length: task.data.length }, (_, row) => task.data.get(row)));
  return async (step: number) => {
    const began = performance.now();
    const settings = { size: GROUP, keyOf: (place: number) => [step, place], trainsNext: true };
    const rollouts = await (await startSampling(context, sources, settings))();
    const groups = sources.map((source, place) => groupOf(config, source, at(rollouts, place)));
    const rows = rowsOf(config, groups).map(({ row }) => ({ ...row, advantage: 1, weight: 1 }));
    await policy.forwardBackward(rows, {});
    await policy.step(OPTIMIZER);
    return { seconds: (performance.now() - began) / 1000, tokens: sum(rows.map(({ tokens }) => tokens.length)) };
  };
}

await runBenchmark(async (args, scratch) => {
  const { rounds, prompts, threads, json } = flagParser(args, "npm run bench:agents -- [flags]")
    .options({
      rounds: { default: 3, coerce: wholeNumber("rounds", 1), describe: "Steps of each kind, taken in turn" },
      prompts: { default: 2, coerce: wholeNumber("prompts", 1), describe: `Groups of ${GROUP} in a step` },
      threads: { default: availableParallelism(), coerce: wholeNumber("threads", 1) },
    })
    .parseSync();
  const common = {
    model: await randomChatModel(scratch, workloads["smol-128"].shape),
    data: madeUpRows(scratch, prompts, PROMPT),
    per_device_train_batch_size: prompts * GROUP,
    gradient_accumulation_steps: 1,
    device: "cpu",
    threads,
  };
  await using resources = new Resources();
  const sides = [
    {
      name: "--environment",
      step: await stepper({ ...common, environment: TALKER, max_turn_length: TURN_TOKENS }, resources),
    },
    { name: "--agent", step: await stepper({ ...common, agent: TALKER }, resources) },
  ].map((side) => ({ ...side, seconds: [] as number[] }));

  const tokens = new Set<number>();
  for (let round = 0; round <= rounds; round++) {
    for (const { step, seconds } of sides) {
      const done = await step(round);
      tokens.add(done.tokens);
      // The first step starts workers and allocates.
      if (round > 0) seconds.push(done.seconds);
    }
  }
  if (tokens.size > 1) throw new CohortError("RUN_FAILED", `The steps differ in their tokens: ${[...tokens]}.`);

  const results = sides.map(({ name, seconds }) => ({ name, seconds: spreadOf(seconds) }));
  const costOf = (median: number) => `${(median / at(results, 0).seconds.median).toFixed(2)}×`;
  const rows = results.map(({ name, seconds }) => [name, formatSpread(seconds), costOf(seconds.median)]);
  const processor = cpus()[0]?.model;
  console.log(`${processor}\n\n${formatTable(["Episodes through", "Seconds a step", "Cost"], rows)}\n`);
  writeResult({ processor, threads, prompts, tokens: [...tokens][0], results }, json);
});
