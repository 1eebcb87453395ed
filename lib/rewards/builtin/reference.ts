import { CohortError } from "../../shared/errors.js";
import type { Row } from "../../shared/values.js";
import { presentable } from "../../workers/describe-error.js";
import { localReward, perCompletion } from "../invoke.js";
import type { Reward } from "../reward.js";

interface Comparison {
  name: string;
  column: string;
  /** A reference in the form that is compared, or undefined if it is of no use. */
  read(reference: string): string | undefined;
  /** What `read` accepts, for the message when it does not. */
  needs: string;
  /** The readings of a completion, of which one must equal a reference. */
  candidates(completion: string): (string | undefined)[];
}

function referencesIn(row: Row, where: string, { name, column, read, needs }: Comparison): string[] {
  const refuse = (problem: string) => new CohortError("BAD_DATA", `${where}: the reward "${name}" ${problem}`);
  const columns = Object.keys(row);
  const key = columns.includes(column) ? column : columns.find((each) => each.toLowerCase() === column.toLowerCase());
  if (key === undefined) {
    throw refuse(`needs the column "${column}", but the row has ${columns.join(", ")}. Name it with --answer-column.`);
  }
  const cell = row[key];
  return (Array.isArray(cell) && cell.length > 0 ? cell : [cell]).map((value: unknown) => {
    if (Number.isInteger(value) && !Number.isSafeInteger(value)) {
      throw refuse(`cannot trust ${value} in the column "${key}": so large a number loses digits. Write it as text.`);
    }
    const isScalar = ["string", "number", "bigint", "boolean"].includes(typeof value);
    const reference = isScalar ? read(String(value)) : undefined;
    if (reference !== undefined) return reference;
    const nested = Array.isArray(value) ? "a list" : "an object";
    const found = isScalar
      ? `"${presentable(String(value))}"`
      : value === null || value === undefined
        ? "nothing"
        : nested;
    throw refuse(`found ${found} in the column "${key}", where it needs ${needs}.`);
  });
}

/** Scores 1 if the completion gives the row's answer, or one of its list of answers, and 0 if not. */
export function referenceReward(comparison: Comparison): Reward {
  const code = perCompletion(comparison.name, ({ completion, row }) => {
    const candidates = comparison.candidates(completion);
    return Number(referencesIn(row, "This row", comparison).some((reference) => candidates.includes(reference)));
  });
  return { ...localReward(code), checkRow: (row, where) => void referencesIn(row, where, comparison) };
}
