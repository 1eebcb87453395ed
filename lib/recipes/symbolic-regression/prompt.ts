// What the model is told about a table: how many inputs it has, and which operators suit them. Never a number.
import { FUNCTIONS, type FunctionName, type Operator } from "./expression/tree.js";

/** `+` stands for both signs. */
export const PROMPT_ARITHMETIC = ["*", "+", "/", "**"] as const;

const DOMAINS: Partial<Record<FunctionName, (value: number) => boolean>> = {
  log: (value) => value > 0,
  sqrt: (value) => value >= 0,
  asin: (value) => Math.abs(value) <= 1,
  tan: (value) => Math.abs(Math.cos(value)) > 1e-6,
};

/** Arithmetic, and the functions that are defined for every value of every input. */
export function safeOperators(inputs: readonly Float64Array[]): Operator[] {
  const isSafe = (name: FunctionName) => inputs.every((column) => column.every(DOMAINS[name] ?? (() => true)));
  return [...PROMPT_ARITHMETIC, ...FUNCTIONS.filter(isSafe)];
}

export function promptFor(inputs: number, operators: readonly Operator[]): string {
  const variables = Array.from({ length: inputs }, (_, place) => `x_${place + 1}`);
  return `\nvars: ${variables.join(", ")}\noper: ${operators.join(", ")}\ncons: C\nexpr:`;
}
