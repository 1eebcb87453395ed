import { readFileSync } from "node:fs";
import { join } from "node:path";
import yargs from "yargs";
import { badOption } from "../common/errors.js";
import { packageRoot } from "../common/files.js";
import { show } from "../common/secrets.js";
import { isRecord } from "../common/values.js";
import { readConfigFile } from "../config/config-file.js";
import type { Layer } from "../config/layers.js";
import { canonicalName, flagKind, flagOf, typeOf, unknownOption } from "../config/names.js";
import type { Option } from "../config/option.js";
import { type Command, options } from "../config/schema.js";
import { Faults, label } from "../config/setting.js";
import { readJson } from "../config/value-types.js";
import * as recipes from "../recipes/index.js";
import { type JobRequest, jobRequest, loadRecipe } from "../trainer/job.js";
import { checkRecipeOf, nameAmong, ownOptionsOf, recipeOptionName } from "../trainer/recipe-options.js";
import type { CommandDefinition, RecipeDefinition } from "../trainer/recipe-types.js";
import { chat } from "./chat.js";
import { type DoctorFlags, doctorOptions, splitDoctorFlags } from "./doctor-flags.js";
import { exportCommand } from "./export.js";
import { describeDefault, topicsFor } from "./option-help.js";
import { REPORT_SUMMARY } from "./report.js";
import { serve } from "./serve.js";

const SOURCE = "command line";
const HELP_WIDTH = 110;
const FLAG = /^--([A-Za-z_][\w.-]*)(?:=(.*))?$/s;

const COMMANDS: Record<Command, { usage: string; summary: string }> = {
  train: {
    usage: "cohort [train] --model MODEL --data FILE --reward NAME|FILE [options]",
    summary: "Train a model on rows and rewards. This is the default command.",
  },
  eval: {
    usage: "cohort eval --model MODEL --data FILE --reward NAME|FILE [options]",
    summary: "Sample from a model and score its completions, without training.",
  },
  demo: {
    usage: "cohort demo [options]",
    summary: "Train a small model on a built-in task. It has defaults of its own and needs no options.",
  },
  doctor: {
    usage: "cohort doctor [--model MODEL] [--gpus N --gpu-memory GIB] [options]",
    summary: "Check this machine and, given a model, estimate the memory that training it needs.",
  },
};

/** The built-in recipes, in the order of --help. */
export const RECIPES: ReadonlyMap<string, RecipeDefinition> = new Map(
  [recipes.sqlAgent, recipes.videoQa, recipes.ocr, recipes.selfPlay, recipes.symbolicRegression].map(
    ({ definition }) => [definition.name, definition],
  ),
);

const RUN_USAGE = "cohort run FILE [eval] [options]";
/** These read their own arguments. */
const OTHER_COMMANDS = {
  run: { summary: "Run a recipe of your own, from a .js or .ts file. `cohort run FILE --help` lists its options." },
  report: { summary: REPORT_SUMMARY },
  setup: { summary: "Fetch libtorch, and compile the engine unless a prebuilt one suits this machine." },
};
/** These take only their own options. */
const PLAIN_COMMANDS = new Map(Object.entries({ serve, chat, export: exportCommand }) as [string, CommandDefinition][]);
const EVERY_COMMAND = new Map<string, { summary?: string }>([
  ...Object.entries({ ...COMMANDS, ...OTHER_COMMANDS }),
  ...PLAIN_COMMANDS,
  ...RECIPES,
]);

function isCommand(word: string | undefined): word is Command {
  return word !== undefined && Object.hasOwn(COMMANDS, word);
}

function createParser() {
  return yargs().scriptName("cohort").locale("en").help(false).version(false).exitProcess(false).wrap(HELP_WIDTH);
}

/** What the words before the flags ask for. */
interface Subject {
  command: Command;
  words: string[];
  recipe?: RecipeDefinition;
  /** A recipe's command that takes no core options. */
  subcommand?: CommandDefinition;
  /** Options besides the core ones. */
  own: Record<string, Option>;
}

