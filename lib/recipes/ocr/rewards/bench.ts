// The share of the page's tests that pass.
import { rateOf } from "../bench/rates.js";
import { benchReward } from "../bench/reward.js";

export default benchReward("bench", (verdicts) => rateOf(verdicts).pass_rate);
