import { CohortError } from "../../common/errors.js";
import type { RewardInput } from "../../common/reward-types.js";
import { DeadlinePool } from "../../common/workers/pool.js";
import { compiledModule } from "../../common/workers/worker-process.js";
import { failed } from "./invoke.js";
import { NetworkLimit } from "./network-limit.js";
import type { Reward, ScorerOptions, WantedModel } from "./reward.js";
import type { AboutReward, RewardReply, RewardSettings } from "./service.js";
import { answerCall, type ModelCall } from "./with-model.js";

/** A reward that runs in workers of its own, so that it cannot disturb another. `label` begins its load errors. */
export async function pooledReward(label: string, settings: RewardSettings, options: ScorerOptions): Promise<Reward> {
  const wanted: WantedModel = { reward: settings.name, source: "its model" };
  const pool = new DeadlinePool<RewardInput[], RewardReply, AboutReward>({
    module: compiledModule("rollout/rewards/service.js"),
    settings,
    timeoutSeconds: options.timeoutSeconds,
    workers: options.workers,
    answer: (call) => answerCall(wanted, call as ModelCall),
  });
  const opened = await pool.open();
  if (!opened.ok) {
    await pool.close();
    throw new CohortError("BAD_REWARD", `${label} cannot be used: it ${opened.reason}`);
  }
  const { group, model: source } = opened.value;
  const usual = pool.concurrency;
  const limit = new NetworkLimit(usual);
  return {
    group,
    model: source === undefined ? undefined : Object.assign(wanted, { source }),
    async score(inputs) {
      const outcome = await pool.run(inputs);
      const scores = outcome.ok ? outcome.value.scores : inputs.map(() => failed(settings.name, outcome.reason));
      const seconds = outcome.ok ? outcome.value.networkSeconds : options.timeoutSeconds;
      const hasFailed = scores.some(({ failure }) => failure !== undefined);
      pool.concurrency = seconds === undefined ? usual : limit.after(seconds / options.timeoutSeconds, hasFailed);
      return scores;
    },
    close: () => pool.close(),
  };
}
