import { join } from "node:path";
import { expect, it } from "vitest";
import { fixture, readJson } from "../../support/models.js";
import { scratchFolder } from "../../support/scratch.js";
import { evaluationFolder, report, runFolder } from "./support.js";

const { paired } = readJson(fixture("evaluation.json"));

it("pairs two evaluations by row as SciPy does, whatever their order, group size and system prompt", async () => {
  const before = await evaluationFolder("before", paired.before);
  const inChat = (line) => ({
    ...line,
    prompt: [
      { role: "system", content: "Be brief." },
      { role: "user", content: line.prompt },
    ],
  });
  const spread = (line) => [-0.5, 0.5].map((change) => ({ ...inChat(line), reward: line.reward + change }));
  const after = await evaluationFolder("after", paired.after, (lines) => lines.flatMap(spread).reverse());
  const { runs, printed } = await report(before, after);
  const [low, high] = paired.interval.map((bound) => expect.closeTo(bound, 9));
  const rose = paired.after.filter((score, row) => score > paired.before[row]).length;
  expect(runs[1].evaluation.differences).toEqual([
    ["reward", expect.objectContaining({ low, high, rows: 12, rose })],
    ["rewards/mine/words", { value: 0, low: expect.any(Number), high: expect.any(Number), rows: 12, rose: 0, fell: 0 }],
  ]);
  expect(printed).toContainEqual(expect.stringMatching(/^after - before: reward \+0\.\d+ \[\+.*, higher: of 12 rows/));
});

it.for([
  ["no row in common", (lines) => lines.map((line) => ({ ...line, prompt: "Another" })), []],
  ["only the 2 rows", (lines) => lines.slice(1), ["reward", "rewards/mine/words"]],
  [
    "totals are not paired",
    (lines) => lines.map((line) => ({ ...line, rewards: { ...line.rewards, more: 0 } })),
    ["rewards/mine/mean", "rewards/mine/words"],
  ],
  ["no rewards to pair", () => [], []],
])("says what it cannot pair: %s", async ([note, change, metrics]) => {
  const { runs } = await report(await evaluationFolder("a", [0, 1, 1]), await evaluationFolder("b", [1, 1, 1], change));
  expect(runs[1].notes).toEqual([expect.stringContaining(note)]);
  expect(runs[1].evaluation.differences.map(([metric]) => metric)).toEqual(metrics);
});

it("pairs a reward's own metrics that a recipe's evaluation.json does not list, if every line has them", async () => {
  const withMetrics = (lines) =>
    lines.map((line) => ({ ...line, metrics: { right: line.reward, ...(line.row > 0 && { rare: 1 }) } }));
  const folders = [
    await evaluationFolder("a", [0, 0, 1], withMetrics),
    await evaluationFolder("b", [1, 0, 1], withMetrics),
  ];
  expect((await report(...folders)).runs[1].evaluation.differences).toEqual([
    ["reward", expect.anything()],
    ["rewards/mine/right", expect.objectContaining({ rows: 3, rose: 1, fell: 0 })],
  ]);
});

it("takes the rewards from the completions if evaluation.json is damaged, and says so", async () => {
  const { printed } = await report(await runFolder({ "evaluation.json": "{" }, await evaluationFolder("a", [0, 1])));
  expect(printed.slice(0, 2)).toEqual([
    expect.stringContaining("cannot be read"),
    expect.stringMatching(/^a: reward 0.5 /),
  ]);
});

it("finds and shows evaluations of a loss, which have no completions", async () => {
  const parent = await scratchFolder();
  await runFolder({ "run_config.json": {}, "evaluation.json": { loss: 1.5 } }, join(parent, "sft"));
  expect((await report(parent)).printed[0]).toBe("sft: loss 1.5");
});
