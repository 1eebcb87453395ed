// The mean, over the types of test on the page, of the share that pass.
import { meanRate, ratesBy } from "../bench/rates.js";
import { benchReward } from "../bench/reward.js";

export default benchReward("bench_macroavg", (verdicts) => meanRate(Object.values(ratesBy("type", verdicts))));
