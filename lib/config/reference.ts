import {
  ALGORITHM_DEFAULTS,
  COMMAND_DEFAULTS,
  type Command,
  foreignTo,
  namesOf,
  type OptionName,
  options,
  type RunConfig,
  topics,
} from "./schema.js";

/** The options that a command uses, by topic. */
export function topicsFor(command: Command): { title: string; names: OptionName[] }[] {
  return topics
    .map((topic) => ({
      title: topic.title,
      names: command === "eval" && topic.trainingOnly ? [...(topic.alsoInEval ?? [])] : namesOf(topic),
    }))
    .filter(({ names }) => names.length > 0);
}

function formatValue(value: unknown): string {
  return typeof value === "number" && value > 0 && value < 1e-3 ? value.toExponential() : String(value);
}

/** Such as "8 (rloo: 2)". Undefined for an option that is unset or empty by default. */
export function describeDefault(name: OptionName, command: Command): string | undefined {
  const value = COMMAND_DEFAULTS[command][name] ?? options[name].default;
  if (value === null || Array.isArray(value)) return undefined;
  const exceptions = Object.entries(ALGORITHM_DEFAULTS).flatMap(([algorithm, defaults]) =>
    name in defaults && !foreignTo(algorithm as RunConfig["algorithm"]).includes(name)
      ? [` (${algorithm}: ${formatValue(defaults[name])})`]
      : [],
  );
  return formatValue(value) + exceptions.join("");
}
