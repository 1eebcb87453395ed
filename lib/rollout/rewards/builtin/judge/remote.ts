// A judge behind an OpenAI-compatible endpoint.
import { setTimeout as sleep } from "node:timers/promises";
import pLimit from "p-limit";
import { z } from "zod";
import { parseTurn } from "../../../../chat/tool-calls.js";
import { excerpt } from "../../../../common/format.js";
import { proxiesOf, proxyAwareAgent, webAddress } from "../../../../common/http.js";
import { tryParse } from "../../../../common/json.js";
import type { RewardInput } from "../../../../common/reward-types.js";
import { MAX_TIMER_MS } from "../../../../common/workers/worker-process.js";
import { judgeChat, TOP_SCORE } from "./prompt.js";

const GROUPS_AT_ONCE = 16;
const RETRY_WAITS_MS = [500, 2000];
const MAX_RESPONSE_BYTES = 4 * 2 ** 20;

const completion = z.object({ choices: z.array(z.object({ message: z.object({ content: z.string() }) })) });
const refusal = z.object({ error: z.object({ message: z.string() }) });

function scoresIn(body: string, count: number): number[] {
  const content = completion.safeParse(tryParse(body)).data?.choices[0]?.message.content;
  if (content === undefined) throw new Error("the judge's address does not answer as Chat Completions does");
  const { reply } = parseTurn(content, "tagged");
  const json = tryParse(reply.slice(reply.indexOf("{"), reply.lastIndexOf("}") + 1));
  const { data } = z.object({ scores: z.array(z.number().min(0).max(TOP_SCORE)).length(count) }).safeParse(json);
  if (!data) throw new Error(`the judge did not give ${count} scores from 0 to ${TOP_SCORE}: ${excerpt(reply, 100)}`);
  return data.scores;
}

export function remoteJudge(baseUrl: string, model: string, rubric: string | undefined, timeoutSeconds: number) {
  const { origin, pathname, search } = webAddress("--judge-url", baseUrl);
  const path = `${pathname.replace(/\/$/, "")}/chat/completions${search}`;
  // Not OPENAI_API_KEY, which would then go to whatever address a config file names.
  const key = process.env.JUDGE_API_KEY;
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const dispatcher = proxyAwareAgent({ ...proxiesOf(process.env), maxResponseSize: MAX_RESPONSE_BYTES });
  const limit = pLimit(GROUPS_AT_ONCE);

  async function ask(inputs: readonly RewardInput[]): Promise<number[]> {
    const question = `Answer with JSON only: {"reasons": "a short comparison", "scores": [${inputs.length} numbers, in the episodes' order]}`;
    const messages = judgeChat(inputs, rubric, question);
    const body = JSON.stringify({ model, messages, response_format: { type: "json_object" } });
    const signal = AbortSignal.timeout(Math.min(Math.ceil(1000 * timeoutSeconds), MAX_TIMER_MS));
    for (let attempt = 0; ; attempt++) {
      const response = await dispatcher.request({ origin, path, method: "POST", headers, body, signal });
      const [status, text] = [response.statusCode, await response.body.text()];
      if (status === 200) return scoresIn(text, inputs.length);
      const wait = status === 429 || status >= 500 ? RETRY_WAITS_MS[attempt] : undefined;
      const said = refusal.safeParse(tryParse(text)).data?.error.message ?? "";
      if (wait === undefined) throw new Error(`the judge answered with status ${status}. ${said}`.trim());
      await sleep(wait, undefined, { signal });
    }
  }

  return { score: (inputs: readonly RewardInput[]) => limit(ask, inputs), close: () => dispatcher.destroy() };
}
