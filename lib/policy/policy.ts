// The public face of the engine: text in, text out, and the verbs of a custom training loop.
import { randomInt } from "node:crypto";
import type { Region, WorkPlan } from "../../bindings/types.js";
import { spellRow } from "../data/row-index.js";
import { Decoders } from "../media/decoders.js";
import { PAGE_SIZE, type PictureSettings, USUAL_SETTINGS } from "../media/geometry.js";
import { type EncodedPrompt, encodeIllustrated, PictureReader, unillustrated } from "../media/picture-reader.js";
import type { ModelFolder } from "../model/folder.js";
import { openModel } from "../model/open.js";
import { saveMerged, saveModel } from "../model/save.js";
import { loadTokenizer } from "../prompt/tokenizer.js";
import { CohortError } from "../shared/errors.js";
import type { Prompt } from "../shared/messages.js";
import { seedFrom } from "../shared/random.js";
import { at, sum } from "../shared/values.js";
import { argument, schemas } from "./arguments.js";
import type { TokenRow } from "./batch.js";
import { Engine, type SampledRow } from "./engine.js";
import { chooseHardware, type Hardware } from "./hardware.js";
import { clippedLoss } from "./loss.js";
import { towerWorkOf } from "./memory-job.js";
import type { Policy, PolicyOptions } from "./types.js";
import { planWork } from "./work-plan.js";

/** A policy's prompts are not known in advance, so its passes are planned for rows of about this length. */
const TYPICAL_TOKENS = 256;

/** A model too large to train here can still sample and score. Training it then fails with the planner's reason. */
function planForPolicy(model: ModelFolder, hardware: Hardware): { plan: WorkPlan; cannotTrain?: unknown } {
  const work = {
    ...model,
    tower: towerWorkOf(model, TYPICAL_TOKENS),
    hasReference: false,
    longestPrompt: TYPICAL_TOKENS,
    longestCompletion: TYPICAL_TOKENS,
    groupSize: 8,
  };
  try {
    return { plan: planWork({ ...work, trains: true }, hardware) };
  } catch (cannotTrain) {
    return { plan: planWork({ ...work, trains: false }, hardware), cannotTrain };
  }
}