async function subjectOf(argv: string[]): Promise<Subject> {
  const [first = "", file = ""] = argv;
  if (first === "run" && (file === "" || file.startsWith("-")))
    throw badOption(`missing FILE, a recipe's .js or .ts file; the usage is: ${RUN_USAGE}`);
  const plain = PLAIN_COMMANDS.get(first);
  if (plain) return { command: "train", words: [first], subcommand: plain, own: plain.options };
  const recipe = first === "run" ? await loadRecipe(file) : RECIPES.get(first);
  if (!recipe) {
    if (!isCommand(first)) return { command: "train", words: [], own: {} };
    return { command: first, words: [first], own: first === "doctor" ? doctorOptions : {} };
  }
  const words = argv.slice(0, first === "run" ? 2 : 1);
  const [verb = "", { commands = {} }] = [argv[words.length], recipe];
  const subcommand = Object.hasOwn(commands, verb) ? commands[verb]?.definition : undefined;
  if (subcommand || verb === "train" || verb === "eval") words.push(verb);
  if (subcommand) return { command: "train", words, subcommand, own: subcommand.options };
  return { command: verb === "eval" ? verb : "train", words, recipe, own: ownOptionsOf(recipe) };
}

function subcommandHelp({ summary, options }: CommandDefinition, words: string[]): Promise<string> {
  const flags = Object.entries(options).map(([key, { help, type }]) => [
    flagOf(key).slice(2),
    { describe: help, choices: type.choices },
  ]);
  const usage = `cohort ${words.join(" ")} [options]\n\n${summary}`;
  return createParser().usage(usage).options(Object.fromEntries(flags)).getHelp();
}

function recipeUsage({ summary = "", evaluate, commands = {} }: RecipeDefinition, words: string[]) {
  const verbs = [...(evaluate ? ["eval"] : []), ...Object.keys(commands)].join(" | ");
  const name = words.slice(0, words[0] === "run" ? 2 : 1).join(" ");
  return { summary, usage: `cohort ${name}${verbs && ` [${verbs}]`} [options]` };
}

function helpText({ command, words, recipe, subcommand, own }: Subject): Promise<string> {
  if (subcommand) return subcommandHelp(subcommand, words);
  const { usage, summary } = recipe ? recipeUsage(recipe, words) : COMMANDS[command];
  const parser = createParser()
    .usage(`${usage}\n\n${summary}`)
    .epilogue("A flag overrides the config file. --top-k is also --top_k, and a switch is turned off as --no-chat.");
  if (words.length === 0) for (const [name, { summary = "" }] of EVERY_COMMAND) parser.command(name, summary);
  parser.options({
    config: { group: "General:", describe: "Read options from a JSON, YAML or TOML file, or a run's run_config.json." },
    help: { group: "General:", describe: "Show this help." },
    version: { group: "General:", describe: "Show the version." },
  });
  const list = (group: string, name: string, { help, type }: Option, fallback: unknown) =>
    parser.option(flagOf(name).slice(2), {
      group,
      describe: help,
      choices: type.choices,
      defaultDescription: fallback?.toString(),
    });
  const group = recipe ? "Recipe:" : "Doctor:";
  for (const [alias, name] of Object.entries(recipe?.aliases ?? {}))
    list(group, alias, { ...options[name], help: `The same as ${flagOf(name)}.` }, undefined);
  for (const [name, option] of Object.entries(own)) list(group, name, option, option.default);
  const defaults: Record<string, unknown> = {
    ...recipe?.defaults,
    ...recipe?.multiRun?.helpDefaults,
    ...(command === "eval" && recipe?.evalDefaults),
  };
  for (const { title, names } of topicsFor(command)) {
    for (const name of names.filter((name) => !Object.hasOwn(own, name)))
      list(`${title}:`, name, options[name], defaults[name] ?? describeDefault(name, command));
  }
  return parser.getHelp();
}

