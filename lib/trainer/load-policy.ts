// `loadPolicy()`: the trainer's own policy, for a loop that a user writes. This file only checks arguments, turns text
// into tokens and back, and keeps overlapping calls in order.

import type { z } from "zod";
import { miniBatchSizeOf, type PpoState, ppoStep } from "../algorithms/ppo.js";
import { isPicture, readMessages } from "../chat/messages.js";
import type { Renderer } from "../chat/renderer.js";
import type { Tokenizer } from "../chat/tokenizer.js";
import { argument, badOption, withCode } from "../common/errors.js";
import type { ChatMessage } from "../common/messages.js";
import type { Policy, PolicyOptions, PolicyRenderer, PolicyTokenizer } from "../common/policy-types.js";
import { seedFrom } from "../common/random.js";
import { at, sum } from "../common/values.js";
import { withoutPictures } from "../data/media/picture-reader.js";
import { DEFAULT_PICTURE_SETTINGS } from "../models/picture-geometry.js";
import { type LoadOptions, schemas } from "../policy/arguments.js";
import { scoredLength, type TokenRow, type TrainingRow } from "../policy/batch.js";
import { PromptEncoder } from "../policy/encoder.js";
import { CallQueue, inferenceOver } from "../policy/inference.js";
import { type Loss, lossWeights } from "../policy/loss.js";
import { chatExample } from "../rollout/chat-example.js";
import { type Backend, keepsReference, openBackend, openPolicyFolder, seedOf } from "./policy-backend.js";
import { openRemoteBackend } from "./remote-policy.js";

type GivenRow = z.output<typeof schemas.trainingRows>[number];

function tokenizerOver(tokenizer: Tokenizer): PolicyTokenizer {
  return {
    eosTokenId: tokenizer.eosTokenId,
    encode: async (text) => [...(await tokenizer.encode(argument("text", schemas.anyText, text)))],
    decode: async (tokens, { skipSpecialTokens = true } = {}) =>
      tokenizer[skipSpecialTokens ? "decode" : "decodeWhole"](argument("tokens", schemas.ids, tokens)),
  };
}

function rendererOver(renderer: Renderer): PolicyRenderer {
  function textOnly(given: unknown): ChatMessage[] {
    const messages = readMessages(argument("messages", schemas.messages, given));
    if (!messages.flatMap(({ content }) => content).some(isPicture)) return messages;
    throw badOption("Token ids cannot hold a picture. Give the messages themselves as the prompt.");
  }
  return {
    async prompt(messages) {
      const { encode, startsInThinking } = renderer.prompt(textOnly(messages));
      return { tokens: [...(await encode())], startsInThinking };
    },
    async reply(turn, messages) {
      const { ids, startsInThinking } = await renderer.reply(
        textOnly(messages),
        argument("turn", schemas.ids, turn).at(-1),
      );
      return { tokens: [...ids], startsInThinking };
    },
    async parse(turn, { startsInThinking = false } = {}) {
      const ids = Int32Array.from(argument("turn", schemas.ids, turn));
      const { text, thinking, reply, calls } = await renderer.parse(ids, startsInThinking);
      return { text, thinking, reply, calls };
    },
    async example(messages) {
      const loss = { promptLength: 0, onPrompt: false, onOtherRoles: false };
      const { tokens, mask } = await chatExample(renderer, withoutPictures(textOnly(messages)), loss);
      const start = mask.indexOf(1);
      return {
        prompt: [...tokens.subarray(0, start)],
        tokens: [...tokens.subarray(start)],
        mask: [...mask.subarray(start)],
      };
    },
  };
}

