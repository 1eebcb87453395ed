import { badModel, type CohortError } from "../common/errors.js";
import { isRecord } from "../common/values.js";

const MAX_LAYERS = 1024;

/** Typed reads from a model's config.json. A null field counts as absent, as it does in transformers. */
export class ConfigFields {
  constructor(
    private readonly values: Record<string, unknown>,
    private readonly path: string,
  ) {}

  refusal(reason: string): CohortError {
    return badModel(`${this.path}: ${reason}.`);
  }

  raw(name: string): unknown {
    return this.values[name] ?? undefined;
  }

  size(name: string, fallback?: number): number {
    const fits = (value: unknown): value is number =>
      Number.isInteger(value) && Number(value) > 0 && Number(value) <= 2 ** 24;
    return this.read(name, fallback, fits, "a whole number from 1 to 16777216");
  }

  number(name: string, fallback?: number): number {
    return this.read(name, fallback, (value): value is number => typeof value === "number" && value > 0, "above 0");
  }

  flag(name: string, fallback: boolean): boolean {
    return this.read(name, fallback, (value) => typeof value === "boolean", "true or false");
  }

  indexes(name: string, fallback: number[]): number[] {
    const fits = (value: unknown): value is number[] =>
      Array.isArray(value) && value.every((item) => Number.isInteger(item) && item >= 0 && item <= 2 ** 24);
    return this.read(name, fallback, fits, "a list of whole numbers");
  }

  /** As many of `layer` as the field says. */
  layers<Layer>(name: string, fallback: number | undefined, layer: Layer): Layer[] {
    const count = this.size(name, fallback);
    if (count > MAX_LAYERS) throw this.refusal(`${count} layers are more than the ${MAX_LAYERS} allowed`);
    return Array(count).fill(layer);
  }

  /** These fields, with `defaults` for those that are absent. */
  over(defaults: Record<string, unknown>): ConfigFields {
    const present = Object.entries(this.values).filter(([, value]) => value !== null);
    return new ConfigFields({ ...defaults, ...Object.fromEntries(present) }, this.path);
  }

  /** A nested object, or undefined if it is absent or empty. */
  section(name: string): ConfigFields | undefined {
    const values = this.read(name, {}, isRecord, "an object");
    return Object.keys(values).length > 0 ? new ConfigFields(values, `${this.path}, ${name}`) : undefined;
  }

  /** Refuses a setting that the engine does not implement. An absent field is fine. */
  allowOnly(name: string, ...allowed: unknown[]): void {
    const value = this.raw(name);
    if (value === undefined || allowed.includes(value)) return;
    throw this.refusal(`${name} is ${JSON.stringify(value)}, which is not supported`);
  }

  private read<T>(name: string, fallback: T | undefined, fits: (value: unknown) => value is T, expected: string): T {
    const value = this.raw(name) ?? fallback;
    if (fits(value)) return value;
    throw this.refusal(
      value === undefined ? `${name} is missing` : `${name} must be ${expected}, not ${JSON.stringify(value)}`,
    );
  }
}