const kindOf = (name: string, { own }: Subject) => (Object.hasOwn(own, name) ? own[name]?.type.flag : flagKind(name));
const typeIn = (name: string, { own }: Subject) => (Object.hasOwn(own, name) ? own[name]?.type : typeOf(name));

/**
 * yargs guesses at values: it strips quotes, and takes -1e-3 for flags and some words for numbers. This prefix, which no
 * real argument can contain, makes it treat every value as plain text.
 */
const VALUE_MARK = "\0";

interface Words {
  words: string[];
  /** For each option given, how the user last wrote it. */
  spellings: Record<string, string>;
}

function foreignFlag(spelling: string, { own }: Subject): Error {
  return badOption(
    `unknown option ${spelling} (${SOURCE}); this command takes ${Object.keys(own).map(flagOf).join(", ")}`,
  );
}

/** The flag under its snake_case name. `next` is the word after it. */
function normalizeFlag(key: string, value: string | undefined, next: string | undefined, subject: Subject) {
  const { recipe, own } = subject;
  const nameOf = (key: string) => (recipe ? recipeOptionName(recipe, key) : nameAmong(own, key)) ?? canonicalName(key);
  const spelling = `--${key}`;
  const plain = key === "config" ? key : nameOf(key);
  const name = plain ?? (/^no[-_]/.test(key) ? nameOf(key.slice(3)) : undefined);
  if (subject.subcommand && !Object.hasOwn(own, name ?? "")) throw foreignFlag(spelling, subject);
  if (name === undefined) {
    const ownNames = Object.keys({ ...own, ...recipe?.aliases });
    throw unknownOption(spelling, SOURCE, ["config", "help", "version", ...ownNames]);
  }
  const isSwitch = name !== "config" && kindOf(name, subject) === "switch";
  const where = label({ spelling, source: SOURCE });
  if (plain === undefined) {
    if (!isSwitch) throw badOption(`${where}: ${flagOf(name)} takes a value, so it has no --no- form`);
    if (value !== undefined) throw badOption(`${where} takes no value`);
    return { name, word: `--no-${name}` };
  }
  if (value !== undefined) return { name, word: `--${name}=${VALUE_MARK}${value}` };
  if (!isSwitch && (next === undefined || FLAG.test(next)))
    throw badOption(`${where} needs a value; write one that starts with -- as ${spelling}=VALUE`);
  return { name, word: `--${name}` };
}

/** Renames flags, so that all spellings add up in order, and marks each value. A wrong flag is left out, with its values. */
function normalizeWords(argv: string[], subject: Subject, faults: Faults): Words {
  const spellings: Record<string, string> = {};
  let isLeftOut = false;
  const words = argv.flatMap((word, index) => {
    const [, key, value] = FLAG.exec(word) ?? [];
    if (key === undefined) return isLeftOut ? [] : VALUE_MARK + word;
    const flag = faults.attempt(() => normalizeFlag(key, value, argv[index + 1], subject));
    isLeftOut = flag === undefined;
    if (flag) spellings[flag.name] = `--${key}`;
    return flag?.word ?? [];
  });
  return { words, spellings };
}

function unmark(value: unknown): unknown {
  return typeof value === "string" ? value.slice(VALUE_MARK.length) : value;
}

function strayWord(word: string, isFirst: boolean): Error {
  let advice = "options start with --, and a value with spaces needs quotes";
  if (EVERY_COMMAND.has(word)) advice = "a command comes first, before the options";
  else if (isFirst && !word.startsWith("-")) advice = `the commands are ${[...EVERY_COMMAND.keys()].join(", ")}`;
  return badOption(`unexpected word ${show(word)} (${SOURCE}); ${advice}`);
}

/** A user who repeats one of these probably expects every value to be used, so that is an error. */
const MIGHT_ADD_UP = /^(environment|agent|reward_pattern|lora_adapter|questions|expression|(\w+_)?data)$/;

interface Flag {
  name: string;
  where: string;
  isObject?: boolean;
}

