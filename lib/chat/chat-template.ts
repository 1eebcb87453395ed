// Finds and renders a model's Jinja chat template. It is untrusted code, so its work and output size are bounded.
// The bounds count operations, not time, so that the result is the same on a busy machine.
import { existsSync } from "node:fs";
import { join } from "node:path";
import { Environment, Template } from "@huggingface/jinja";
import { badModel, messageOf } from "../common/errors.js";
import type { ChatMessage } from "../common/messages.js";
import { isRecord } from "../common/values.js";
import { type Node, PythonInterpreter, type Scope, type Value } from "./jinja.js";
import { processorFiles, readModelJson, readModelText, toolTemplateFile } from "./tokenizer-files.js";

const MAX_SOURCE_LENGTH = 2 ** 20;
/** Loop iterations, macro calls and range items in one rendering. Real templates take a few per message. */
const MAX_STEPS = 500_000;
/** A value's size is its characters plus this per item. The limit is `SPARE_SIZE` + `MAX_GROWTH` × the input's. */
const ITEM_SIZE = 16;
const SPARE_SIZE = 2 ** 20;
const MAX_GROWTH = 8;
/** The total size of all values that one rendering may produce, as a multiple of the size limit. */
const MAX_WORK = 200;
const MAKES_NOTHING = new Set(["Identifier", "MemberExpression"]);

class BoundedInterpreter extends PythonInterpreter {
  private readonly sizes = new WeakMap<object, number>();
  private maxSize = Number.POSITIVE_INFINITY;
  private workLeft = Number.POSITIVE_INFINITY;
  private namespacesSeen = 0;

  /** `inputs` are the template's variables. */
  constructor(environment: Scope, inputs: readonly Value[]) {
    super(environment);
    this.maxSize = inputs.reduce((total, input) => total + MAX_GROWTH * this.sizeOf(input), SPARE_SIZE);
    this.workLeft = MAX_WORK * this.maxSize;
  }

  override evaluate(statement: Node | undefined, environment: Scope): Value {
    const result = super.evaluate(statement, environment);
    const size = this.sizeOf(result);
    this.spend(MAKES_NOTHING.has(statement?.type ?? "") ? ITEM_SIZE : size);
    return result;
  }

  private spend(work: number): void {
    this.workLeft -= work;
    if (this.workLeft < 0) throw new Error("it did not finish within its limit of work");
  }

  /** A shared part counts once per reference, as it does when the value is printed. */
  private sizeOf(item: Value): number {
    const { value } = item;
    let size = this.sizes.get(item) ?? ITEM_SIZE + (typeof value === "string" ? value.length : 0);
    if ((Array.isArray(value) || value instanceof Map) && !this.sizes.has(item)) {
      const namespacesBefore = this.namespacesSeen;
      if (item.type === "NamespaceValue") this.namespacesSeen++;
      for (const part of value.values()) {
        this.spend(ITEM_SIZE);
        size += this.sizeOf(part);
        if (size > this.maxSize) break;
      }
      // Namespaces are mutable, so a value that contains one is not cached.
      if (this.namespacesSeen === namespacesBefore) this.sizes.set(item, size);
    }
    if (size > this.maxSize) throw new Error("it makes a text or a list far larger than the prompt");
    return size;
  }
}

function countStepsIn(node: unknown): void {
  if (typeof node !== "object" || node === null) return;
  for (const child of node instanceof Map ? node.values() : Object.values(node)) countStepsIn(child);
  if (isRecord(node) && (node.type === "For" || node.type === "Macro") && Array.isArray(node.body)) {
    node.body.unshift(...new Template("{{ cohort_step() }}").parsed.body);
  }
}

