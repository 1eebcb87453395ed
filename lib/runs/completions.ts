import type { ChatMessage } from "../common/messages.js";
import { hideInStrings, keyHider } from "../common/secrets.js";
import type { Group } from "../rollout/groups.js";

/** One line of completions.jsonl. */
export interface CompletionRecord {
  step: number;
  /** The prompt's index in its step or evaluation, from 0. */
  group: number;
  /** The row's index in its file, from 0. */
  row: number;
  prompt: unknown;
  /** These and `completion_ids` are all 0 where their text holds a secret. */
  prompt_ids: number[];
  completion_ids: number[];
  completion: string;
  logprobs: number[];
  finish_reason: "stop" | "length";
  reward: number;
  rewards: Record<string, number | null>;
  /** What its rewards measured, if anything. */
  metrics?: Record<string, number>;
  /** For an episode: 1 where a token was sampled, and its turns with the replies to them. */
  loss_mask?: number[];
  messages?: ChatMessage[];
  faults?: string[];
  /** For an agent: each branch has the next `length` of `completion_ids`, after a prompt of its own. */
  branches?: { prompt_ids: number[]; length: number }[];
  /** In training only. In PPO it is the mean of those of the sampled tokens. */
  advantage?: number;
  /** In PPO, for each token, and 0 for one that was inserted. */
  values?: number[];
  token_advantages?: number[];
  /** Set on a completion that dynamic sampling or resampling replaced. */
  dropped?: true;
}

export function completionRecords(
  step: number,
  place: number,
  { source, episodes }: Group,
  rewardNames: readonly string[],
): CompletionRecord[] {
  const hideKeys = keyHider();
  /** A secret is redacted in the logged text, but could still be decoded from the token ids. */
  function loggedIds(ids: Iterable<number>, text: unknown): number[] {
    let holdsKey = false;
    hideInStrings(text, (part) => {
      holdsKey ||= hideKeys(part) !== part;
      return part;
    });
    return holdsKey ? [...ids].fill(0) : [...ids];
  }
  const promptIds = loggedIds(source.ids, source.prompt);
  return episodes.map((episode) => ({
    step,
    group: place,
    row: source.index,
    prompt: episode.log?.prompt ?? source.prompt,
    prompt_ids: [...promptIds],
    completion_ids: loggedIds(episode.tokens, [episode.text, episode.log?.messages]),
    completion: episode.text,
    logprobs: [...episode.logprobs],
    finish_reason: episode.finishReason,
    reward: episode.reward,
    rewards: Object.fromEntries(rewardNames.map((name, index) => [name, episode.results[index]?.value ?? null])),
    ...((episode.log || episode.results.some(({ metrics }) => Object.keys(metrics).length > 0)) && {
      metrics: Object.assign({}, ...episode.results.map(({ metrics }) => metrics)),
    }),
    ...(episode.log && {
      loss_mask: [...(episode.mask ?? [])],
      messages: episode.log.messages,
      faults: episode.log.faults,
    }),
    ...(episode.branches && {
      branches: episode.branches.map(({ prompt, length }) => ({ prompt_ids: loggedIds(prompt, episode.log), length })),
    }),
  }));
}
