// The calls that change nothing, which a policy and a reward's frozen model have in common.
import { randomInt } from "node:crypto";
import { argument, schemas } from "./arguments.js";
import type { PromptEncoder } from "./encoder.js";
import type { Engine, SampledRow } from "./engine.js";
import type { Policy } from "./types.js";

export type InTurn = <Ready, Result>(
  ready: Ready | Promise<Ready>,
  act: (ready: Ready) => Result | Promise<Result>,
) => Promise<Result>;

/** Calls reach the engine in the order in which they were made, however long each takes to get ready. */
export function takingTurns(): InTurn {
  let previous: Promise<unknown> = Promise.resolve();
  return (ready, act) => {
    const result = Promise.allSettled([previous, ready]).then(async () => act(await ready));
    previous = result;
    return result;
  };
}

export function inferenceOver(
  engine: Engine,
  encoder: PromptEncoder,
  inTurn: InTurn,
): Pick<Policy, "sample" | "logprobs"> {
  async function toSample(row: Promise<SampledRow>) {
    const { tokens, logprobs, finishReason } = await row;
    return { text: await engine.tokenizer.decode(tokens), tokens: [...tokens], logprobs: [...logprobs], finishReason };
  }

  return {
    async sample(prompts, options = {}) {
      const { n, seed = randomInt(2 ** 47), signal, ...settings } = argument("sample options", schemas.sample, options);
      const groups = await inTurn(encoder.requests(argument("prompts", schemas.prompts, prompts)), (encoded) => {
        signal?.throwIfAborted();
        const requests = encoded.map((prompt, place) => ({ ...prompt, size: n, key: [seed, place] }));
        return engine.sample(requests, settings, signal);
      });
      return Promise.all(groups.map((rows) => Promise.all(rows.map(toSample))));
    },

    async logprobs(rows, options = {}) {
      const { temperature } = argument("logprobs options", schemas.logprobs, options);
      const encoded = encoder.rows(argument("rows", schemas.scoredRows, rows));
      const scores = await inTurn(encoded, (batch) => engine.score(batch, temperature));
      return scores.map(({ logprobs }) => [...logprobs]);
    },
  };
}
