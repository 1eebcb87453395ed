import { readFileSync } from "node:fs";
import { join } from "node:path";
import yargs from "yargs";
import { type Command, type Layer, readConfigFile } from "../config/index.js";
import { canonicalName, flagKind, flagOf, unknownOption } from "../config/names.js";
import { describeDefault, topicsFor } from "../config/reference.js";
import { options } from "../config/schema.js";
import { badOption, label, show } from "../config/setting.js";
import { packageRoot } from "../shared/paths.js";
import { type DoctorFlags, doctorFlagName, doctorOptions, splitDoctorFlags } from "./doctor-flags.js";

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

function isCommand(word: string | undefined): word is Command {
  return word !== undefined && Object.hasOwn(COMMANDS, word);
}

function createParser() {
  return yargs().scriptName("cohort").locale("en").help(false).version(false).exitProcess(false).wrap(HELP_WIDTH);
}

function helpText(command: Command, listCommands: boolean): Promise<string> {
  const parser = createParser()
    .usage(`${COMMANDS[command].usage}\n\n${COMMANDS[command].summary}`)
    .epilogue("A flag overrides the config file. --top-k is also --top_k, and a switch is turned off as --no-chat.");
  if (listCommands) for (const [name, { summary }] of Object.entries(COMMANDS)) parser.command(name, summary);
  parser.options({
    config: { group: "General:", describe: "Read options from a JSON, YAML or TOML file, or a run's run_config.json." },
    help: { group: "General:", describe: "Show this help." },
    version: { group: "General:", describe: "Show the version." },
  });
  for (const [name, { help }] of Object.entries(command === "doctor" ? doctorOptions : {})) {
    parser.option(flagOf(name).slice(2), { group: "Doctor:", describe: help });
  }
  for (const { title, names } of topicsFor(command)) {
    for (const name of names) {
      const { help, type } = options[name];
      parser.option(flagOf(name).slice(2), {
        group: `${title}:`,
        describe: help,
        choices: type.choices,
        defaultDescription: describeDefault(name, command),
      });
    }
  }
  return parser.getHelp();
}

/**
 * yargs guesses at values: it strips quotes, and takes -1e-3 for flags and some words for numbers. With this in front,
 * which no real argument can hold, each is a plain word to it.
 */
const VALUE_MARK = "\0";

interface Words {
  words: string[];
  /** For each option given, how the user last wrote it. */
  spellings: Record<string, string>;
}

/** Gives each flag its snake_case name, so that all spellings add up in order, and marks each value. */
function normalizeWords(argv: string[], command: Command): Words {
  const spellings: Record<string, string> = {};
  const ownNames = command === "doctor" ? Object.keys(doctorOptions) : [];
  const words = argv.map((word, index) => {
    const [, key, value] = FLAG.exec(word) ?? [];
    if (key === undefined) return VALUE_MARK + word;
    const spelling = `--${key}`;
    const own = command === "doctor" ? doctorFlagName(key) : undefined;
    const plain = key === "config" ? key : (own ?? canonicalName(key));
    const name = plain ?? (/^no[-_]/.test(key) ? canonicalName(key.slice(3)) : undefined);
    if (name === undefined) throw unknownOption(spelling, SOURCE, ["config", "help", "version", ...ownNames]);
    spellings[name] = spelling;
    const isSwitch = name !== "config" && (own ? doctorOptions[own].type.flag : flagKind(name)) === "switch";
    const where = label({ spelling, source: SOURCE });
    if (plain === undefined) {
      if (!isSwitch) throw badOption(`${where}: ${flagOf(name)} takes a value, so it has no --no- form`);
      if (value !== undefined) throw badOption(`${where} takes no value`);
      return `--no-${name}`;
    }
    if (value !== undefined) return `--${name}=${VALUE_MARK}${value}`;
    const next = argv[index + 1];
    if (!isSwitch && (next === undefined || FLAG.test(next))) {
      throw badOption(`${where} needs a value; write one that starts with -- as ${spelling}=VALUE`);
    }
    return `--${name}`;
  });
  return { words, spellings };
}

function unmark(value: unknown): unknown {
  return typeof value === "string" ? value.slice(VALUE_MARK.length) : value;
}

function strayWord(word: string, isFirst: boolean): Error {
  let advice = "options start with --, and a value with spaces needs quotes";
  if (isCommand(word)) advice = "a command comes first, before the options";
  else if (isFirst && !word.startsWith("-")) advice = `the commands are ${Object.keys(COMMANDS).join(", ")}`;
  return badOption(`unexpected word ${show(word)} (${SOURCE}); ${advice}`);
}

async function parseFlags(
  argv: string[],
  command: Command,
  afterCommand: boolean,
): Promise<{ flags: Layer; files: string[] }> {
  const { words, spellings } = normalizeWords(argv, command);
  const names = Object.keys(spellings).filter((name) => name !== "config");
  const lists = names.filter((name) => flagKind(name) === "list");
  const parsed = await createParser()
    .parserConfiguration({ "camel-case-expansion": false })
    .array(lists)
    .parseAsync(words);
  const [stray] = parsed._;
  if (stray !== undefined) throw strayWord(String(unmark(stray)), !afterCommand && stray === words[0]);

  const valuesOf = (name: string) => [parsed[name] ?? []].flat().map(unmark);
  // The last of a repeated flag wins, so that a script's flags can be overridden by adding to them.
  const values = Object.fromEntries(
    names.map((name) => [name, lists.includes(name) ? valuesOf(name) : valuesOf(name).at(-1)]),
  );
  return { flags: { source: SOURCE, values, spellings }, files: valuesOf("config").map(String) };
}

/** The command and its layers of options (flags, then config files, the last one first), or the text to print instead. */
export async function parseArguments(
  argv: string[],
): Promise<{ command: Command; layers: Layer[]; doctor?: DoctorFlags } | { text: string }> {
  const [first] = argv;
  const named = isCommand(first);
  const command = named ? first : "train";
  if (first === "help" || argv.includes("--help") || argv.includes("-h"))
    return { text: await helpText(command, !named) };
  if (argv.includes("--version")) {
    return { text: JSON.parse(readFileSync(join(packageRoot, "package.json"), "utf8")).version };
  }
  const { flags, files } = await parseFlags(argv.slice(named ? 1 : 0), command, named);
  const { doctor, rest } = splitDoctorFlags(flags);
  const layers = [rest];
  for (const file of files.reverse()) layers.push({ source: file, values: await readConfigFile(file) });
  return command === "doctor" ? { command, layers, doctor } : { command, layers };
}
