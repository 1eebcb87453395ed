import fc from "fast-check";
import { expect, it } from "vitest";
import { answerText, answerTypeOf, isCorrect } from "../../lib/recipes/sql-agent/answers.js";
import { evaluationOf } from "../../lib/recipes/sql-agent/evaluation.js";
import { questionOf } from "../../lib/recipes/sql-agent/questions.js";
import { INITIAL_SHAPING, progressScore, shape } from "../../lib/recipes/sql-agent/shaping.js";

const goldOf = (rows, type = answerTypeOf(rows)) => ({ rows, type });

it.for(
  [
    [goldOf([[6n]]), ["6", " '6' ", "6.0", 6, [6], "[6]"], ["6.9", "", "six", "0x6", "6, 6", null]],
    [goldOf([[9007199254740993n]]), ["9007199254740993"], ["9007199254740992"]],
    [goldOf([[100]]), ["101", "99", "1e2"], ["101.1", "100%"]],
    [goldOf([[0]]), ["0", "1e-10"], ["0.001", " "]],
    [goldOf([['A  "b"']]), ['a "b"', '"a \\"B\\""', "'A \"b\"'"], ["a b"]],
    [goldOf([[6n]], "string"), ["6"], ["6.0"]],
    [goldOf([[null]]), ["NULL", "None"], ["0", ""]],
    [goldOf([]), ["[]", []], ["", "none", "[1]", '""']],
    [
      goldOf([["a, b"], ["c"], ["c"]]),
      ["c\nA, b", "'c\na, b'", '["a, b", "c"]', ["c", "a, b", "c"]],
      ["a, b, c", "c", "[]", "c\na, b\nd"],
    ],
    [
      goldOf([
        [1n, null],
        [2n, 2.5],
      ]),
      ["2 | 2.51\n1 | none", "[[1, null], [2, 2.5]]"],
      ["1 | NULL", "NULL | 1\n2.5 | 2", "1|NULL|3\n2|2.5|3"],
    ],
  ].map(([gold, ...rest], index) => [index, gold, ...rest]),
)("passes right answers and fails wrong ones, case %i", ([, gold, right, wrong]) => {
  for (const answer of right) expect(isCorrect(answer, gold), String(answer)).toBe(true);
  for (const answer of wrong) expect(isCorrect(answer, gold), String(answer)).toBe(false);
});

const cell = fc.oneof(
  fc.constant(null),
  fc.bigInt(-5n, 5n),
  fc.double({ noNaN: true }),
  fc.string({ unit: fc.constantFrom(..."a1,|\"' \n[]") }),
);
const table = fc
  .integer({ min: 1, max: 3 })
  .chain((width) => fc.array(fc.array(cell, { minLength: width, maxLength: width }), { maxLength: 4 }));

it("can always write an answer that passes", () => {
  fc.assert(
    fc.property(table, (rows) => isCorrect(answerText(goldOf(rows)), goldOf(rows))),
    { seed: 1, numRuns: 2000 },
  );
});

it("scores progress from 0 to 1, and the gold at 1", () => {
  const property = fc.property(
    table,
    table,
    (a, b) => progressScore(a, b) >= 0 && progressScore(a, b) <= 1 && progressScore(a, a) === 1,
  );
  fc.assert(property, { seed: 1, numRuns: 500 });
  expect(progressScore([[9n]], [[6n]])).toBeCloseTo(0.3548, 4);
});

function totalOf(shaping, calls) {
  let [history, total] = [INITIAL_SHAPING, 0];
  for (const call of calls) {
    const step = shape(shaping, history, call, [["gold"], [1n]]);
    [history, total] = [step.history, total + step.reward];
  }
  return total;
}
const queries = (count, rowsOf) =>
  Array.from({ length: count }, (_, index) => ({ key: String(index), worked: true, rows: rowsOf(index) }));

it("pays for padding under capped, within its caps, and not under delta", () => {
  expect(
    totalOf(
      "capped",
      queries(9, () => []),
    ),
  ).toBeCloseTo(0.225);
  expect(
    totalOf(
      "capped",
      queries(12, () => []),
    ),
  ).toBeCloseTo(0.28);
  expect(
    totalOf(
      "capped",
      queries(99, () => []),
    ),
  ).toBeCloseTo(0.5);
  expect(totalOf("capped", Array(99).fill({ key: "a", worked: false }))).toBeCloseTo(-0.2);
  expect(
    totalOf(
      "delta",
      queries(9, () => []),
    ),
  ).toBeCloseTo(4 * 0.03 - 9 * 0.005);
  expect(
    totalOf(
      "delta",
      queries(9, (index) => (index % 2 ? [["gold"], [1n]] : [])),
    ),
  ).toBeCloseTo(
    totalOf(
      "delta",
      queries(9, () => []),
    ),
  );
});

it("has Wilson's interval", () => {
  // Newcombe's worked example (Statistics in Medicine, 1998): 81 of 263.
  const episodes = Array.from({ length: 263 }, (_, index) => ({ correct: index < 81 }));
  expect(evaluationOf(episodes).success_interval.map((bound) => bound.toFixed(4))).toEqual(["0.2553", "0.3662"]);
});

it("derives what a Spider record lacks", () => {
  const query = "SELECT 1 FROM a JOIN b JOIN A WHERE x IN (SELECT y from c)";
  expect(questionOf({ question: "?", db_id: "d", query })).toMatchObject({
    difficulty: "medium",
    answer_type: undefined,
  });
  expect(questionOf({ question_text: "?", database_name: "d", gold_sql: "SELECT 1" })).toMatchObject({
    difficulty: "easy",
    answer_type: "string",
  });
});
