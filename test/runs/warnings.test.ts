import { join } from "node:path";
import { expect, it } from "vitest";
import { randomFrom } from "../../lib/common/random.js";
import { WarningMonitor } from "../../lib/runs/warnings.js";
import { run, supervise } from "../support/runs.js";
import { dataIn } from "./report/support.js";

const SETTINGS = { algorithm: "grpo", generation_batch_size: 64, num_generations: 8, max_completion_length: 256 };
const HEALTHY = {
  reward_std: 0.5,
  frac_reward_zero_std: 0.5,
  "completions/clipped_ratio": 0.2,
  entropy: 1,
  "rewards/mine/mean": 0.5,
  "rewards/mine/failures": 0,
};

/** `changes` gives how a step, from 1, differs from a healthy one. */
function warningsOf(steps, changes, settings = {}) {
  const watch = new WarningMonitor({ ...SETTINGS, ...settings });
  const given = Array.from({ length: steps }, (_, done) =>
    watch.add({ ...HEALTHY, reward: 0.5 + done / steps, ...changes(done + 1) }).map((text) => `${done + 1}: ${text}`),
  );
  return [...given.flat(), ...watch.finish().map((text) => `end: ${text}`)];
}

it.for([
  [/^5: 100% of the groups .* --dynamic-sampling/, () => ({ frac_reward_zero_std: 1 })],
  [/^25: 97% of the groups/, (step) => step > 20 && { frac_reward_zero_std: 0.97 }],
  [/^32: 100% of the groups/, () => ({ frac_reward_zero_std: 1 }), { generation_batch_size: 8 }],
  [/--num-generations\.$/, () => ({ frac_reward_zero_std: 1 }), { dynamic_sampling: true }],
  [/batches .* --temperature\.$/, () => ({ frac_reward_zero_std: undefined, reward_std: 0 }), { algorithm: "ppo" }],
  [/^5: 92% .* cut off .* --max-completion-length from 256/, () => ({ "completions/clipped_ratio": 0.92 })],
  [/^15: entropy has collapsed, from 1.0 to 0.010.* --entropy-coef/, (step) => step > 10 && { entropy: 0.01 }],
  [/--init-kl-coef/, (step) => step > 10 && { entropy: 0.01 }, { algorithm: "ppo" }],
  [/^5: every reward .* was 0.* warm start.* --algorithm sft/, () => ({ reward: 0, reward_std: 0 })],
  [/^5: every reward .* was 0/, () => ({ reward: 0, reward_std: 0 }), { advantage: "sova" }],
  [
    /^end: the reward has stayed flat over 60 steps.* from 1e-6/,
    (step) => ({ reward: step % 2 }),
    { learning_rate: 1e-6 },
  ],
  [/^5: reward mine has been null/, () => ({ "rewards/mine/mean": Number.NaN })],
])("warns once: %s", ([message, changes, settings]) => {
  expect(warningsOf(60, changes, settings)).toEqual([expect.stringMatching(message)]);
});

it.for([
  ["a few bad steps", (step) => step % 10 < 3 && { frac_reward_zero_std: 1, "completions/clipped_ratio": 1 }],
  ["a reward that rose at once, and then stayed", (step) => ({ reward: Number(step > 2) + (step % 2) / 2 })],
  ["entropy that was always low", () => ({ entropy: 0.02 })],
  ["entropy that falls as the demo's does", (step) => ({ entropy: Math.max(0.12, 2.7 - step / 10) })],
  ["a reward that applies to few rows", (step) => step !== 4 && { "rewards/mine/mean": Number.NaN }],
  [
    "a reward that fails, which has its own notice",
    () => ({ "rewards/mine/mean": Number.NaN, "rewards/mine/failures": 8 }),
  ],
  ["answers of one token", () => ({ "completions/clipped_ratio": 1 }), { max_completion_length: 1 }],
  ["equal groups under SOVA", () => ({ frac_reward_zero_std: 1 }), { advantage: "sova" }],
])("does not warn of %s", ([, changes, settings]) => {
  expect(warningsOf(60, changes, settings)).toEqual([]);
});

it("does not warn by chance in a long run of one group a step, 60% of them equal", () => {
  const random = randomFrom("warnings", 1);
  const changes = () => ({ frac_reward_zero_std: Number(random() < 0.6) });
  expect(warningsOf(5000, changes, { generation_batch_size: 8 })).toEqual([]);
});

it("judges a short run at its end, if it has three steps and all of them are bad", () => {
  const cut = (share) => () => ({ "completions/clipped_ratio": share });
  expect(warningsOf(3, cut(1))).toEqual([expect.stringMatching(/^end: 100%/)]);
  expect([warningsOf(2, cut(1)), warningsOf(4, cut(0.95))]).toEqual([[], []]);
});

it("warns of a flat reward in a long run without waiting for its end", () => {
  expect(warningsOf(1000, (step) => ({ reward: step % 2 }))).toEqual([expect.stringMatching(/^200: the reward/)]);
});

it("warns of a real supervised run whose loss stays flat, but not of one that learns or was resumed", async () => {
  const options = { data: [{ text: "one two three" }], max_steps: 12, threads: 1 };
  const flat = await supervise({ ...options, learning_rate: 1e-7 });
  expect(flat.notices).toEqual([
    expect.stringMatching(/^Step 12: the loss has stayed flat .* --learning-rate from 1e-7/),
  ]);
  expect(dataIn(join(flat.folder, "report.html")).runs[0].warnings).toEqual(flat.notices);
  expect((await supervise({ ...options, learning_rate: 1e-2 })).notices).toEqual([]);
  const more = { learning_rate: 1e-7, max_steps: 24, output_dir: flat.folder, resume_from_checkpoint: true };
  expect((await supervise({ ...options, ...more })).notices.join()).not.toContain("flat");
});

it("does not warn of a supervised run's entropy", () => {
  const watch = new WarningMonitor({ ...SETTINGS, algorithm: "sft" });
  expect([3, 0.001, 0.001].flatMap((entropy) => watch.add({ loss: entropy, entropy }, 50))).toEqual([]);
});

it("gives a real run's warnings to the caller, and the same in its report", async () => {
  const reward = [
    function constant() {
      return 1;
    },
    function never() {
      return null;
    },
  ];
  const { notices, folder } = await run({ reward, threads: 1, max_steps: 20, max_completion_length: 2 });
  expect(notices).toEqual(
    ["equal rewards", "cut off", "never has been null"].map((text) => expect.stringContaining(text)),
  );
  expect(dataIn(join(folder, "report.html")).runs[0].warnings).toEqual(notices);
});

it("warns when a real model collapses onto one token", async () => {
  const reward = ({ completionIds }) => -completionIds[0];
  const sizes = { per_device_train_batch_size: 32, max_completion_length: 1, max_steps: 30 };
  const { notices } = await run({ reward, threads: 1, learning_rate: 0.03, lr_scheduler_type: "constant", ...sizes });
  expect(notices).toContainEqual(expect.stringContaining("entropy has collapsed"));
});
