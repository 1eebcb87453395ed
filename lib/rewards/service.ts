// The module that reward workers run.
import { pathToFileURL } from "node:url";
import type { Service } from "../workers/protocol.js";
import { importUserFile } from "../workers/user-file.js";
import { invoke, perCompletion, type RewardCode } from "./invoke.js";
import type { Score } from "./reward.js";
import type { RewardInput } from "./types.js";

export type RewardSettings = { name: string; path: string } | { name: string; pattern: RegExp };

type RewardService = Service<RewardInput[], Score[], { group: boolean }>;

function serve(code: RewardCode, concurrency?: number): RewardService {
  return { about: { group: code.group }, concurrency, handle: (inputs) => invoke(code, inputs) };
}

async function serveFile(name: string, path: string): Promise<RewardService> {
  const { default: reward, group = false, concurrency } = await importUserFile(path);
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
  const call = (inputs: RewardInput[]) => reward(group ? inputs : inputs[0]);
  return serve({ name, group, call, url: pathToFileURL(path).href }, concurrency);
}

export async function start(settings: RewardSettings): Promise<RewardService> {
  if ("path" in settings) return serveFile(settings.name, settings.path);
  return serve(perCompletion(settings.name, ({ completion }) => Number(settings.pattern.test(completion))));
}
