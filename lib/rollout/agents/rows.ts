// The rows of an agent's run. The agent makes its own prompts, so a row needs no column, and only limits are known.
import { Renderer } from "../../chat/renderer.js";
import type { Tokenizer } from "../../chat/tokenizer.js";
import type { RunConfig } from "../../config/schema.js";
import type { Dataset } from "../../data/dataset.js";
import type { ModelShape } from "../../models/folder.js";
import type { PromptSet } from "../prompt-set.js";
import type { Scorer } from "../rewards/scorer.js";

/** Memory is planned before any request is seen. */
const DEFAULT_PROMPT_TOKENS = 4096;

export function agentPromptLimit({ max_prompt_length: limit }: RunConfig, { spec }: ModelShape): number {
  return Math.min(limit ?? DEFAULT_PROMPT_TOKENS, spec.context - 1);
}

interface Context extends Pick<PromptSet, "notice"> {
  config: RunConfig;
  model: ModelShape;
  tokenizer: Tokenizer;
  scorer: Pick<Scorer, "checkRow">;
  signal?: AbortSignal;
}

export async function openAgentRows(context: Context, dataset: Dataset, limit: number | null): Promise<PromptSet> {
  const { config, model, tokenizer, scorer, signal, notice } = context;
  const renderer = new Renderer(tokenizer, { variables: config.chat_template_kwargs });
  // A model that cannot chat is refused now, and not in every rollout.
  await renderer.nextTurn([{ role: "user", content: "?" }]);
  const length = Math.min(dataset.length, limit ?? dataset.length);
  for (let index = 0; index < length; index++) {
    signal?.throwIfAborted();
    scorer.checkRow(await dataset.row(index), dataset.locate(index));
  }
  const longest = agentPromptLimit(config, model);
  return {
    length,
    skipped: 0,
    longest,
    maxImageTokens: model.vision ? longest : 0,
    endOfTurn: renderer.endToken,
    get: async (index) => ({
      index,
      position: index,
      row: await dataset.row(index),
      prompt: [],
      ids: new Int32Array(),
    }),
    notice,
  };
}