function policyOver(engine: Engine, cannotTrain: unknown, adapterSeed: number, settings: PictureSettings): Policy {
  const { model, tokenizer } = engine;
  const decoders = new Decoders(PAGE_SIZE);
  const pictures = model.vision && new PictureReader({ vision: model.vision, tokenizer }, decoders, settings, ".");
  let updates = 0;
  let previous: Promise<unknown> = Promise.resolve();

  /** Calls reach the engine in the order in which they were made, however long each takes to get ready. */
  function inTurn<Ready, Result>(
    ready: Ready | Promise<Ready>,
    act: (ready: Ready) => Result | Promise<Result>,
  ): Promise<Result> {
    const result = Promise.allSettled([previous, ready]).then(async () => act(await ready));
    previous = result;
    return result;
  }

  /** Equal prompts get the same array, so that the engine computes them once. */
  async function encodeAll(prompts: readonly Prompt[]): Promise<EncodedPrompt[]> {
    const encoded = new Map<string, Promise<EncodedPrompt>>();
    return Promise.all(
      prompts.map((prompt, index) => {
        const key = spellRow({ prompt });
        const one = encoded.get(key) ?? encode(prompt, `The prompt at index ${index}`);
        encoded.set(key, one);
        return one;
      }),
    );
  }

  async function encode(prompt: Prompt, where: string): Promise<EncodedPrompt> {
    const whole = pictures ? await pictures.illustrate(prompt, {}, where) : unillustrated(prompt);
    const encoded = whole.cells < model.spec.context ? await encodeIllustrated(tokenizer, whole) : undefined;
    const length = encoded?.ids.length ?? whole.cells;
    if (encoded && length > 0 && length < model.spec.context) return encoded;
    throw new CohortError("BAD_DATA", `${where} has ${length} tokens; it needs from 1 to ${model.spec.context - 1}.`);
  }

  async function tokenRows(rows: readonly { prompt: Prompt; tokens: number[] }[]): Promise<TokenRow[]> {
    const prompts = await encodeAll(rows.map(({ prompt }) => prompt));
    return prompts.map(({ ids, pictures }, row) => ({
      prompt: ids,
      pictures,
      tokens: Int32Array.from(at(rows, row).tokens),
    }));
  }

  async function withVisuals(prompts: readonly Prompt[]) {
    const encoded = await encodeAll(prompts);
    return Promise.all(encoded.map(async ({ ids, pictures }) => ({ prompt: ids, visuals: await pictures?.load() })));
  }

  async function close(): Promise<void> {
    await Promise.all([engine.close(), decoders.close()]);
  }

  return {
    async sample(prompts, options = {}) {
      const { n, seed = randomInt(2 ** 47), signal, ...settings } = argument("sample options", schemas.sample, options);
      const groups = await inTurn(withVisuals(argument("prompts", schemas.prompts, prompts)), (encoded) => {
        signal?.throwIfAborted();
        const requests = encoded.map((prompt, place) => ({ ...prompt, size: n, key: [seed, place] }));
        return engine.sample(requests, settings, signal);
      });
      const toSample = async (row: Promise<SampledRow>) => {
        const { tokens, logprobs, finishReason } = await row;
        return { text: await tokenizer.decode(tokens), tokens: [...tokens], logprobs: [...logprobs], finishReason };
      };
      return Promise.all(groups.map((rows) => Promise.all(rows.map(toSample))));
    },

    async logprobs(rows, options = {}) {
      const { temperature } = argument("logprobs options", schemas.logprobs, options);
      const encoded = tokenRows(argument("rows", schemas.scoredRows, rows));
      const scores = await inTurn(encoded, (batch) => engine.score(batch, temperature));
      return scores.map(({ logprobs }) => [...logprobs]);
    },

    async forwardBackward(rows, options = {}) {
      if (cannotTrain) throw cannotTrain;
      const { temperature, epsilon, epsilonHigh } = argument("forwardBackward options", schemas.loss, options);
      const given = argument("rows", schemas.trainingRows, rows);
      const tokenMean = 1 / Math.max(1, sum(given.map(({ tokens }) => tokens.length)));
      const losses = await inTurn(tokenRows(given), (encoded) => {
        const batch = given.map(({ advantage, weight = tokenMean, oldLogprobs }, index) => ({
          ...at(encoded, index),
          advantage,
          weight,
          old: oldLogprobs && Float32Array.from(oldLogprobs),
        }));
        const loss = clippedLoss(temperature, epsilon, epsilonHigh ?? epsilon);
        return engine.forwardBackward(
          batch.filter(({ advantage }) => advantage !== 0),
          loss,
          seedFrom("dropout", adapterSeed, updates),
        );
      });
      return { loss: sum(losses.map(({ statistics }) => statistics.loss)) };
    },

    async step(options) {
      if (cannotTrain) throw cannotTrain;
      return inTurn(argument("step options", schemas.step, options), async (settings) => {
        const result = await engine.step({ ...settings, step: updates + 1 });
        updates += Number(result.applied);
        return result;
      });
    },

    async save(folder, options = {}) {
      const { dtype, merged } = argument("save options", schemas.save, options);
      const merges = merged && model.adapter !== undefined;
      const write = (regions: Region[]) => engine.write(merges ? "merged" : "weights", regions);
      await inTurn(argument("folder", schemas.text, folder), (path) =>
        (merges ? saveMerged : saveModel)(model, path, dtype, write),
      );
    },

    close,
    [Symbol.asyncDispose]: close,
  };
}

/** Loads a Hugging Face folder or hub id. Gradients and optimizer state take memory only once they are used. */
export async function loadPolicy(model: string, options: PolicyOptions = {}): Promise<Policy> {
  const { revision, device, dtype, threads, memoryLimit, lora, adapter, vision } = argument(
    "loadPolicy options",
    schemas.load,
    options,
  );
  const hardware = await chooseHardware({ device, dtype, threads: threads ?? null, memory_limit: memoryLimit ?? null });
  const { seed = 0, ...settings } = lora ?? {};
  const given = Object.fromEntries(Object.entries(settings).filter(([, value]) => value !== undefined));
  const folder = await openModel({
    model: argument("model", schemas.text, model),
    revision,
    adapter,
    lora: lora && given,
    trainsTower: vision.tower === "trained",
  });
  const tokenizer = await loadTokenizer(folder.path);
  const { plan, cannotTrain } = planForPolicy(folder, hardware);
  const engine = await Engine.open(folder, tokenizer, plan, {
    ...hardware,
    trains: !cannotTrain,
    offload: false,
    float32Head: false,
    tf32: false,
  });
  try {
    await engine.load(seed);
  } catch (error) {
    await engine.close();
    throw error;
  }
  return policyOver(engine, cannotTrain, seed, { ...USUAL_SETTINGS, ...vision });
}
