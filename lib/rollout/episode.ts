// One episode: each turn that the model samples goes to the environment, and the reply comes back as token ids.
import type { RunConfig } from "../config/index.js";
import type { Environment, Stepped } from "../environments/types.js";
import type { Responder, SampledRow } from "../policy/rows-in-flight.js";
import { Dialogue } from "../prompt/dialogue.js";
import type { Tokenizer } from "../prompt/tokenizer.js";
import { type CallFormat, parseTurn } from "../prompt/tool-calls.js";
import { assistantMessage } from "../prompt/tool-messages.js";
import type { Score } from "../rewards/reward.js";
import type { ChatMessage } from "../shared/messages.js";
import type { PromptRow } from "./prompt-set.js";

/** An environment, and the way in which one model talks to it. */
export interface Stage {
  environment: Environment;
  tokenizer: Tokenizer;
  dialogue: Dialogue;
  format: CallFormat;
}

export interface EpisodeLog {
  /** All that followed the prompt. */
  messages: ChatMessage[];
  turns: number;
  calls: number;
  malformedCalls: number;
  failedCalls: number;
  faults: string[];
}

export interface PlayedRow extends SampledRow {
  log?: EpisodeLog;
  /** The environment's reward, if it gives one. */
  score?: Score;
}

export async function setStage(environment: Environment, tokenizer: Tokenizer, config: RunConfig): Promise<Stage> {
  const dialogue = await Dialogue.open(tokenizer, config.chat_template_kwargs ?? {});
  return { environment, tokenizer, dialogue, format: environment.tools.length > 0 ? dialogue.callFormat() : "tagged" };
}

/** What an environment says is text, whatever role it speaks in. The dialogue sees to the tools' own messages. */
export function asPlainText(messages: readonly ChatMessage[], { asText }: Tokenizer): ChatMessage[] {
  return messages.map((message) =>
    typeof message.content === "string" ? { ...message, content: asText(message.content) } : message,
  );
}

export class EpisodeInPlay {
  private readonly log: EpisodeLog = {
    messages: [],
    turns: 0,
    calls: 0,
    malformedCalls: 0,
    failedCalls: 0,
    faults: [],
  };
  private readonly metrics = new Map<string, number>();
  private state: unknown;
  private reward = 0;
  private steps = 0;
  private isCutShort = false;

  constructor(
    private readonly stage: Stage,
    private readonly source: PromptRow,
    private readonly mostReplies: number,
  ) {
    this.state = source.state;
  }

  readonly respond: Responder = async ({ tokens, finishReason }, room) => {
    const { environment, tokenizer, dialogue, format } = this.stage;
    const last = tokens.at(-1) ?? -1;
    const text = await tokenizer.decodeTurn(tokens);
    const turn = ++this.log.turns;
    const isCut = finishReason === "length";
    const { content, calls: found, isGarbled } = parseTurn(text, format);
    const whole = found.filter(({ error }) => error === undefined);
    const calls = isCut ? whole : found;
    const malformed = calls.length - whole.length + Number(isGarbled === true && !isCut);
    this.log.messages.push(
      assistantMessage(whole.length < found.length ? { content: text, calls: [] } : { content, calls }),
    );
    this.log.calls += whole.length + malformed;
    this.log.malformedCalls += malformed;
    const getsReply = !isCut && turn <= this.mostReplies;
    // A step scores even a turn that gets no reply. Otherwise running out of tokens would dodge its penalties.
    if (!getsReply && !environment.hasStep) return undefined;

    const stepped = await environment.step(this.source.row, { state: this.state, text, calls, turn, isCut });
    this.note(stepped);
    if (stepped.done || !getsReply) return undefined;
    const reply = await dialogue.reply(
      asPlainText(stepped.messages, tokenizer),
      environment.tools,
      last === dialogue.endToken,
    );
    this.isCutShort = reply.length > room;
    if (this.isCutShort) return undefined;
    this.log.messages.push(...stepped.messages);
    return reply;
  };

  /** The finished row, with what happened in it. */
  outcome(row: SampledRow): PlayedRow {
    const { log, stage, steps, reward } = this;
    const played = { ...row, finishReason: this.isCutShort ? "length" : row.finishReason, log };
    if (!stage.environment.hasStep) return played;
    // With not one step that worked, the episode says nothing about the model.
    const failure =
      steps > 0 && log.faults.length === steps
        ? `environment "${stage.environment.name}": ${log.faults[0]}`
        : undefined;
    return {
      ...played,
      score: failure
        ? { value: null, metrics: {}, failure }
        : { value: reward, metrics: Object.fromEntries(this.metrics), isSummed: true },
    };
  }

  private note({ state, reward, metrics, failedCalls, faults }: Stepped): void {
    this.state = state;
    this.steps++;
    this.reward += reward;
    for (const [name, value] of Object.entries(metrics)) this.metrics.set(name, (this.metrics.get(name) ?? 0) + value);
    this.log.failedCalls += failedCalls;
    this.log.faults.push(...faults);
  }
}
