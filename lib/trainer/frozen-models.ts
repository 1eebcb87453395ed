// The frozen models of a run: those that its rewards ask for, and a teacher. Each rank that samples holds its own copy.

import { isDeepStrictEqual } from "node:util";
import type { WorkPlan } from "../../bindings/types.js";
import type { Models } from "../algorithms/algorithm.js";
import { loadTokenizer, type Tokenizer } from "../chat/tokenizer.js";
import { CohortError, located } from "../common/errors.js";
import type { Resources } from "../common/resources.js";
import type { RunConfig } from "../config/schema.js";
import { balanceByTokens } from "../distributed/load-balance.js";
import { World } from "../distributed/world.js";
import type { ModelFolder, ModelShape } from "../models/folder.js";
import { type ModelRequest, openModel } from "../models/open.js";
import { DEFAULT_PICTURE_SETTINGS } from "../models/picture-geometry.js";
import { isClassifier } from "../models/tensor-names.js";
import { PromptEncoder } from "../policy/encoder.js";
import type { Hardware } from "../policy/hardware.js";
import { frozenModelOver } from "../policy/inference.js";
import type { FrozenBytes } from "../policy/memory-sizes.js";
import { planFrozen } from "../policy/planner.js";
import { TokenPolicy } from "../policy/policy.js";
import type { WantedModel } from "../rollout/rewards/reward.js";
import type { RunHooks } from "./hooks.js";
import { longestIn, maxImageTokensIn, rewardModelsOf, type Task } from "./task.js";

export interface PlannedFrozen extends FrozenBytes {
  folder: ModelFolder;
  tokenizer: Tokenizer;
  plan: WorkPlan;
  /** Rewards that name the same model share it. The teacher has none. */
  wantedBy: WantedModel[];
}

type Finding = Pick<RunHooks, "emit" | "signal"> & { hardware: Hardware };

/** A generative reward model reads a prompt with its completion, and its answer's length is not known in advance. */
const TYPICAL_ANSWER_TOKENS = 256;

export function checkRewardModel({ config }: ModelShape, wantedBy: readonly WantedModel[]): void {
  const scoring = wantedBy.find(({ mustClassify }) => mustClassify);
  if (scoring && !isClassifier(config))
    throw new CohortError("BAD_MODEL", `${scoring.source} is not a sequence classifier, so it gives no score.`);
}

/** The teacher scores the student's token ids, so each has to mean the same to both. `longest` is a row's tokens. */
export async function checkTeacher(
  teacher: ModelShape,
  student: { model: ModelShape; tokenizer: Tokenizer; task: Task },
  longest: number,
): Promise<Tokenizer> {
  const refusal = (reason: string) => new CohortError("BAD_MODEL", `${reason}.`);
  const { spec } = student.model;
  const tokenizer = await loadTokenizer(teacher.path);
  const [ours, theirs] = [student.tokenizer.tokenBytes(), tokenizer.tokenBytes()];
  // A later model of a family may have added tokens at the end.
  const hasSameTokens =
    isDeepStrictEqual(ours.offsets, theirs.offsets.slice(0, ours.offsets.length)) &&
    Buffer.compare(ours.bytes, theirs.bytes.subarray(0, ours.bytes.length)) === 0 &&
    [...student.tokenizer.addedTokens].every(([text, id]) => tokenizer.addedTokens.get(text) === id);
  if (!hasSameTokens) throw refusal("its tokenizer is not the student's. Give a teacher of the student's family");
  if (teacher.spec.vocabulary < spec.vocabulary)
    throw refusal(`its vocabulary of ${teacher.spec.vocabulary} lacks some of the student's ${spec.vocabulary} tokens`);
  if (teacher.spec.context < Math.min(longest, spec.context))
    throw refusal(`its context of ${teacher.spec.context} is too short for rows of ${longest} tokens`);
  if (maxImageTokensIn(student.task) > 0 && teacher.family !== student.model.family)
    throw refusal(`the rows have pictures, so it has to be a ${student.model.family} model too`);
  return tokenizer;
}

function download(request: ModelRequest, { emit, signal }: Finding) {
  return openModel(request, { onProgress: (progress) => emit({ type: "download", ...progress }), signal });
}

/** Downloads and checks them, and loads no weights. */
export async function findFrozen(
  config: RunConfig,
  student: Parameters<typeof checkTeacher>[1],
  finding: Finding,
): Promise<PlannedFrozen[]> {
  const wanted = rewardModelsOf(student.task);
  const lengths = { longestPrompt: longestIn(student.task), longestCompletion: config.max_completion_length };
  const longest = lengths.longestPrompt + lengths.longestCompletion;
  const found: PlannedFrozen[] = [];
  for (const source of new Set(wanted.map(({ source }) => source))) {
    const wantedBy = wanted.filter((other) => other.source === source);
    await located(`The model of reward ${wantedBy[0]?.reward}`, async () => {
      const folder = await download({ model: source, mayClassify: true }, finding);
      checkRewardModel(folder, wantedBy);
      const longestCompletion = isClassifier(folder.config) ? 1 : TYPICAL_ANSWER_TOKENS;
      const plan = planFrozen(folder, finding.hardware, { longestPrompt: longest, longestCompletion });
      found.push({ folder, tokenizer: await loadTokenizer(folder.path), ...plan, wantedBy });
    });
  }
  const { teacher } = config;
  if (teacher === null) return found;
  return located(`--teacher ${teacher}`, async () => {
    const folder = await download({ model: teacher }, finding);
    const tokenizer = await checkTeacher(folder, student, longest);
    return [...found, { folder, tokenizer, ...planFrozen(folder, finding.hardware, lengths, true), wantedBy: [] }];
  });
}

/** Gives the rewards their models. Returns the teacher's forward pass, if there is one, divided among the samplers. */
export async function loadFrozen(
  config: RunConfig,
  { frozen, hardware, world }: { frozen: readonly PlannedFrozen[]; hardware: Hardware; world: World },
  resources: Resources,
): Promise<Models["teacher"]> {
  let teacher: TokenPolicy | undefined;
  for (const { folder: model, tokenizer, plan, wantedBy } of world.samplerIndex === undefined ? [] : frozen) {
    const alone = new World(undefined, 0, wantedBy.length === 0 ? world.signal : undefined);
    const policy = resources.hold(
      await TokenPolicy.open({ model, tokenizer, plan, hardware, world: alone, trains: false }),
    );
    if (wantedBy.length === 0) teacher = policy;
    else {
      const encoder = resources.hold(
        new PromptEncoder(model, tokenizer, DEFAULT_PICTURE_SETTINGS, config.chat_template_kwargs ?? undefined),
      );
      const loaded = frozenModelOver(policy, encoder);
      for (const wanted of wantedBy) wanted.loaded = loaded;
    }
  }
  if (config.teacher === null) return undefined;
  return (rows, temperature) =>
    world.mapShares(rows, balanceByTokens(rows, world.samplers), world.samplerIndex, async (share) =>
      teacher
        ? teacher.forward(
            share.map((row) => ({ ...row, sampledBy: undefined })),
            temperature,
          )
        : [],
    );
}
