// The built-in rewards, by name.
import { badOption, messageOf } from "../../../common/errors.js";
import { tryParse } from "../../../common/json.js";
import { pooledReward } from "../pooled.js";
import type { Reward, ScorerOptions } from "../reward.js";
import { judgeReward } from "./judge/index.js";
import { findMarks, type Mark } from "./marks.js";
import { readAnswer } from "./math/answer.js";
import { markedAnswer } from "./math/final-answer.js";
import { mathReward } from "./math/index.js";
import { compareWithoutAlgebra } from "./math/verdict.js";
import { builtIn, type InputWithReply, referencesIn } from "./reward.js";

/** Longer than this, a line or sentence is more reasoning and not an answer. */
const MAX_ANSWER_WORDS = 12;
/** Room for units, as in "\boxed{72} paper clips." */
const MAX_TRAILING_WORDS = 3;

function count(text: string, part: string): number {
  return text.split(part).length - 1;
}

function wordCount(text: string): number {
  return text.match(/[\p{L}\p{N}]+/gu)?.length ?? 0;
}

/** Allows one block of thinking, at the very start. Some chat templates write its opening tag for the model. */
function thinksProperly(completion: string): boolean {
  const opensFirst = completion.trimStart().startsWith("<think>");
  return count(completion, "<think>") === Number(opensFirst) && count(completion, "</think>") <= 1;
}

function agree(reply: string, ...marks: [Mark, Mark]): boolean {
  const [a, b] = marks.map((mark) => readAnswer(markedAnswer(reply, mark) ?? mark.content));
  return a !== undefined && b !== undefined && compareWithoutAlgebra(a, b) === true;
}

/** Whether a completion marks exactly one final answer, and ends there. */
function isWellFormatted({ completion, reply }: InputWithReply): boolean {
  const marks = findMarks(reply);
  const last = marks.at(-1);
  if (!last || !thinksProperly(completion)) return false;

  const tags = count(reply, "<answer>");
  if (tags > 1 || tags !== count(reply, "</answer>") || count(reply, "\\boxed") > 1) return false;
  // Many models are taught to end with "#### 72\nThe answer is: 72", which is one answer. Repeating a mark is not.
  if (new Set(marks.map(({ kind }) => kind)).size < marks.length) return false;
  if (!marks.slice(0, -1).every((mark) => agree(reply, mark, last))) return false;

  const trailing = reply.slice(last.end);
  if (last.kind === "boxed") {
    const units = /^[^\n.!?\d]*/.exec(trailing)?.[0] ?? "";
    return wordCount(units) <= MAX_TRAILING_WORDS && wordCount(trailing.slice(units.length)) === 0;
  }
  if (wordCount(trailing) > 0) return false;
  return last.kind === "tag" || (wordCount(last.content) <= MAX_ANSWER_WORDS && !/ or \W{0,3}\d/.test(last.content));
}

type OpenReward = (options: ScorerOptions) => Reward | Promise<Reward>;

function exact({ answerColumn }: ScorerOptions): Reward {
  const column = { reward: "exact", column: answerColumn };
  function isRight({ reply, finishReason, row }: InputWithReply): boolean {
    // A reply that was cut off at "Paris" may have gone on to "Paris, Texas".
    const isCut = finishReason === "length";
    const marked = findMarks(reply, isCut).findLast(({ kind }) => kind !== "sentence")?.content;
    const given = [marked, isCut ? undefined : reply.trim()].map((text) => text?.normalize());
    return referencesIn(row, "This row", column).some((reference) => given.includes(reference.normalize()));
  }
  return { ...builtIn("exact", isRight), checkRow: (row, where) => void referencesIn(row, where, column) };
}

function isJson(input: InputWithReply): boolean {
  const reply = input.reply.trim();
  const fence = reply.endsWith("```") ? /^```(?:json)?/i.exec(reply) : null;
  const value = tryParse(fence ? reply.slice(fence[0].length, -3) : reply);
  return typeof value === "object" && value !== null;
}

function length({ targetLength = 0, maxCompletionLength }: ScorerOptions): Reward {
  if (targetLength > maxCompletionLength) {
    throw badOption(
      `--target-length ${targetLength} cannot be reached with --max-completion-length ${maxCompletionLength}.`,
    );
  }
  // Scaled by the widest possible miss, so that the reward has no plateau.
  const widest = Math.max(targetLength, maxCompletionLength - targetLength);
  const closeness = ({ completionIds }: InputWithReply) => 1 - Math.abs(completionIds.length - targetLength) / widest;
  return builtIn("length", (input) => Math.max(0, closeness(input)));
}

function compilePattern(pattern: string | undefined): RegExp {
  if (!pattern) throw badOption('The reward "regex" needs --reward-pattern.');
  const [prefix = "", flags] = /^\(\?([imsu]+)\)/.exec(pattern) ?? [];
  try {
    return new RegExp(pattern.slice(prefix.length), flags);
  } catch (error) {
    throw badOption(`--reward-pattern is not a JavaScript pattern. ${messageOf(error)}`);
  }
}

/** In workers, because a user's pattern can backtrack for ever. */
function regex(options: ScorerOptions): Promise<Reward> {
  return pooledReward('The reward "regex"', { name: "regex", pattern: compilePattern(options.rewardPattern) }, options);
}

export const BUILT_IN: ReadonlyMap<string, OpenReward> = new Map<string, OpenReward>([
  ["math", mathReward],
  ["exact", exact],
  ["format", () => builtIn("format", (input) => input.finishReason === "stop" && isWellFormatted(input))],
  ["regex", regex],
  ["json", () => builtIn("json", isJson)],
  ["length", length],
  ["eos", () => builtIn("eos", ({ finishReason }) => finishReason === "stop")],
  ["judge", judgeReward],
]);