/** Objects are merged. Otherwise the last one wins, so that a script's flags can be overridden by adding to them. */
function joinRepeats({ name, where, isObject }: Flag, values: unknown[], faults: Faults, notices: string[]) {
  if (new Set(values).size === 1) return values[0];
  const objects = values.map(readJson);
  if (isObject && objects.every(isRecord)) {
    const entries = objects.flatMap(Object.entries);
    const merged = Object.fromEntries(entries);
    const lost = entries.find(([key, value]) => JSON.stringify(value) !== JSON.stringify(merged[key]));
    if (lost) notices.push(`${where} sets ${JSON.stringify(lost[0])} more than once, and the last value is used`);
    return merged;
  }
  if (MIGHT_ADD_UP.test(name)) faults.add(`${where} is given ${values.length} times, but takes only one value`);
  else notices.push(`${where} is given ${values.length} times, and the last value is used`);
  return values.at(-1);
}

async function parseFlags(argv: string[], subject: Subject): Promise<{ flags: Layer; files: string[] }> {
  const faults = new Faults();
  const { words, spellings } = normalizeWords(argv, subject, faults);
  const names = Object.keys(spellings).filter((name) => name !== "config");
  const lists = names.filter((name) => kindOf(name, subject) === "list");
  const parsed = await createParser()
    .parserConfiguration({ "camel-case-expansion": false })
    .array(lists)
    .parseAsync(words);
  const [stray] = parsed._;
  if (stray !== undefined) {
    // The words may have been meant for another command, so nothing is said of the options' values.
    faults.add(strayWord(String(unmark(stray)), subject.words.length === 0 && stray === words[0]).message);
    faults.throwIfAny();
  }

  const valuesOf = (name: string) => [parsed[name] ?? []].flat().map(unmark);
  const notices: string[] = [];
  const single = (name: string) => {
    const flag = { name, where: label({ spelling: spellings[name] ?? name, source: SOURCE }) };
    return joinRepeats({ ...flag, isObject: typeIn(name, subject)?.isObject }, valuesOf(name), faults, notices);
  };
  const values = Object.fromEntries(names.map((name) => [name, lists.includes(name) ? valuesOf(name) : single(name)]));
  if (subject.subcommand) faults.throwIfAny();
  const flags = { source: SOURCE, values, spellings, faults: faults.messages, notices };
  return { flags, files: valuesOf("config").map(String) };
}

export type ParsedArguments =
  | JobRequest
  | { command: "demo"; layers: Layer[] }
  | { command: "doctor"; layers: Layer[]; doctor: DoctorFlags }
  | { subcommand: CommandDefinition; flags: Layer }
  | { text: string };

/** The command and its layers of options (flags, then config files, the last one first), or the text to print instead. */
export async function parseArguments(argv: string[]): Promise<ParsedArguments> {
  const [first, second] = argv;
  if (first === "run" && (second === "--help" || second === "-h"))
    return { text: `${RUN_USAGE}\n\n${OTHER_COMMANDS.run.summary}` };
  const subject = await subjectOf(argv);
  const { command, recipe, subcommand } = subject;
  if (first === "help" || argv.includes("--help") || argv.includes("-h")) return { text: await helpText(subject) };
  if (argv.includes("--version")) {
    return { text: JSON.parse(readFileSync(join(packageRoot, "package.json"), "utf8")).version };
  }
  const { flags, files } = await parseFlags(argv.slice(subject.words.length), subject);
  if (subcommand) return { subcommand, flags };
  const layers = [flags];
  for (const file of files.reverse()) layers.push({ source: file, values: await readConfigFile(file) });
  for (const layer of layers) {
    const advice = (name: string) =>
      `run it as: cohort ${RECIPES.has(name) ? name : "run FILE"} --config ${layer.source}`;
    checkRecipeOf(layer, recipe?.name, advice);
  }
  if (command === "demo") return { command, layers };
  if (command !== "doctor") return jobRequest(command, layers, recipe);
  const { doctor, rest } = splitDoctorFlags(flags);
  return { command, layers: [rest, ...layers.slice(1)], doctor };
}
