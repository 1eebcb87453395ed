// Calls a reward's code and checks what it returns, alike in a worker and in the caller's process.
import { inspect } from "node:util";
import type { RewardFunction, RewardInput } from "../../common/reward-types.js";
import { describeError, presentable } from "../../common/secrets.js";
import { at, isRecord } from "../../common/values.js";
import type { Reward, Score } from "./reward.js";

const MAX_METRICS = 100;
const MAX_METRIC_NAME = 100;

export interface RewardCode {
  name: string;
  group: boolean;
  /** Takes the one input, or for a group all of them. */
  call(inputs: RewardInput[]): unknown;
  /** The file that holds the code, to find an error's line. */
  url?: string;
}

export function failed(name: string, reason: string): Score {
  return { value: null, metrics: {}, failure: `reward "${name}" ${reason}` };
}

function show(value: unknown): string {
  return presentable(inspect(value, { depth: 1, maxArrayLength: 5, maxStringLength: null }));
}

function adviceOn(value: unknown): string {
  if (typeof value === "boolean") return "return 1 or 0, as in Number(isRight)";
  if (typeof value === "number") return "a reward must be finite";
  if (value === undefined) return "return a number, or null if the reward does not apply";
  return "return a number, null or { reward, metrics }";
}

export function toScore(name: string, result: unknown): Score {
  const { reward, metrics = {} } = isRecord(result) && "reward" in result ? result : { reward: result };
  if (reward !== null && !(typeof reward === "number" && Number.isFinite(reward))) {
    return failed(name, `returned ${show(result)}; ${adviceOn(reward)}`);
  }
  if (!isRecord(metrics) || Symbol.iterator in metrics) {
    return failed(name, `returned the metrics ${show(metrics)}; give a plain object of numbers`);
  }
  const entries = Object.entries(metrics);
  if (entries.length > MAX_METRICS || entries.some(([key]) => key.length > MAX_METRIC_NAME)) {
    return failed(name, `returned over ${MAX_METRICS} metrics, or a name of over ${MAX_METRIC_NAME} characters`);
  }
  const bad = entries.find(([, value]) => !Number.isFinite(value));
  if (bad) return failed(name, `returned ${show(bad[1])} for the metric ${show(bad[0])}; give a finite number`);
  return { value: reward, metrics: Object.fromEntries(entries) as Record<string, number> };
}

export async function invoke({ name, group, call, url }: RewardCode, inputs: RewardInput[]): Promise<Score[]> {
  let reason: string;
  try {
    const returned = await call([...inputs]);
    if (!group) return [toScore(name, returned)];
    if (Array.isArray(returned) && returned.length === inputs.length) {
      return (await Promise.all(returned)).map((result) => toScore(name, result));
    }
    const what = Array.isArray(returned) ? `an array of ${returned.length}` : show(returned);
    reason = `returned ${what} for a group of ${inputs.length}; return an array with one result for each completion`;
  } catch (error) {
    reason = `threw ${describeError(error, url)}`;
  }
  return inputs.map(() => failed(name, reason));
}

/** Copies lists and plain objects. Anything else, such as a picture's bytes, is shared. */
export function copyOf<Value>(value: Value): Value {
  if (Array.isArray(value)) return value.map(copyOf) as Value;
  if (!isRecord(value) || ![Object.prototype, null].includes(Object.getPrototypeOf(value))) return value;
  return Object.fromEntries(Object.entries(value).map(([name, member]) => [name, copyOf(member)])) as Value;
}

/** A user's reward that runs in this process. What it changes in one input reaches no other, nor the run. */
export function localReward(code: RewardCode): Reward {
  return { group: code.group, score: (inputs) => invoke(code, inputs.map(copyOf)) };
}

export function perCompletion(name: string, reward: RewardFunction): RewardCode {
  return { name, group: false, call: (inputs) => reward(at(inputs, 0)) };
}
