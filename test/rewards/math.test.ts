import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { expect, test } from "vitest";
import { packageRoot } from "../../lib/shared/paths.js";
import { open, values } from "./support.js";

const { raw } = String;

test.each<[string, unknown, number]>([
  ["She sold 48 and then 24, so 72.", 72, 1],
  ["72 is wrong, it is 71", 72, 0],
  ["no idea", 0, 0],
  [raw`\boxed{72}, from 48 and 24`, "72", 1],
  [raw`\boxed{72} or \boxed{73}`, 72, 0],
  [raw`\boxed{71, 72}`, 72, 0],
  [raw`\boxed{71, 72}`, 71, 0],
  [raw`\boxed{\text{72 clips}}`, 72, 1],
  [raw`\boxed{12\text{ cm}^2}`, 12, 1],
  [raw`\boxed{90^\circ}`, 90, 1],
  [raw`\boxed{x = 5}`, 5, 1],
  ["#### 72\nThat took 2 steps", 72, 1],
  ["#### Step 1\n#### 2. Add them\nWe get 72", 72, 1],
  ["<answer> 72 </answer> 5", 72, 1],
  ["The answer is 72 clips in 2 months.", 72, 1],
  ["The answer is 48 + 24 = **72**.", 72, 1],
  ["The answer is that she has 72 clips.", 72, 1],
  ["The answer is not obvious. We get 72.", 72, 1],
  ["The answer is 72. No, the answer is 70.", 72, 0],
  [raw`<think>\boxed{5}</think>It is 72`, 72, 1],
  ["<think>It is 72", 72, 0],
  ["It costs $1,234,567.50.", "1234567.5", 1],
  [raw`\boxed{\$1{,}000}`, "1,000", 1],
  ["1,2,3", 3, 1],
  ["about 25%", 25, 1],
  ["25%", 0.25, 0],
  ["a loss of -$5", -5, 1],
  ["−5", "-5", 1],
  ["-5", 5, 0],
  ["pages 10-12", 12, 1],
  ["-0.0", 0, 1],
  [".5", "1/2", 1],
  ["and so...5", 5, 1],
  [raw`\boxed{-\dfrac{3}{4}}`, -0.75, 1],
  [raw`\frac12`, "2/4", 1],
  [raw`\boxed{2\frac{1}{2}}`, "2 1/2", 1],
  ["2 1/2 cups", 2.5, 1],
  ["0.333", "1/3", 0],
  ["1/0", 1, 0],
  ["0.0000001", 1e-7, 1],
  ["9007199254740993", "9007199254740992", 0],
  ["9,007,199,254,740,993", 9007199254740993n, 1],
  [raw`\boxed{2\sqrt{3}}`, 2, 0],
  [raw`\boxed{2\sqrt{3}}`, 3, 0],
  [raw`\boxed{2 \sqrt{3}}`, raw`So it is $\boxed{2\sqrt{3}}$.`, 1],
  ["4", ["3", "4"], 1],
  ["72", "She sold 48 and 24, which makes 72.", 1],
])("%j against %s scores %d", async (completion, answer, expected) => {
  expect(await values(await open(["math"]), { completion, row: { answer } })).toEqual([expected]);
});

test("an integer matches itself however it is written, and not its neighbour", async () => {
  const scorer = await open(["math"]);
  const spellings = (n: bigint) => [
    `${n}`,
    n.toLocaleString("en-US"),
    `${n}.00`,
    `${n * 3n}/3`,
    raw`\frac{${n * 7n}}{7}`,
  ];
  const settings = fc.constantFrom("So @.", raw`$\boxed{@}$`, "#### @", "<answer>@</answer>", "The answer is @ eggs.");
  const property = fc.asyncProperty(fc.bigInt(), settings, async (n, setting) => {
    for (const spelling of spellings(n)) {
      const completion = setting.replace("@", spelling);
      const inputs = [n, n + 1n].map((answer) => ({ completion, row: { answer } }));
      expect(await values(scorer, ...inputs)).toEqual([1, 0]);
    }
  });
  await fc.assert(property, { seed: 1 });
});

test.each([
  [{ question: "?", solution: "1" }, /^rows.jsonl line 3: .*"answer".* question, solution.*--answer-column/],
  [{ answer: "Paris" }, /"Paris".*"exact"/],
  [{ answer: null }, /found nothing/],
  [{ answer: { value: 1 } }, /found an object/],
  [{ answer: 2 ** 60 }, /as text/],
])("the row %j is refused", async (row, message) => {
  const scorer = await open(["math"]);
  const refusal = expect.objectContaining({ code: "BAD_DATA", message: expect.stringMatching(message) });
  expect(() => scorer.checkRow(row, "rows.jsonl line 3")).toThrow(refusal);
});

test("the answer column can be named, in any case", async () => {
  const scorer = await open(["math"], { answerColumn: "target" });
  expect(await values(scorer, { completion: "2", row: { answer: 1, Target: 2 } })).toEqual([1]);
});

test.for(["train", "test"])("every GSM8K %s solution is read as its final number", async (split, { skip }) => {
  const path = join(packageRoot, "..", "shared", "data", "gsm8k", `${split}.jsonl`);
  skip(!existsSync(path), `${path} is absent`);
  const scorer = await open(["math", "format"]);
  for (const line of readFileSync(path, "utf8").trim().split("\n")) {
    const row = JSON.parse(line);
    const final = Number(row.answer.split("#### ")[1].replaceAll(",", ""));
    scorer.checkRow(row, line);
    const inputs = [row.answer, `${final}`, `${final + 1}`].map((completion) => ({ completion, row }));
    expect(await values(scorer, ...inputs), line).toEqual([1, 1, 1, 0, 0, 0]);
  }
});
