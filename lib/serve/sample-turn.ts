// Samples one turn for a request, on this rank's engine.
import { END_CALL } from "../chat/tool-calls.js";
import { at } from "../common/values.js";
import { concatenate } from "../policy/batch.js";
import type { Engine, SampleSettings } from "../policy/engine.js";
import { TokenStream } from "../policy/inference.js";
import type { SampledRow } from "../policy/rows-in-flight.js";
import { AnswerReader } from "./answer-reader.js";
import type { ChatPrompt } from "./prompter.js";
import type { Answer, ChatRequest, Listener } from "./types.js";

export interface SampledTurn {
  answer: Answer;
  row: SampledRow;
  /** The prompt's opening of the turn, and then the sampled tokens. */
  ids: Int32Array;
  wasStopped: boolean;
  malformedCalls: number;
}

export async function sampleTurn(
  engine: Pick<Engine, "sample" | "tokenizer">,
  request: ChatRequest,
  prompt: ChatPrompt,
  { key, ...settings }: SampleSettings & { key: number[] },
  { signal, streams, onDelta }: Listener,
): Promise<SampledTurn> {
  const { tokenizer } = engine;
  const { opening, endOfTurn } = prompt;
  const visuals = await prompt.pictures?.load();
  signal.throwIfAborted();
  const reader = new AnswerReader(prompt, request, onDelta);
  const stream = streams ? new TokenStream(tokenizer, async (_, text) => reader.add(text)) : undefined;
  for (const id of opening) stream?.add(id, false);

  const wantsOneCall = prompt.readsCalls && (!request.parallelCalls || typeof request.toolChoice === "object");
  const stopStrings = [...settings.stopStrings, ...request.stop, ...(wantsOneCall ? [END_CALL] : [])];
  const group = { prompt: prompt.ids, visuals, endOfTurn, key, size: 1, listeners: stream && [stream] };
  const row = await at(at(engine.sample([group], { ...settings, stopStrings, sharesCache: true }, signal), 0), 0);
  await stream?.delivered;

  const ids = concatenate([opening, row.tokens], Int32Array);
  const isCut = row.finishReason === "length";
  const { wasStopped, malformedCalls, ...parts } = reader.finish(await tokenizer.decode(ids), isCut);
  const reasoning = parts.reasoning ? (await tokenizer.encode(parts.reasoning)).length : 0;
  const answer: Answer = {
    ...parts,
    finishReason: isCut ? "length" : parts.calls.length > 0 ? "tool_calls" : "stop",
    tokens: {
      prompt: prompt.ids.length,
      completion: row.tokens.length,
      reasoning: Math.min(reasoning, row.tokens.length),
    },
  };
  return { answer, row, ids, wasStopped, malformedCalls };
}
