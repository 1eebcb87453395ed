// Writes docs/options.md and docs/options.schema.json from the option schema: npx tsx scripts/option-docs.ts

import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { z } from "zod";
import { markdownTable } from "../bench/shared/table.js";
import { RECIPES } from "../lib/cli/arguments.js";
import { describeDefault, topicsFor } from "../lib/cli/option-help.js";
import { packageRoot } from "../lib/common/files.js";
import { folds } from "../lib/config/folded-options.js";
import { FORMAT_VERSION, HAS_CHATS } from "../lib/config/layers.js";
import type { Option } from "../lib/config/option.js";
import { COMMAND_DEFAULTS, optionNames, options } from "../lib/config/schema.js";
import { ignoredGroups, refusedGroups, type TrlOnlyGroup } from "../lib/config/trl-only.js";
import type { ValueType } from "../lib/config/value-types.js";
import { ownOptionsOf } from "../lib/trainer/recipe-options.js";

const INTRODUCTION = `# Options

<!-- Generated from lib/config by \`npx tsx scripts/option-docs.ts\`. -->

An option that TRL's \`GRPOConfig\`, \`RLOOConfig\` or \`SFTConfig\` has keeps its name, meaning and default here, except
as [Coming from TRL](coming-from-trl.md) says. An unknown option is an error that names the nearest one.

| Where | Spelling |
|---|---|
| Command line | \`--num-generations 4\`, \`--num_generations=4\` |
| \`--config FILE\` (JSON, YAML or TOML, up to 1 MiB) | \`num_generations: 4\` |
| Library | \`num_generations: 4\`, \`numGenerations: 4\` |

A flag overrides a config file, a later file an earlier one, and any file the defaults. Relative paths are relative to
the working directory, in a file too. [options.schema.json](options.schema.json) lets an editor check a file.

| Kind of value | On the command line |
|---|---|
| Switch | \`--chat\`, \`--chat false\`, \`--no-chat\` |
| List | \`--reward math --reward format\`, \`--reward-weights 1 -0.5\`; it replaces a file's list |
| Object | \`--chat-template-kwargs '{"enable_thinking": false}'\` |
| Text that starts with \`--\` | \`--stop-strings=--end\` |
| Unset, for anything but text | \`--min-p none\` (in a file, \`null\`) |

Each run writes all its options to \`run_config.json\`, which works as a \`--config\` file. A resumed run must keep the
options marked †, and the number of completions in a step and in a sampled batch, however these are divided.

\`cohort eval\` takes its rows from \`data\` or \`eval_data\`, allows one completion per prompt and temperature 0, and has
no rules on batch sizes.
Its default \`output_dir\` is \`${COMMAND_DEFAULTS.eval.output_dir}\`, also with a training run's \`run_config.json\`.`;

const code = (name: string) => `\`${name}\``;

function optionRow(name: string, { aliases, changesMaths, help, type }: Option, fallback = "unset"): string[] {
  return [
    code(name) + (changesMaths ? " †" : ""),
    type.choices?.map(code).join(", ") ?? type.expected,
    fallback,
    help + (aliases ? ` Also ${aliases.map(code).join(", ")}.` : ""),
  ];
}

function reasonTable(groups: readonly TrlOnlyGroup[]): string {
  return markdownTable(
    ["Options", "Why"],
    groups.map((group) => [Object.keys(group.options).map(code).join(", "), group.reason]),
  );
}

function referencePage(): string {
  const sections = [
    INTRODUCTION,
    ...topicsFor("train").flatMap(({ title, names }) => [
      `## ${title}`,
      markdownTable(
        ["Option", "Value", "Default", "Meaning"],
        names.map((name) => optionRow(name, options[name], describeDefault(name, "train"))),
      ),
    ]),
    ...[...RECIPES].flatMap(([name, recipe]) => [
      `## The recipe [${name}](${name}.md)`,
      markdownTable(
        ["Option", "Value", "Default", "Meaning"],
        Object.entries(ownOptionsOf(recipe)).map(([own, option]) => optionRow(own, option, option.default?.toString())),
      ),
      `Other spellings: ${Object.entries(recipe.aliases ?? {})
        .map(([alias, core]) => `${code(alias)} for ${code(core)}`)
        .join(", ")}.`,
      `Its own defaults: ${Object.entries(recipe.defaults ?? {})
        .map(([core, value]) => `${code(core)} ${value}`)
        .join(", ")}.`,
    ]),
    "## TRL options that set the ones above",
    markdownTable(
      ["Option", "Meaning"],
      [...folds].map(([name, { help }]) => [code(name), help]),
    ),
    "## TRL options that are ignored",
    "Each gets a one-line notice, unless its value is TRL's default or asks for what happens anyway.",
    reasonTable(ignoredGroups),
    "## TRL options that are refused",
    "A value that would change the training is an error. An 8-bit or 4-bit AdamW gets a notice and runs in float32.",
    reasonTable(refusedGroups),
  ];
  return `${sections.join("\n\n")}\n`;
}

function property(type: ValueType<unknown>, meta: Record<string, unknown>): z.ZodType {
  return (type.fileSchema ?? type.schema).optional().meta(meta);
}

function jsonSchema(): string {
  const shape: Record<string, z.ZodType> = {
    $schema: z.string().optional(),
    format_version: z.literal(FORMAT_VERSION).optional(),
    [HAS_CHATS]: z.boolean().optional(),
  };
  for (const name of optionNames) {
    const { type, help, aliases = [], default: fallback } = options[name];
    shape[name] = property(type, { description: help, default: fallback });
    for (const alias of aliases) shape[alias] = property(type, { description: `The same as ${name}.` });
  }
  for (const [name, { type, help }] of folds) shape[name] = property(type, { description: help });
  for (const group of [...ignoredGroups, ...refusedGroups]) {
    const description = `A TRL option that is not used: ${group.reason}.`;
    for (const name of Object.keys(group.options)) shape[name] = z.unknown().optional().meta({ description });
  }
  return `${JSON.stringify(z.toJSONSchema(z.strictObject(shape).meta({ title: "Cohort options" })), null, 2)}\n`;
}

/** The text of each generated file, by its path in the package. */
export function optionDocs(): Record<string, string> {
  return { "docs/options.md": referencePage(), "docs/options.schema.json": jsonSchema() };
}

if (import.meta.url === pathToFileURL(process.argv[1] ?? "").href) {
  for (const [path, text] of Object.entries(optionDocs())) writeFileSync(join(packageRoot, path), text);
}
