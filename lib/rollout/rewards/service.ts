// The module that reward workers run.
import { pathToFileURL } from "node:url";
import type { RewardInput } from "../../common/reward-types.js";
import { askParent, type Service } from "../../common/workers/protocol.js";
import { importUserFile } from "../../common/workers/user-file.js";
import { copyOf, invoke, perCompletion, type RewardCode } from "./invoke.js";
import { watchNetworkUse } from "./network-limit.js";
import type { Score } from "./reward.js";
import { remoteModel } from "./with-model.js";

export type RewardSettings = { name: string; path: string } | { name: string; pattern: RegExp };

export interface AboutReward {
  group: boolean;
  model: string | undefined;
}

export interface RewardReply {
  scores: Score[];
  /** The call's duration, if the reward waits on the network and leaves its concurrency to the pool. */
  networkSeconds: number | undefined;
}

type RewardService = Service<RewardInput[], RewardReply, AboutReward>;

/** Concurrent calls to a model are batched, so a high limit gives larger batches. */
const CONCURRENCY_WITH_MODEL = 256;

function serve(code: RewardCode, concurrency?: number, model?: string): RewardService {
  const usesNetwork = concurrency === undefined ? watchNetworkUse() : undefined;
  async function handle(inputs: RewardInput[]): Promise<RewardReply> {
    const started = performance.now();
    const scores = await invoke(code, inputs);
    return { scores, networkSeconds: usesNetwork?.() ? (performance.now() - started) / 1000 : undefined };
  }
  return { about: { group: code.group, model }, concurrency, handle };
}

async function serveFile(name: string, path: string): Promise<RewardService> {
  const { default: reward, group = false, concurrency, model } = await importUserFile(path);
  if (typeof reward !== "function") {
    throw new Error("has no function as its default export; write: export default ({ completion, row }) => ...");
  }
  if (typeof group !== "boolean") throw new Error('exports a "group" that is neither true nor false');
  if (
    concurrency !== undefined &&
    !(typeof concurrency === "number" && Number.isInteger(concurrency) && concurrency > 0)
  ) {
    throw new Error('exports a "concurrency" that is not a whole number above 0');
  }
  if (model !== undefined && (typeof model !== "string" || model === "")) {
    throw new Error('exports a "model" that is not a folder or a hub id');
  }
  const more = model ? [remoteModel(askParent)] : [];
  // A group arrives with one row for all its completions.
  const call = (inputs: RewardInput[]) => reward(group ? inputs.map(copyOf) : inputs[0], ...more);
  const code = { name, group, call, url: pathToFileURL(path).href };
  return serve(code, concurrency ?? (model ? CONCURRENCY_WITH_MODEL : undefined), model);
}

export async function start(settings: RewardSettings): Promise<RewardService> {
  if ("path" in settings) return serveFile(settings.name, settings.path);
  return serve(perCompletion(settings.name, ({ completion }) => Number(settings.pattern.test(completion))));
}
