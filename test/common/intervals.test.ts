// The fixture comes from test/oracles/make_evaluation.py.
import { expect, it } from "vitest";
import { differenceInterval, meanInterval } from "../../lib/common/intervals.js";
import { fixture, readJson } from "../support/models.js";

const { intervals } = readJson(fixture("evaluation.json"));

it.for<{ scores: number[]; interval: number[] }>(intervals)(
  "equals SciPy's interval, case %#",
  ({ scores, interval }) => {
    expect(meanInterval([...scores, Number.NaN])).toEqual(interval.map((bound) => expect.closeTo(bound, 9)));
  },
);

it("gives no interval for one row", () => {
  expect([...meanInterval([1]), ...differenceInterval([1])]).toEqual(Array(4).fill(Number.NaN));
});

const factorial = (n: number): number => (n < 2 ? 1 : n * factorial(n - 1));

it.for([
  [10, 0.1, 0.1],
  [10, 0.5, 0.1],
  [20, 0.05, 0],
  [50, 0.2, 0.05],
  [100, 0.3, 0.3],
])("covers the true difference of %i right-or-wrong rows that rise at %f and fall at %f", ([rows, rises, falls]) => {
  let coverage = 0;
  for (let rose = 0; rose <= rows; rose++) {
    for (let fell = 0; rose + fell <= rows; fell++) {
      const same = rows - rose - fell;
      const [low, high] = differenceInterval([...Array(rose).fill(1), ...Array(fell).fill(-1), ...Array(same).fill(0)]);
      const ways = factorial(rows) / factorial(rose) / factorial(fell) / factorial(same);
      if (low <= rises - falls && rises - falls <= high)
        coverage += ways * rises ** rose * falls ** fell * (1 - rises - falls) ** same;
    }
  }
  expect(coverage).toBeGreaterThan(0.94);
  if (rows >= 50) expect(coverage).toBeLessThan(0.97);
});
