// The calls that change nothing, in text: those of `loadPolicy`, and those of a reward's frozen model.

import { randomInt } from "node:crypto";
import { Renderer } from "../chat/renderer.js";
import type { Tokenizer } from "../chat/tokenizer.js";
import { onAbortDuring, untilAborted } from "../common/deferred.js";
import { argument, CohortError } from "../common/errors.js";
import type { Prompt } from "../common/messages.js";
import type { FrozenModel, Policy, Sample, SampleOptions } from "../common/policy-types.js";
import { at } from "../common/values.js";
import { isClassifier } from "../models/tensor-names.js";
import { MAX_ROWS, schemas } from "./arguments.js";
import type { TokenRow } from "./batch.js";
import type { PromptEncoder } from "./encoder.js";
import type { PolicyMethods } from "./policy.js";
import type { SampledRow } from "./rows-in-flight.js";

type Enqueue = <Ready, Result>(
  ready: Ready | Promise<Ready>,
  act: (ready: Ready) => Result | Promise<Result>,
) => Promise<Result>;

/** The order of a policy's calls. Each may take its time to get ready, and still acts in the order in which it was made. */
export class CallQueue {
  private all: Promise<unknown> = Promise.resolve();
  private lastUpdate: Promise<unknown> = Promise.resolve();

  /** Waits for every earlier call to have acted. */
  inOrder: Enqueue = (ready, act) => this.after(this.all, ready, act);

  /** For a change of the weights, which later samples have to wait for too. */
  update: Enqueue = (ready, act) => {
    const result = this.inOrder(ready, act);
    this.lastUpdate = result.then(ignore, ignore);
    return result;
  };

  /** Waits only for earlier updates, so that the engine can take it on between the passes of other work. */
  sample: Enqueue = (ready, act) => this.after(this.lastUpdate, ready, act);

  private after<Ready, Result>(
    earlier: Promise<unknown>,
    ready: Ready | Promise<Ready>,
    act: (ready: Ready) => Result | Promise<Result>,
  ): Promise<Result> {
    const result = Promise.allSettled([earlier, ready]).then(async () => act(await ready));
    this.all = Promise.allSettled([this.all, result]).then(ignore);
    return result;
  }
}

function ignore(): void {}

const INCOMPLETE = "\uFFFD";

/** Turns one row's tokens into pieces of text as they are drawn. The pieces add up to the row's whole text. */
export class TokenStream {
  /** Settles when every token so far has been delivered. */
  delivered: Promise<void> = Promise.resolve();
  /** The last piece's tokens, which decide how the next is spelled, and then those that have added no text yet. */
  private recent: number[] = [];
  private spelled = 0;

  constructor(
    private readonly tokenizer: Tokenizer,
    private readonly deliver: (token: number, text: string) => Promise<void>,
  ) {}

  add(token: number, isLast: boolean): void {
    this.delivered = this.delivered.then(async () => this.deliver(token, await this.textOf(token, isLast)));
    this.delivered.catch(() => {});
  }

  private async textOf(token: number, isLast: boolean): Promise<string> {
    this.recent.push(token);
    const [before, now] = await Promise.all([
      this.tokenizer.decode(this.recent.slice(0, this.spelled)),
      this.tokenizer.decode(this.recent),
    ]);
    if (now.length <= before.length || (now.endsWith(INCOMPLETE) && !isLast)) return "";
    this.recent = this.recent.slice(this.spelled);
    this.spelled = this.recent.length;
    return now.slice(before.length);
  }
}

