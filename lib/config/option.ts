import type { ValueType } from "./value-types.js";

export interface Option<T = unknown> {
  type: ValueType<T>;
  default: T;
  help: string;
  aliases?: string[];
  /** Another value would give other weights, so a resumed run has to keep this one. */
  changesMaths?: boolean;
}

type Details = Pick<Option, "aliases" | "changesMaths">;

export function option<T>(type: ValueType<T>, fallback: NoInfer<T>, help: string, details: Details = {}): Option<T> {
  return { type, default: fallback, help, ...details };
}

/** An option that a resumed run has to keep. */
export function mathsOption<T>(type: ValueType<T>, fallback: NoInfer<T>, help: string): Option<T> {
  return option(type, fallback, help, { changesMaths: true });
}
