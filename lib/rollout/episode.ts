// One episode: each turn that the model samples goes to the environment, and the reply comes back as token ids.

import { assistantMessage } from "../chat/messages.js";
import { Renderer } from "../chat/renderer.js";
import type { Tokenizer } from "../chat/tokenizer.js";
import type { ChatMessage } from "../common/messages.js";
import type { Branch } from "../policy/branches.js";
import type { Responder, SampledRow } from "../policy/rows-in-flight.js";
import type { EndReason, Environment, OpenEpisode, Stepped } from "./environments/types.js";
import { asPlainText, type PromptRow } from "./prompt-set.js";
import type { Score } from "./rewards/reward.js";

export interface EpisodeLog {
  /** For an agent: the messages of its first request, and how many branches its history has. */
  prompt?: ChatMessage[];
  branches?: number;
  /** All that followed the prompt. */
  messages: ChatMessage[];
  turns: number;
  calls: number;
  malformedCalls: number;
  failedCalls: number;
  faults: string[];
}

export const emptyLog = (): EpisodeLog => ({
  messages: [],
  turns: 0,
  calls: 0,
  malformedCalls: 0,
  failedCalls: 0,
  faults: [],
});

export interface EpisodeRow extends SampledRow {
  /** For an agent: its branches, the ids of the turn that ended last, and what it returned. */
  branches?: Branch[];
  lastTurn?: Int32Array;
  agentScore?: Score;
  log?: EpisodeLog;
  /** The environment's reward, if it gives one. */
  score?: Score;
  /** Whether the template had opened the thinking of an episode's last turn. */
  startsInThinking?: boolean;
  /** Why no reward can score the episode: its worker was lost, perhaps through another's fault. */
  lost?: string;
}

export class EpisodeRunner {
  private readonly log = emptyLog();
  private readonly metrics = new Map<string, number>();
  private state: unknown;
  private reward = 0;
  private steps = 0;
  private isTruncated = false;
  private readonly episode: OpenEpisode;
  private readonly renderer: Renderer;
  private startsInThinking: boolean;
  private endReason: EndReason = "cut";
  private lost: string | undefined;

  constructor(
    private readonly environment: Environment,
    private readonly tokenizer: Tokenizer,
    source: PromptRow,
    private readonly maxReplies: number,
  ) {
    this.state = source.state;
    this.episode = environment.begin(source.row, source.state);
    this.renderer = source.renderer ?? new Renderer(tokenizer);
    this.startsInThinking = source.startsInThinking ?? false;
  }

  readonly respond: Responder = async ({ tokens, finishReason }, room) => {
    const { environment, tokenizer } = this;
    const {
      text,
      thinking,
      reply: said,
      content,
      calls: found,
      isGarbled,
    } = await this.renderer.parse(tokens, this.startsInThinking);
    const turn = ++this.log.turns;
    const isCut = finishReason === "length";
    const whole = found.filter(({ error }) => error === undefined);
    const calls = isCut ? whole : found;
    const malformed = calls.length - whole.length + Number(isGarbled === true && !isCut);
    this.log.messages.push(
      assistantMessage(whole.length < found.length ? { content: text, calls: [] } : { content, calls }),
    );
    this.log.calls += whole.length + malformed;
    this.log.malformedCalls += malformed;
    const getsReply = !isCut && turn <= this.maxReplies;
    // A step scores even a turn that gets no reply. Otherwise running out of tokens would dodge its penalties.
    if (!getsReply && !environment.hasStep) {
      if (!isCut && calls.length === 0) this.endReason = "done";
      return undefined;
    }

    const stepped = await this.episode.step({ state: this.state, text, thinking, reply: said, calls, turn, isCut });
    this.note(stepped);
    if (stepped.done && !isCut) this.endReason = "done";
    if (stepped.isLost) this.lost = `environment "${environment.name}": ${stepped.faults[0]}`;
    if (stepped.done || !getsReply) return undefined;
    const reply = await this.renderer.reply(asPlainText(stepped.messages, tokenizer), tokens.at(-1));
    this.isTruncated = reply.ids.length > room;
    if (this.isTruncated) return undefined;
    this.log.messages.push(...stepped.messages);
    this.startsInThinking = reply.startsInThinking;
    return reply.ids;
  };

  /** Tells the environment of the episode's end, also if its sampling fails or is aborted. */
  async run(sampling: Promise<SampledRow>): Promise<EpisodeRow> {
    try {
      const finished = this.outcome(await sampling);
      this.log.faults.push(...(await this.episode.end(this.endReason)));
      return finished;
    } finally {
      void this.episode.end("aborted");
    }
  }

  /** The finished row, with what happened in it. */
  outcome(row: SampledRow): EpisodeRow {
    const { log, environment, steps, reward, startsInThinking, lost } = this;
    const finished = {
      ...row,
      finishReason: this.isTruncated ? "length" : row.finishReason,
      log,
      startsInThinking,
      lost,
    };
    if (!environment.hasStep) return finished;
    // With not one step that worked, the episode says nothing about the model.
    const failure =
      steps > 0 && log.faults.length === steps ? `environment "${environment.name}": ${log.faults[0]}` : undefined;
    return {
      ...finished,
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
