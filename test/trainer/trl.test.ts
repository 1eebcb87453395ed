// The whole loop against three steps of TRL's own trainers on the same completions (test/oracles/make_trl.py,
// make_correction.py for a sampler whose log-probs are off, and make_balancing.py for a mixture of experts).
import { join } from "node:path";
import { afterEach, describe, expect, it, vi } from "vitest";
import { fixture, readJson } from "../support/models.js";
import { replayCompletions, watchGradient } from "../support/replay.js";
import { run } from "../support/runs.js";
import { distance, readTensors } from "../support/tensors.js";

// TRL's shuffle into micro-batches was the identity when the fixtures were made.
vi.mock("../../lib/common/random.js", async (original) => ({
  ...(await original()),
  permutation: (length) => Uint32Array.from({ length }, (_, i) => i),
}));
afterEach(() => vi.restoreAllMocks());

const casesIn = (folder) => readJson(fixture(folder, "cases.json")).map((example) => ({ ...example, folder }));
const modelOf = (folder) => fixture(folder === "balancing" ? folder : "trl", "model");

const residue = ({ completionIds: ids }) => (ids.length === 1 ? null : (ids.reduce((a, b) => a + b) % 8) / 4);
const brevity = ({ completionIds: ids }) => (ids.length % 4 === 1 ? null : 1 - ids.length / 16);

/** Trains with the fixture's completions in place of sampled ones. */
async function replay({ algorithm, options, folder: kind }, extra = {}) {
  replayCompletions((token, position) => (kind === "correction" ? 0.1 * (((7 * token + 3 * position) % 11) - 5) : 0));
  const seen = watchGradient();
  const defaults = { model: modelOf(kind), max_steps: -1, num_generations: undefined, save_strategy: "no" };
  const { folder, metrics } = await run({ ...defaults, reward: [residue, brevity], algorithm, ...options, ...extra });
  return { ...seen, weights: readTensors(join(folder, "model.safetensors")), metrics: metrics() };
}

function expectSameTensors({ name, folder }, { gradient, weights }) {
  const file = fixture(folder, `${name}.safetensors`);
  const [trlGradient, trlWeights] = [readTensors(file, "gradient."), readTensors(file, "weights.")];
  const start = readTensors(join(modelOf(folder), "model.safetensors"));
  expect(distance(trlGradient, gradient) / distance(trlGradient)).toBeLessThan(1e-3);
  expect(distance(trlWeights, weights) / distance(trlWeights, start)).toBeLessThan(1e-3);
}

describe.for(["trl", "correction", "balancing"].flatMap(casesIn))("$folder $name", (example) => {
  it("has TRL's gradient, weights and metrics", async () => {
    // The correction's metrics cover only rows that are computed, and a trace of an entropy bonus has all computed.
    const actual = await replay(example, example.folder === "correction" ? { entropy_coef: 1e-12 } : {});
    expectSameTensors(example, actual);
    expect(actual.metrics).toHaveLength(3);
    for (const [index, line] of example.metrics.entries()) {
      for (const [name, value] of Object.entries(line)) {
        // A row with no advantage is not computed again, so its entropy is that of the policy that sampled it.
        const tolerance = name === "entropy" && index > 0 ? 0.05 : 1e-3;
        expect(Math.abs(actual.metrics[index][name] - value), `${name} at step ${index + 1}`).toBeLessThan(tolerance);
      }
    }
  });

  it("has them with a small token budget and recomputation too", async () => {
    expectSameTensors(example, await replay(example, { max_tokens_per_pass: 24, gradient_checkpointing: true }));
  });
});
