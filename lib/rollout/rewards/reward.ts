import type { FrozenModel } from "../../common/policy-types.js";
import type { RewardInput } from "../../common/reward-types.js";
import type { Row } from "../../common/values.js";

export interface Score {
  value: number | null;
  metrics: Record<string, number>;
  /** Its metrics are sums over an episode's steps, so one that it lacks is 0, and not unknown. */
  isSummed?: boolean;
  /** What went wrong, with the reward's name. The value is then null. */
  failure?: string;
}

export interface ScorerOptions {
  timeoutSeconds: number;
  /** The most processes for each reward that runs in workers. */
  workers: number | undefined;
  answerColumn: string;
  rewardPattern: string | undefined;
  targetLength: number | undefined;
  maxCompletionLength: number;
  judge?: { model?: string; url?: string; rubric?: string };
}

export interface WantedModel {
  reward: string;
  source: string;
  mustClassify?: boolean;
  /** The run sets this before the first call. */
  loaded?: FrozenModel;
}

/** A reward of any origin, ready to call. */
export interface Reward {
  /** Whether `score` takes a whole group. If not, it takes a list of one. */
  group: boolean;
  /** One score for each input. Never rejects. */
  score(inputs: RewardInput[]): Promise<Score[]>;
  model?: WantedModel | undefined;
  checkRow?(row: Row, where: string): void;
  close?(): Promise<void>;
}
