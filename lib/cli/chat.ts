// `cohort chat`
import { createInterface } from "node:readline";
import { printable } from "../common/format.js";
import type { ChatMessage } from "../common/messages.js";
import { Resources } from "../common/resources.js";
import { chatMessageOf } from "../serve/chat-completions.js";
import { apiErrorOf } from "../serve/errors.js";
import type { Answer, Answerer, Delta } from "../serve/types.js";
import type { CommandContext, CommandDefinition } from "../trainer/recipe-types.js";
import type { ServedModel } from "../trainer/served-model.js";
import { openFromFlags, servedFlags } from "./served-flags.js";

const PLAIN_REQUEST = {
  tools: [],
  toolChoice: "auto" as const,
  parallelCalls: true,
  variables: {},
  stop: [],
  filters: {},
};

/** Thinking goes to standard error, so that a pipe gets only the answers. */
async function printAnswer(answer: Answerer, messages: ChatMessage[], signal: AbortSignal): Promise<Answer> {
  let isThinking = false;
  function onDelta({ kind, text }: Delta): void {
    if (isThinking && kind === "content") process.stderr.write("\n\n");
    isThinking = kind === "reasoning";
    (isThinking ? process.stderr : process.stdout).write(printable(text));
  }
  try {
    return await answer({ ...PLAIN_REQUEST, messages }, { signal, choice: 0, streams: true, onDelta });
  } finally {
    process.stdout.write("\n");
  }
}

async function converse({ answer, isChat }: ServedModel, { print, notice }: CommandContext): Promise<void> {
  const terminal = process.stdin.isTTY === true && process.stdout.isTTY === true;
  const lines = createInterface({ input: process.stdin, ...(terminal && { output: process.stdout }), prompt: "> " });
  let history: ChatMessage[] = [];
  let answering: AbortController | undefined;
  let isOpen = true;
  lines.on("close", () => (isOpen = false)).on("SIGINT", () => (answering ? answering.abort() : lines.close()));
  const ask = () => terminal && isOpen && lines.prompt();

  async function reply(content: string): Promise<void> {
    const messages = [...history, { role: "user", content }];
    answering = new AbortController();
    try {
      const said = await printAnswer(answer, messages, answering.signal);
      if (isChat) history = [...messages, chatMessageOf(said)];
      if (said.finishReason === "length") notice("the answer was cut off; see --max-completion-length");
    } catch (error) {
      if (answering.signal.aborted) return;
      const { status, message } = apiErrorOf(error);
      if (status >= 500) throw error;
      notice(`${message} /clear starts a new chat.`);
    } finally {
      answering = undefined;
    }
  }

  if (terminal) print("/clear starts a new chat, Ctrl-C stops an answer, and Ctrl-D ends.");
  ask();
  try {
    for await (const line of lines) {
      if (line.trim() === "/clear") history = [];
      else if (line.trim() !== "") await reply(line);
      ask();
    }
  } finally {
    lines.close();
  }
}

export const chat: CommandDefinition = {
  summary: "Talk to a model or adapter in the terminal. Each line of standard input is one message.",
  options: servedFlags,
  required: ["model"],
  async run(flags, context) {
    await using resources = new Resources();
    await converse(await openFromFlags(flags, resources, context), context);
  },
};