/** One call is one micro-batch, and rows with equal prompts are a group. */
function trainingRows(
  given: readonly GivenRow[],
  rows: readonly TokenRow[],
  { loss, entropyCoef, maxCompletionLength }: z.output<typeof schemas.loss>,
): TrainingRow[] {
  const lengths = rows.map(scoredLength);
  const groups = new Map(rows.map(({ prompt }): [unknown, number[]] => [prompt, []]));
  for (const [row, { prompt }] of rows.entries()) groups.get(prompt)?.push(at(lengths, row));
  const meanLengths = new Map([...groups].map(([prompt, group]) => [prompt, Math.max(1, sum(group)) / group.length]));
  const tokens = Math.max(1, sum(lengths));
  const weights = lossWeights(loss.loss_type, {
    lengths,
    meanLengthsInGroup: rows.map(({ prompt }) => meanLengths.get(prompt) ?? 1),
    generationTokens: tokens,
    maxCompletionLength,
    ...{ stepsPerGeneration: 1, accumulationSteps: 1, processes: 1 },
  });
  const floats = (list: number[] | undefined) => list && Float32Array.from(list);
  const isImitation = loss.loss_type === "nll";
  const isPerToken = !isImitation && given.some(({ advantage }) => Array.isArray(advantage));
  return given.map(({ advantage: own, weight, oldLogprobs, referenceLogprobs, samplerLogprobs }, index) => {
    const row = at(rows, index);
    const filled = (value: number) => new Float32Array(row.tokens.length).fill(value);
    const advantage = isImitation ? 1 : own;
    if (advantage === undefined) throw badOption(`rows, at ${index}.advantage: every loss but nll needs one`);
    if (loss.vllm_importance_sampling_correction && !samplerLogprobs)
      throw badOption(`rows, at ${index}.samplerLogprobs: vllmImportanceSamplingCorrection needs them`);
    return {
      ...row,
      advantage: Array.isArray(advantage) ? 0 : advantage,
      tokenAdvantages: Array.isArray(advantage) ? floats(advantage) : isPerToken ? filled(advantage) : undefined,
      weight: weight ?? at(weights, index),
      old: isImitation ? undefined : floats(oldLogprobs),
      reference: floats(referenceLogprobs),
      sampler: floats(samplerLogprobs),
      entropyWeights: entropyCoef === 0 ? undefined : filled(entropyCoef / tokens),
    };
  });
}

