// Sharing between calls and between rows, as a caller sees it.
import { afterEach, expect, it, vi } from "vitest";
import { loadPolicy } from "../../lib/index.js";
import { Engine } from "../../lib/policy/engine.js";
import { lossSettingsOf } from "../../lib/policy/loss.js";
import { changedModel, fixture, openEngine } from "../support/models.js";
import { run } from "../support/runs.js";

afterEach(() => {
  vi.restoreAllMocks();
  vi.unstubAllEnvs();
});

const load = async (options = {}) =>
  loadPolicy(await changedModel("qwen3", { max_position_embeddings: 16384 }), {
    dtype: "float32",
    threads: 1,
    ...options,
  });
const idsOf = (length, step = 7) => Array.from({ length }, (_, index) => 5 + ((index * step) % 50));
const closeTo = (values) => values.map((value) => expect.closeTo(value, 3));

it.for([{}, { lora: { r: 4 } }])(
  "continues a conversation with the log-probs of a plain pass, before and after a step, with %j",
  async (options) => {
    await using policy = await load(options);
    const system = idsOf(100);
    const firstTurns = [];
    for (let step = 0; step < 2; step++) {
      const turns = [];
      for (let prompt = system; turns.length < 3; ) {
        const [[{ tokens, logprobs }]] = await policy.sample([prompt], { maxTokens: 20, seed: 1 });
        turns.push({ row: { prompt, tokens }, logprobs });
        prompt = [...prompt, ...tokens, ...idsOf(9)];
      }
      const rows = turns.map(({ row }) => row);
      expect(await policy.logprobs(rows)).toEqual(turns.map(({ logprobs }) => closeTo(logprobs)));
      await policy.forwardBackward(rows.map((row) => ({ ...row, advantage: 1 })));
      // Fills the cache again, so that it is the step that has to empty it.
      await policy.sample([system], { maxTokens: 1 });
      await policy.step({ learningRate: 0.01 });
      firstTurns.push(turns[0].logprobs);
    }
    expect(firstTurns[1]).not.toEqual(closeTo(firstTurns[0]));
  },
);

it("answers a short call before the long prompt that came first, and goes on after that is aborted", async () => {
  await using policy = await load();
  const stop = new AbortController();
  const long = policy.sample([idsOf(16_000)], { maxTokens: 1, signal: stop.signal });
  const short = policy.sample([idsOf(20, 3)], { maxTokens: 4, seed: 2 });
  expect(await Promise.race([long.then(() => "long"), short.then(() => "short")])).toBe("short");
  stop.abort(new Error("enough"));
  await expect(long).rejects.toThrow("enough");
  const [[again]] = await policy.sample([idsOf(20, 3)], { maxTokens: 4, seed: 2 });
  expect(again.tokens).toEqual((await short)[0][0].tokens);
});

it("starts every rollout of a run cold, as it would be after a resume", async () => {
  const sample = vi.spyOn(Engine.prototype, "sample");
  await run({ max_steps: 1, eval_data: fixture("trl/rows.jsonl"), eval_on_start: true });
  expect(sample.mock.calls.length).toBeGreaterThan(1);
  expect(sample.mock.calls.filter(([, settings]) => settings.sharesCache)).toEqual([]);
});

it.for([
  ["", 20 + 9],
  ["1", 20 + 3 * 9],
])("with COHORT_NO_DEDUP=%s, trains three equal completions as %i tokens", async ([value, tokens]) => {
  vi.stubEnv("COHORT_NO_DEDUP", value);
  const engine = await openEngine(fixture("models/qwen3"));
  const row = { prompt: Int32Array.from(idsOf(20)), tokens: Int32Array.from(idsOf(10)), advantage: 1, weight: 1 };
  await engine.forwardBackward([row, row, row], lossSettingsOf({}));
  expect(engine.trainedTokens.all).toBe(tokens);
});
