import { Template } from "@huggingface/jinja";
import { isRecord } from "../shared/values.js";

/** Turns of loops, calls of macros and items of ranges in one rendering. Real templates take a few per message. */
const maxSteps = 500_000;

function statementsOf(source: string): unknown[] {
  return new Template(source).parsed.body;
}

function countStepsIn(node: unknown): void {
  if (typeof node !== "object" || node === null) return;
  for (const child of node instanceof Map ? node.values() : Object.values(node)) countStepsIn(child);
  if (isRecord(node) && (node.type === "For" || node.type === "Macro") && Array.isArray(node.body)) {
    node.body.unshift(...statementsOf("{{ cohort_step() }}"));
  }
}

/**
 * Compiles Jinja source that nobody vouches for. Rendering throws after a fixed amount of work; counting work instead
 * of time gives the same verdict on a busy machine.
 */
export function compileBounded(source: string): (variables: Record<string, unknown>) => string {
  // Python's Jinja turns every kind of line end into "\n".
  const template = new Template(source.replace(/\r\n?/g, "\n"));
  countStepsIn(template.parsed);
  template.parsed.body.unshift(...statementsOf("{% set range = cohort_range %}"));

  return (variables) => {
    let stepsLeft = maxSteps;
    const spend = (steps: number): void => {
      stepsLeft -= steps;
      if (!(stepsLeft >= 0)) throw new Error(`it did not finish within ${maxSteps} steps`);
    };
    const range = (first: number, second?: number, step = 1): number[] => {
      const [start, stop] = second === undefined ? [0, first] : [first, second];
      const length = Math.max(0, Math.ceil((stop - start) / step));
      spend(length);
      return Array.from({ length }, (_, index) => start + index * step);
    };
    return template.render({ ...variables, cohort_step: () => spend(1), cohort_range: range });
  };
}
