// The example agents, unchanged, on a tiny model that has learned one tool call by heart.
import { mkdtemp, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll, beforeAll, expect, it } from "vitest";
import { readJson, readLines } from "../../support/models.js";
import { command, flagsOf, resultsIn, SMALL_RUN, supervise } from "../../support/runs.js";
import { scratchFolder } from "../../support/scratch.js";

const NO_TRACING = { OPENAI_AGENTS_DISABLE_TRACING: "1", LANGSMITH_TRACING: "false", LANGCHAIN_TRACING_V2: "false" };
const ROW = { prompt: "12 + 7?", answer: 19 };
const home = await mkdtemp(join(tmpdir(), "cohort-agents-"));
const [model, data] = [join(home, "model"), join(home, "rows.jsonl")];
const EPISODE = [
  { role: "assistant", content: "", tool_calls: [{ function: { name: "add", arguments: { a: 12, b: 7 } } }] },
  { role: "tool", content: "19" },
  { role: "assistant", content: "It is 19" },
];

beforeAll(async () => {
  const rows = [{ messages: [{ role: "user", content: ROW.prompt }, ...EPISODE], tools: [{ name: "add" }] }];
  const schedule = { max_steps: 250, learning_rate: 0.02, lr_scheduler_type: "constant", logging_steps: 250 };
  await supervise({ ...schedule, data: rows, output_dir: model, per_device_train_batch_size: 1, save_strategy: "no" });
  await writeFile(data, `${JSON.stringify(ROW)}\n`.repeat(2));
}, 120_000);
afterAll(() => rm(home, { recursive: true }));

async function cohort(verb, options) {
  const output_dir = await scratchFolder();
  const all = { ...SMALL_RUN, model, data, max_completion_length: 200, max_steps: 1, output_dir, ...options };
  expect(await command([verb, ...flagsOf(all)], NO_TRACING)).toMatchObject({ status: 0 });
  return resultsIn(output_dir);
}

it.for(["openai", "ai-sdk", "openai-agents", "langchain"])("trains examples/agents/%s.js", async (name) => {
  const options = { agent: `examples/agents/${name}.js`, agent_workers: 1, temperature: 0.3, log_completions: true };
  const { metrics, completions } = await cohort("train", options);
  expect(metrics()[0]).toMatchObject({ reward: 1, "episodes/mean_turns": 2, "episodes/mean_branches": 1 });
  expect(completions()[0].messages).toMatchObject([EPISODE[0], { role: "tool" }, EPISODE[2]]);
});

it("loads the agent in a dry run", async () => {
  const flags = flagsOf({ ...SMALL_RUN, agent: "examples/agents/openai.js", output_dir: await scratchFolder() });
  expect(await command([...flags, "--dry-run"])).toMatchObject({
    status: 0,
    stdout: expect.stringContaining("The agent loads"),
  });
});

it("evaluates an agent on the very tokens that its tools give as an environment", async () => {
  const file = "examples/agents/ai-sdk.js";
  const asAgent = await cohort("eval", { agent: file, temperature: 0 });
  const asTools = await cohort("eval", { environment: file, reward: "eos", temperature: 0 });
  const [[ofAgent], [ofTools]] = [asAgent, asTools].map(({ folder }) => readLines(folder, "completions.jsonl"));
  expect([ofAgent.branches[0].prompt_ids, ofAgent.completion_ids, ofAgent.loss_mask]).toEqual([
    ofTools.prompt_ids,
    ofTools.completion_ids,
    ofTools.loss_mask,
  ]);
  expect(readJson(asAgent.folder, "evaluation.json")["pass@1"]).toBe(1);
});