/** The globals that `Template.render` defines. That method cannot be given another interpreter. */
function globals(): Record<string, unknown> {
  let stepsLeft = MAX_STEPS;
  function spend(steps: number): void {
    stepsLeft -= steps;
    if (!(stepsLeft >= 0)) throw new Error(`it did not finish within ${MAX_STEPS} steps`);
  }
  return {
    ...{ true: true, false: false, none: null, True: true, False: false, None: null },
    cohort_step(): string {
      spend(1);
      return "";
    },
    range(first: number, second?: number, step = 1): number[] {
      const [start, stop] = second === undefined ? [0, first] : [first, second];
      const length = Math.max(0, Math.ceil((stop - start) / step));
      spend(length);
      return Array.from({ length }, (_, index) => start + index * step);
    },
    raise_exception(message: string): never {
      throw new Error(message);
    },
    strftime_now: (format: string) => new Template("{{ strftime_now(format) }}").render({ format }),
  };
}

type Render = (variables: Record<string, unknown>) => string;

/** Rendering throws once it exceeds the limit on steps, size or work. */
export function compileBounded(source: string): Render {
  if (source.length > MAX_SOURCE_LENGTH) throw new Error(`it is longer than ${MAX_SOURCE_LENGTH} characters`);
  // Python's Jinja turns every kind of line end into "\n".
  const { parsed } = new Template(source.replace(/\r\n?/g, "\n"));
  countStepsIn(parsed);
  return (variables) => {
    const environment: Scope = new Environment();
    const inputs = Object.entries({ ...variables, ...globals() }).map(([name, value]) => environment.set(name, value));
    return String(new BoundedInterpreter(environment, inputs).run(parsed).value);
  };
}

type ChatTemplate = (messages: ChatMessage[], variables: Record<string, unknown>) => string;

export interface TemplateSources {
  /** The folder or file that they are from. */
  origin: string;
  byName: Map<string, string>;
}

/** Looks in the .jinja files first, then in tokenizer_config.json and chat_template.json. */
export async function findTemplateSources(folder: string): Promise<TemplateSources> {
  let entries: unknown[] = [
    { name: "default", template: await readModelText(folder, "chat_template.jinja") },
    { name: "tool_use", template: await readModelText(folder, toolTemplateFile) },
  ].filter((entry) => entry.template !== undefined);
  if (entries.length === 0) {
    const { chat_template: ofProcessor } = await readModelJson(folder, "chat_template.json");
    const config = await readModelJson(folder, "tokenizer_config.json");
    // A vision model's tokenizer may have a text-only template, so the processor's wins.
    const hasProcessor = processorFiles.some((name) => existsSync(join(folder, name)));
    const setting = (hasProcessor ? ofProcessor : undefined) ?? config.chat_template ?? ofProcessor;
    entries = Array.isArray(setting) ? setting : [{ name: "default", template: setting }];
  }
  const sources = new Map<string, string>();
  for (const { name, template } of entries.filter(isRecord)) {
    if (typeof template === "string" && template.trim() !== "") sources.set(String(name), template);
  }
  return { origin: folder, byName: sources };
}

/** The model's chat template, if it has one. It is compiled on first use: plain prompts work even if it is broken. */
export function compileChatTemplate({ origin: folder, byName: sources }: TemplateSources): ChatTemplate | undefined {
  if (sources.size === 0) return undefined;
  const compiled = new Map<string, Render>();

  function compile(name: string): Render {
    const source = sources.get(name);
    if (source === undefined) {
      const advice = "Save the one to use as chat_template.jinja in that folder";
      throw badModel(
        `${folder} has chat templates named ${[...sources.keys()].join(", ")}, but no default. ${advice}.`,
      );
    }
    try {
      const render = compileBounded(source);
      compiled.set(name, render);
      return render;
    } catch (cause) {
      throw badModel(`The chat template of ${folder} is not valid: ${messageOf(cause)}`, { cause });
    }
  }

  return (messages, variables) => {
    const name = variables.tools && sources.has("tool_use") ? "tool_use" : "default";
    const render = compiled.get(name) ?? compile(name);
    try {
      return render({ tools: null, documents: null, add_generation_prompt: true, ...variables, messages });
    } catch (cause) {
      throw badModel(`The chat template of ${folder} failed on this prompt: ${messageOf(cause)}`, { cause });
    }
  };
}
