// The prompt of an episode: the row's own, and the environment's first observation.
import type { RunConfig } from "../config/index.js";
import { hasColumn, promptOf } from "../data/prompts.js";
import type { Observation } from "../environments/types.js";
import { type PictureReader, unillustrated } from "../media/picture-reader.js";
import { located } from "../shared/errors.js";
import type { ChatMessage } from "../shared/messages.js";
import type { Row } from "../shared/values.js";
import { asPlainText, type Stage } from "./episode.js";

/** Text joins the user's last message, and messages follow it. */
function joined(own: readonly ChatMessage[], observed: readonly ChatMessage[], isText: boolean): ChatMessage[] {
  const [last, [first]] = [own.at(-1), observed];
  if (isText && first && last?.role === "user" && typeof last.content === "string") {
    return [...own.slice(0, -1), { ...last, content: `${last.content}\n\n${first.content}` }];
  }
  return [
    ...observed.filter(({ role }) => role === "system"),
    ...own,
    ...observed.filter(({ role }) => role !== "system"),
  ];
}

function messagesIn(observation: Observation | undefined): ChatMessage[] {
  return typeof observation === "string"
    ? observation
      ? [{ role: "user", content: observation }]
      : []
    : (observation ?? []);
}

/** `text` is what to encode. A row needs no prompt of its own if the environment has a first observation. */
export async function openEpisode(
  { environment, tokenizer, dialogue }: Stage,
  config: RunConfig,
  row: Row,
  where: string,
  pictures?: PictureReader,
) {
  const { observation, state } = await located(where, () => environment.start(row));
  const observed = messagesIn(observation);
  const { prompt_column: column, system_prompt: system } = config;
  const own =
    observed.length > 0 && column === "prompt" && !hasColumn(row, column)
      ? []
      : promptOf(row, { column, chat: true, systemPrompt: undefined }, where);
  function promptWith(messages: ChatMessage[]): ChatMessage[] {
    const all = joined(typeof own === "string" ? [] : own, messages, typeof observation === "string");
    return system === null || all.some(({ role }) => role === "system")
      ? all
      : [{ role: "system", content: system }, ...all];
  }
  const plain = promptWith(asPlainText(observed, tokenizer));
  const { prompt, cells, finish } = pictures ? await pictures.illustrateChat(plain, row, where) : unillustrated(plain);
  const text = await located(where, () => dialogue.opening(prompt, environment.tools, cells > 0));
  return { prompt: promptWith(observed), text, state, cells, finish };
}
