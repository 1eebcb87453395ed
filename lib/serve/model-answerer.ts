// Answers requests from a model that is not being trained.
import { randomInt } from "node:crypto";
import { tryParse } from "../common/json.js";
import { validatorOf } from "../common/json-schema.js";
import type { Engine, SampleSettings } from "../policy/engine.js";
import { ApiError } from "./errors.js";
import type { Prompter } from "./prompter.js";
import { sampleTurn } from "./sample-turn.js";
import type { Answer, Answerer, ChatRequest } from "./types.js";

const JSON_DRAWS = 4;

/** As in OpenAI's API, an answer that ran out of tokens is returned as it is, and its finish reason says so. */
function fitsFormat({ content, finishReason }: Answer, { schema }: NonNullable<ChatRequest["json"]>): boolean {
  if (finishReason !== "stop") return true;
  const value = tryParse(content);
  return value !== undefined && (!schema || validatorOf(schema).safeParse(value).success);
}

/** `defaults` are for what a request leaves unset. `context` bounds a prompt and its answer together. */
export function modelAnswerer(
  engine: Pick<Engine, "sample" | "tokenizer">,
  prompter: Pick<Prompter, "build">,
  defaults: SampleSettings,
  context: number,
): Answerer {
  return async (request, listener) => {
    const { json, filters, maxTokens = defaults.maxTokens, seed = randomInt(2 ** 47) } = request;
    const prompt = await prompter.build(request);
    const settings = { ...defaults, ...filters, maxTokens: Math.min(maxTokens, context - prompt.ids.length) };
    const draw = async (attempt: number, own = listener) => {
      const key = [Math.abs(seed), listener.choice, attempt];
      return (await sampleTurn(engine, request, prompt, { ...settings, key }, own)).answer;
    };
    if (!json) return draw(0);
    // Nothing is sent until an answer has been checked.
    for (let attempt = 0; attempt < (settings.temperature > 0 ? JSON_DRAWS : 1); attempt++) {
      const answer = await draw(attempt, { ...listener, streams: false, onDelta() {} });
      if (!fitsFormat(answer, json)) continue;
      for (const kind of ["reasoning", "content"] as const)
        if (answer[kind]) listener.onDelta({ kind, text: answer[kind] });
      return answer;
    }
    throw new ApiError(422, "The model did not write JSON of the requested form.", "json_validate_failed");
  };
}