export function inferenceOver(
  policy: PolicyMethods,
  encoder: PromptEncoder,
  queue: CallQueue,
  requireReference: () => void,
  { sharesCache }: { sharesCache: boolean },
): Pick<Policy, "sample" | "logprobs"> {
  async function toSample(row: Promise<SampledRow>, stream: TokenStream | undefined): Promise<Sample> {
    const { tokens, logprobs, finishReason } = await row;
    await stream?.delivered;
    return { text: await encoder.tokenizer.decode(tokens), tokens: [...tokens], logprobs: [...logprobs], finishReason };
  }

  async function toSamples(group: Promise<SampledRow>[], streams: TokenStream[] | undefined): Promise<Sample[]> {
    const samples = await Promise.all(group.map((row, member) => toSample(row, streams?.[member])));
    const rows = await Promise.all(group);
    const prompt = rows.find(({ promptRoutes }) => promptRoutes)?.promptRoutes;
    return rows.map(({ routes }, member) => ({
      ...at(samples, member),
      ...(prompt && routes && { routes: { prompt, tokens: routes } }),
    }));
  }

  /** A listener that throws or rejects ends its own call, and is not called again. */
  function streamsOf(onToken: NonNullable<SampleOptions["onToken"]>, prompt: number, n: number, stop: AbortController) {
    const deliver = (sample: number) => async (token: number, text: string) => {
      stop.signal.throwIfAborted();
      try {
        await onToken({ prompt, sample, token, text });
      } catch (error) {
        stop.abort(error);
        throw error;
      }
    };
    return Array.from({ length: n }, (_, sample) => new TokenStream(encoder.tokenizer, deliver(sample)));
  }

  return {
    async sample(prompts, options = {}) {
      const {
        n,
        seed = randomInt(2 ** 47),
        signal,
        onToken,
        tools,
        chatTemplateKwargs,
        recordRoutes: recordsRoutes,
        ...settings
      } = argument("sample options", schemas.sample, options);
      const given = argument("prompts", schemas.prompts, prompts);
      if (given.length * n > MAX_ROWS)
        throw new CohortError("BAD_OPTION", `One call can sample at most ${MAX_ROWS} completions.`);
      signal?.throwIfAborted();
      const stop = new AbortController();
      const streams = onToken && given.map((_, prompt) => streamsOf(onToken, prompt, n, stop));
      const submitted = queue.sample(
        encoder.prompts(given.map((prompt) => ({ prompt, tools, chatTemplateKwargs }))),
        (encoded) => {
          stop.signal.throwIfAborted();
          const groups = encoded.map((prompt, place) => ({
            ...prompt,
            key: [seed, place],
            listeners: streams?.[place],
          }));
          return policy.sample(groups, { ...settings, n, sharesCache, recordsRoutes }, stop.signal);
        },
      );
      const all = submitted.then((parts) =>
        Promise.all(parts.map(({ group, rows }) => toSamples(rows, streams?.[group]))),
      );
      onAbortDuring(all, signal, () => stop.abort(signal?.reason));
      // The call may still be waiting for its turn, or for a listener.
      return untilAborted(all, stop.signal);
    },

    async logprobs(rows, options = {}) {
      const { temperature, reference } = argument("logprobs options", schemas.logprobs, options);
      if (reference) requireReference();
      const encoded = encoder.rows(argument("rows", schemas.scoredRows, rows));
      const scores = await queue.inOrder(encoded, (batch) => policy.forward(batch, temperature, reference));
      return scores.map(({ logprobs }) => [...logprobs]);
    },
  };
}

/** As in transformers, the score is read at the last token that is not padding. */
async function tokensToScore(
  { model, tokenizer }: PromptEncoder,
  text: string | object[] | Int32Array,
  index: number,
): Promise<Int32Array> {
  const ids =
    text instanceof Int32Array
      ? text
      : await tokenizer.encode(typeof text === "string" ? text : new Renderer(tokenizer).whole(text));
  const length = ids.findLastIndex((id) => id !== model.config.pad_token_id) + 1;
  if (length > 0 && length < model.spec.context) return ids.subarray(0, length);
  throw new CohortError(
    "BAD_DATA",
    `The text at index ${index} has ${length} tokens; it needs from 1 to ${model.spec.context - 1}.`,
  );
}

/** What all texts start with is computed once. A value is of the state before a token, so each row gets one more. */
function rowsToScore(texts: readonly Int32Array[]): TokenRow[] {
  const first = at(texts, 0);
  const differsAt = first.findIndex((id, place) => texts.some((ids) => ids[place] !== id));
  const shared = first.subarray(0, differsAt < 0 ? first.length : differsAt);
  return texts.map((ids) => {
    const prompt = shared.length > 0 ? shared : ids;
    const tokens = Int32Array.from([...ids.subarray(prompt.length), 0]);
    return { prompt, tokens, mask: new Uint8Array(tokens.length).fill(1, -1) };
  });
}

async function classify(policy: PolicyMethods, encoder: PromptEncoder, texts: readonly Prompt[]): Promise<number[]> {
  const encoded = await Promise.all(
    argument("texts", schemas.prompts, texts).map((text, index) => tokensToScore(encoder, text, index)),
  );
  if (encoded.length === 0) return [];
  return (await policy.forward(rowsToScore(encoded), 1)).map(({ values = [] }) => at(values, values.length - 1));
}

export function frozenModelOver(policy: PolicyMethods, encoder: PromptEncoder): FrozenModel {
  const { path, config } = encoder.model;
  const refuse = (reason: string) => () => {
    throw new CohortError("BAD_MODEL", `${path} ${reason}.`);
  };
  const onlyScores = async () => refuse("is a classifier, which can only score")();
  if (isClassifier(config))
    return { sample: onlyScores, logprobs: onlyScores, score: (texts) => classify(policy, encoder, texts) };
  return {
    // It serves a run, which may be resumed with an empty cache.
    ...inferenceOver(policy, encoder, new CallQueue(), refuse("is frozen, so it has no reference"), {
      sharesCache: false,
    }),
    score: async () => refuse("is not a classifier, so it cannot score")(),
  };
}
