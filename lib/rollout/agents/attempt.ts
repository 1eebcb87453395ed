// One run of an agent: answers its requests from the policy, and records what was sampled and said.
import { randomBytes } from "node:crypto";
import { assistantMessage, callsOf } from "../../chat/messages.js";
import { onAbortDuring } from "../../common/deferred.js";
import { codeOf } from "../../common/errors.js";
import type { ChatMessage } from "../../common/messages.js";
import { seedFrom } from "../../common/random.js";
import { at } from "../../common/values.js";
import { concatenate } from "../../policy/batch.js";
import type { Engine, SampleSettings } from "../../policy/engine.js";
import { chatMessageOf } from "../../serve/chat-completions.js";
import type { Served } from "../../serve/endpoint.js";
import { ApiError } from "../../serve/errors.js";
import type { ChatPrompt, Prompter } from "../../serve/prompter.js";
import { ItemStore } from "../../serve/response-items.js";
import { type SampledTurn, sampleTurn } from "../../serve/sample-turn.js";
import { chatKeys, TurnMemory } from "../../serve/turn-memory.js";
import type { Answer, ChatRequest, Listener } from "../../serve/types.js";
import { type EpisodeLog, type EpisodeRow, emptyLog } from "../episode.js";
import { promptKey, Trajectory } from "./trajectory.js";

export interface AttemptContext {
  engine: Pick<Engine, "sample" | "tokenizer" | "model">;
  prompter: Prompter;
  /** The run's, which win over a request's. */
  settings: SampleSettings;
  /** The start of the RNG key of each request. */
  key: readonly number[];
  /** The engine has failed, which is no fault of the agent's. */
  onFault(error: unknown): void;
}

/** A call's id is random, and would only make two logs of the same episode differ. */
function logged(message: ChatMessage): ChatMessage {
  const { tool_call_id: _, ...rest } = message;
  if (message.role !== "assistant") return rest;
  return { ...rest, ...assistantMessage({ content: "", calls: callsOf(message) }), content: message.content ?? "" };
}

export class Attempt implements Served {
  readonly model = "policy";
  /** An agent's code may name its models itself. */
  readonly takesAnyName = true;
  readonly apiKey = `cohort-${randomBytes(24).toString("hex")}`;
  readonly items = new ItemStore();
  private readonly ended = new AbortController();
  private readonly memory = new TurnMemory();
  private readonly trajectory = new Trajectory();
  private readonly timesAsked = new Map<string, number>();
  private readonly log: EpisodeLog = emptyLog();
  private readonly loggedKeys = new Set<string>();
  private last: Pick<EpisodeRow, "lastTurn" | "startsInThinking" | "finishReason"> = {
    lastTurn: new Int32Array(),
    finishReason: "stop",
  };

  constructor(private readonly context: AttemptContext) {}

  readonly answer = (request: ChatRequest, listener: Listener): Promise<Answer> => {
    const stop = new AbortController();
    const answering = this.sample(request, { ...listener, signal: stop.signal });
    for (const signal of [listener.signal, this.ended.signal])
      onAbortDuring(answering, signal, () => stop.abort(signal.reason));
    answering.catch((error) => codeOf(error) === "RUN_FAILED" && this.context.onFault(error));
    return answering;
  };

  /** Drops the requests that are still being sampled. */
  end(): void {
    this.ended.abort(new ApiError(410, "The rollout has ended."));
  }

  row(): EpisodeRow & { log: EpisodeLog } {
    const row = this.trajectory.row();
    return { ...row, ...this.last, log: { ...this.log, branches: row.branches.length } };
  }

  private async sample(request: ChatRequest, listener: Listener): Promise<Answer> {
    const { engine, prompter, settings } = this.context;
    const prompt = await prompter.build(request, this.memory);
    const visuals = await prompt.pictures?.load();
    // The order in which requests arrive decides no draw, and a repeated request gets a new one.
    const asked = promptKey(prompt.ids, visuals);
    const times = this.timesAsked.get(asked) ?? 0;
    this.timesAsked.set(asked, times + 1);
    const key = [...this.context.key, seedFrom(asked), times];
    const maxTokens = Math.min(settings.maxTokens, request.maxTokens ?? settings.maxTokens);
    const turn = await sampleTurn(engine, request, prompt, { ...settings, maxTokens, key }, listener);
    listener.signal.throwIfAborted();

    const message = chatMessageOf(turn.answer);
    this.trajectory.add(prompt.ids, visuals, turn.row);
    if (this.canRestore(turn))
      this.memory.remember(prompt.key, message, concatenate([prompt.unexpanded, turn.row.tokens], Int32Array));
    this.note(prompt, message, turn);
    return turn.answer;
  }

  /** A later prompt must not hold text that the agent never got, or a placeholder that has no picture. */
  private canRestore({ wasStopped, row }: SampledTurn): boolean {
    const { image, video } = this.context.engine.model.vision?.tokens ?? {};
    return !wasStopped && !row.tokens.some((id) => id === image || id === video);
  }

  /** The log has each message once, in the order in which the model met them. */
  private note({ messages, startsInThinking }: ChatPrompt, message: ChatMessage, turn: SampledTurn): void {
    const { log, loggedKeys } = this;
    const chat = [...messages, message];
    const keys = chatKeys("", chat, false);
    const unseen = messages.filter((_, index) => !loggedKeys.has(at(keys, index))).map(logged);
    for (const key of keys) loggedKeys.add(key);
    if (log.turns++ === 0) log.prompt = unseen;
    else log.messages.push(...unseen);
    log.messages.push(logged(message));
    log.calls += turn.answer.calls.length + turn.malformedCalls;
    log.malformedCalls += turn.malformedCalls;
    this.last = { lastTurn: turn.ids, startsInThinking, finishReason: turn.row.finishReason };
  }
}
