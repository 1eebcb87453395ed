// The judge reward. Only the order within a group matters to the advantages, so a judge that sees a group's episodes
// together needs no calibrated scale.
import { badOption } from "../../../../common/errors.js";
import { localReward } from "../../invoke.js";
import type { Reward, ScorerOptions } from "../../reward.js";
import { modelReward } from "../../with-model.js";
import { scoreLocally } from "./local.js";
import { TOP_SCORE } from "./prompt.js";
import { remoteJudge } from "./remote.js";

const name = "judge";
const asRewards = (scores: readonly number[]) => scores.map((score) => score / TOP_SCORE);

export function judgeReward({ judge: { model, url, rubric } = {}, timeoutSeconds }: ScorerOptions): Reward {
  if (model === undefined)
    throw badOption('The reward "judge" needs --judge-model: a folder or hub id, or a name at --judge-url.');
  if (url === undefined)
    return modelReward({ name, model, scoreGroup: (inputs, own) => scoreLocally(own, inputs, rubric).then(asRewards) });
  const { score, close } = remoteJudge(url, model, rubric, timeoutSeconds);
  return { ...localReward({ name, group: true, call: (inputs) => score(inputs).then(asRewards) }), close };
}
