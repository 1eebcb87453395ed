import { CohortError, messageOf } from "../../shared/errors.js";
import type { RewardInput } from "../../shared/reward-types.js";
import { localReward, perCompletion } from "../invoke.js";
import { pooledReward } from "../pooled.js";
import type { Reward, ScorerOptions } from "../reward.js";
import { isWellFormatted } from "./format.js";
import { afterThinking, findMarks } from "./marks.js";
import { finalAnswer, referenceAnswer } from "./math.js";
import { referenceReward } from "./reference.js";

type OpenReward = (options: ScorerOptions) => Reward | Promise<Reward>;

function passOrFail(name: string, passes: (input: RewardInput) => boolean): OpenReward {
  return () => localReward(perCompletion(name, (input) => Number(passes(input))));
}

function math({ answerColumn }: ScorerOptions): Reward {
  return referenceReward({
    name: "math",
    column: answerColumn,
    read: referenceAnswer,
    needs: 'a number, a formula or a solution that ends in one (for text, use the reward "exact")',
    candidates: (completion) => [finalAnswer(completion)],
  });
}

function exact({ answerColumn }: ScorerOptions): Reward {
  return referenceReward({
    name: "exact",
    column: answerColumn,
    read: (reference) => reference.trim() || undefined,
    needs: "some text",
    candidates(completion) {
      const reply = afterThinking(completion);
      return [reply.trim(), findMarks(reply).findLast(({ kind }) => kind !== "sentence")?.content];
    },
  });
}

function isJson({ completion }: RewardInput): boolean {
  const reply = afterThinking(completion).trim();
  const fence = reply.endsWith("```") ? /^```(?:json)?/i.exec(reply) : null;
  try {
    const value: unknown = JSON.parse(fence ? reply.slice(fence[0].length, -3) : reply);
    return typeof value === "object" && value !== null;
  } catch {
    return false;
  }
}

function length({ targetLength = 0, maxCompletionLength }: ScorerOptions): Reward {
  if (targetLength > maxCompletionLength) {
    throw new CohortError(
      "BAD_OPTION",
      `--target-length ${targetLength} cannot be reached with --max-completion-length ${maxCompletionLength}.`,
    );
  }
  // Scaled by the widest possible miss, so that no stretch of lengths scores the same.
  const widest = Math.max(targetLength, maxCompletionLength - targetLength);
  const closeness = ({ completionIds }: RewardInput) => 1 - Math.abs(completionIds.length - targetLength) / widest;
  return localReward(perCompletion("length", (input) => Math.max(0, closeness(input))));
}

function compilePattern(pattern: string | undefined): RegExp {
  if (!pattern) throw new CohortError("BAD_OPTION", 'The reward "regex" needs --reward-pattern.');
  const [prefix = "", flags] = /^\(\?([imsu]+)\)/.exec(pattern) ?? [];
  try {
    return new RegExp(pattern.slice(prefix.length), flags);
  } catch (error) {
    throw new CohortError("BAD_OPTION", `--reward-pattern is not a JavaScript pattern. ${messageOf(error)}`);
  }
}

/** In workers, because a user's pattern can backtrack for ever. */
function regex(options: ScorerOptions): Promise<Reward> {
  return pooledReward('The reward "regex"', { name: "regex", pattern: compilePattern(options.rewardPattern) }, options);
}

export const BUILT_IN: ReadonlyMap<string, OpenReward> = new Map([
  ["math", math],
  ["exact", exact],
  [
    "format",
    passOrFail("format", ({ completion, finishReason }) => finishReason === "stop" && isWellFormatted(completion)),
  ],
  ["regex", regex],
  ["json", passOrFail("json", isJson)],
  ["length", length],
  ["eos", passOrFail("eos", ({ finishReason }) => finishReason === "stop")],
]);
