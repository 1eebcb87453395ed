// Runs this rank's rollouts of an agent, each against a base URL of its own.
import pLimit, { type LimitFunction } from "p-limit";
import { defer, untilAborted } from "../../common/deferred.js";
import { at, type Row } from "../../common/values.js";
import { partsToSample } from "../../distributed/load-balance.js";
import type { World } from "../../distributed/world.js";
import type { Engine, SampleSettings } from "../../policy/engine.js";
import { type Endpoint, openEndpoint } from "../../serve/endpoint.js";
import type { Prompter } from "../../serve/prompter.js";
import type { EpisodeRow } from "../episode.js";
import { Attempt, type AttemptContext } from "./attempt.js";
import { agentFailure } from "./call.js";
import type { OpenAgent } from "./open.js";

const MAX_REQUEST_BYTES = 64 * 2 ** 20;

/**
 * Keeps one row paused in the sampler until the function that it returns is called. Agents ask when they like, and a
 * sampler that fell idle in between would have to fetch offloaded weights again.
 */
function holdSampler(engine: Engine, settings: SampleSettings): () => Promise<unknown> {
  const released = defer<undefined>();
  const group = { prompt: Int32Array.of(0), key: [0], size: 1, responders: [() => released.promise] };
  const held = { ...settings, stopStrings: [], keepsActivations: false, maxTokens: 3, turnTokens: 1 };
  const ended = Promise.allSettled(engine.sample([group], held).flat());
  return () => {
    released.resolve(undefined);
    return ended;
  };
}

export class AgentRunner {
  private readonly attempts = new Map<string | undefined, Attempt>();
  private readonly limit: LimitFunction;
  private endpoint: Promise<Endpoint> | undefined;
  private begun = 0;

  constructor(
    private readonly agent: OpenAgent,
    private readonly prompter: Prompter,
    concurrency: number,
  ) {
    this.limit = pLimit(concurrency);
  }

  /** Starts this rank's share of `n` rollouts for each row. `key` is that of a group's RNG. */
  async sample(
    { engine, world }: { engine: Engine; world: World },
    groups: readonly { row: Row; key: readonly number[] }[],
    { n, ...settings }: SampleSettings & { n: number },
  ): Promise<{ group: number; rows: Promise<EpisodeRow>[] }[]> {
    const { samplers, samplerIndex, signal } = world;
    if (samplerIndex === undefined) return [];
    this.endpoint ??= openEndpoint({
      host: "127.0.0.1",
      port: 0,
      prefix: "/rollouts/:scope",
      servedAt: (scope) => this.attempts.get(scope),
      maxRequestBytes: MAX_REQUEST_BYTES,
      maxRequests: Number.POSITIVE_INFINITY,
    });
    const { origin } = await this.endpoint;
    // In a group, a held sampler would block every other call to the engine.
    const isInGroup = world.trainers > 1 && world.trainerIndex !== undefined;
    const release = isInGroup ? undefined : holdSampler(engine, settings);
    const parts = partsToSample(groups.length, n, samplers, samplerIndex).map(({ group, size, firstMember }) => {
      const { row, key } = at(groups, group);
      const contextOf = (member: number) => ({ engine, prompter: this.prompter, settings, key: [...key, member] });
      const rollOut = (member: number) => this.limit(() => this.rollOut(origin, row, contextOf(member), signal));
      return { group, rows: Array.from({ length: size }, (_, offset) => rollOut(firstMember + offset)) };
    });
    void Promise.allSettled(parts.flatMap(({ rows }) => rows)).then(release);
    return parts;
  }

  async close(): Promise<void> {
    this.limit.clearQueue();
    await (await this.endpoint)?.close();
  }

  private async rollOut(
    origin: string,
    row: Row,
    context: Omit<AttemptContext, "onFault">,
    signal: AbortSignal | undefined,
  ): Promise<EpisodeRow> {
    signal?.throwIfAborted();
    const scope = String(this.begun++);
    const fault = defer<never>();
    const newAttempt = () => new Attempt({ ...context, onFault: fault.reject });
    let attempt: Attempt | undefined;
    let isOver = false;
    const begin = () => {
      attempt?.end();
      attempt = newAttempt();
      if (!isOver) this.attempts.set(scope, attempt);
      return { baseURL: `${origin}/rollouts/${scope}/v1`, apiKey: attempt.apiKey, model: attempt.model };
    };
    try {
      const returned = await untilAborted(Promise.race([this.agent.run(row, begin, signal), fault.promise]), signal);
      const sampled = (attempt ?? newAttempt()).row();
      const isIdle = sampled.log.turns === 0 && returned.failure === undefined;
      return {
        ...sampled,
        agentScore: isIdle ? agentFailure(this.agent.name, "got no answer from the model") : returned,
      };
    } finally {
      isOver = true;
      attempt?.end();
      this.attempts.delete(scope);
    }
  }
}
