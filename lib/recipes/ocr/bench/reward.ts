import type { RewardFunction } from "../../../index.js";
import { Output } from "../checks/output.js";
import { runTest } from "../checks/run.js";
import { type BenchRewardName, scoredPageOf } from "../reward-row.js";
import { countsOf } from "./statistics.js";

type Verdicts = { type: string; jsonl: string; passed: boolean }[];

/** A reward that runs the page's tests. One that cannot be decided fails the call, so it is never taken for a 0. */
export function benchReward(name: BenchRewardName, rewardOf: (verdicts: Verdicts) => number): RewardFunction {
  return async ({ completion, row }) => {
    const { tests, scoring, isBlank, countedBy } = scoredPageOf(row);
    if (tests.length === 0) return null;
    const output = new Output(completion, scoring);
    const verdicts: Verdicts = [];
    for (const test of tests) {
      verdicts.push({
        type: test.type,
        jsonl: test.jsonl,
        passed: (await runTest(test, output, isBlank)) === undefined,
      });
    }
    return { reward: rewardOf(verdicts), metrics: countedBy === name ? countsOf(verdicts) : {} };
  };
}