function policyOver(policy: Backend, encoder: PromptEncoder, chosen: LoadOptions): Policy {
  const { adapter } = encoder.model;
  const seed = seedOf(chosen);
  const queue = new CallQueue();
  let ppoState: PpoState | null = null;

  function requireTraining(): void {
    if (policy.cannotTrain) throw badOption(policy.cannotTrain);
  }
  function requireReference(): void {
    if (adapter && !adapter.stored) return;
    if (!keepsReference(chosen)) throw badOption("The policy has no reference: load it with { reference: true }.");
    requireTraining();
  }
  async function backward(rows: TrainingRow[], loss: Loss): Promise<number> {
    const dropoutSeed = seedFrom("dropout", seed, policy.updates);
    const results = await policy.forwardBackward(rows, loss, { dropoutSeed });
    return sum(results.map((result) => (result ? result.statistics.loss + result.statistics.balancing : 0)));
  }
  async function close(): Promise<void> {
    await Promise.all([policy.close(), encoder.close()]);
  }

  return {
    tokenizer: tokenizerOver(encoder.tokenizer),
    renderer: (options = {}) => rendererOver(encoder.renderer(argument("renderer options", schemas.chat, options))),
    ...inferenceOver(policy, encoder, queue, requireReference, { sharesCache: true }),

    async forwardBackward(rows, options = {}) {
      requireTraining();
      const settings = argument("forwardBackward options", schemas.loss, options);
      const given = argument("rows", schemas.trainingRows, rows);
      const { beta, temperature } = settings.loss;
      const asksReference = beta !== 0 && !given[0]?.referenceLogprobs;
      if (asksReference) requireReference();
      return queue.inOrder(encoder.rows(given), async (encoded) => {
        const batch = trainingRows(given, encoded, settings);
        const scores = asksReference ? await policy.forward(encoded, temperature, true) : [];
        for (const [row, { logprobs }] of scores.entries()) at(batch, row).reference = logprobs;
        return { loss: await backward(batch, settings.loss) };
      });
    },

    async forwardBackwardCustom(rows, lossOf, options = {}) {
      requireTraining();
      argument("loss", schemas.callback, lossOf);
      const { temperature } = argument("forwardBackwardCustom options", schemas.custom, options);
      return queue.inOrder(encoder.rows(argument("rows", schemas.customRows, rows)), async (encoded) => {
        // As in `logprobs`, masked tokens are scored too, so that the two can be subtracted.
        const unmasked = encoded.map(({ mask: _, ...row }) => row);
        const logprobs = (await policy.forward(unmasked, temperature)).map((scores) => [...scores.logprobs]);
        const { loss = Number.NaN, gradients } = argument(
          "the loss's result",
          schemas.customLoss,
          await lossOf(logprobs),
        );
        if (
          gradients.length !== encoded.length ||
          encoded.some(({ tokens }, row) => gradients[row]?.length !== tokens.length)
        )
          throw badOption("the loss's result: gradients needs a list for each row, with one entry for each token");
        // On-policy, the surrogate's derivative with respect to a token's log-prob is minus its advantage.
        const advantages = gradients.map((row) => Float32Array.from(row, (gradient) => -gradient));
        const batch = encoded.map((row, index) => ({
          ...row,
          advantage: 0,
          weight: 1,
          tokenAdvantages: advantages[index],
        }));
        await backward(batch, { temperature, router_aux_loss_coef: 0 });
        return { loss };
      });
    },

    async step(options) {
      requireTraining();
      return queue.update(argument("step options", schemas.step, options), (settings) => policy.step(settings));
    },

    async ppoStep(rows, options = {}) {
      const { ppo } = chosen;
      if (!ppo) throw badOption("ppoStep needs a value head: load the policy with { ppo: {} }.");
      requireTraining();
      const { temperature, ...optimizer } = argument("ppoStep options", schemas.ppoStep, options);
      const given = argument("rows", schemas.ppoRows, rows);
      return queue.inOrder(encoder.rows(given), async (encoded) => {
        const plan = {
          ...ppo,
          loss: { temperature },
          miniBatchSize: miniBatchSizeOf(ppo.miniBatchSize, given.length, ppo.accumulationSteps),
          shuffleKey: [seed, policy.updates],
          learningRate: optimizer.learningRate,
          step: () => policy.step(optimizer),
        };
        const scored = given.map(({ score }, row) => ({ ...at(encoded, row), score }));
        const { state, metrics } = await ppoStep(policy, plan, ppoState, scored);
        ppoState = state;
        return metrics;
      });
    },

    async save(folder, options = {}) {
      const settings = argument("save options", schemas.save, options);
      await queue.inOrder(argument("folder", schemas.text, folder), (path) =>
        withCode(policy.save(path, { ...settings, eos: encoder.endOfTurn })),
      );
    },

    async saveState(folder) {
      requireTraining();
      await queue.inOrder(argument("folder", schemas.text, folder), (path) =>
        withCode(policy.saveState(path, ppoState, encoder.endOfTurn)),
      );
    },

    async loadState(folder) {
      requireTraining();
      await queue.update(argument("folder", schemas.text, folder), async (path) => {
        ppoState = await withCode(policy.loadState(path));
      });
    },

    close,
    [Symbol.asyncDispose]: close,
  };
}

async function load(name: string, given: PolicyOptions): Promise<Policy> {
  const options = argument("loadPolicy options", schemas.load, given);
  const opened = await openPolicyFolder(argument("model", schemas.text, name), options);
  const backend = await (options.processes > 1
    ? openRemoteBackend({ model: name, options })
    : openBackend(opened, options));
  const pictures = { ...DEFAULT_PICTURE_SETTINGS, ...options.vision };
  return policyOver(
    backend,
    new PromptEncoder(opened.model, opened.tokenizer, pictures, options.chatTemplateKwargs),
    options,
  );
}

/** Loads a Hugging Face folder or hub id. Gradients and optimizer state take memory only once they are used. */
export function loadPolicy(model: string, options: PolicyOptions = {}): Promise<Policy> {
  return withCode(load(model, options));
}
