// Checks and defaults for what callers pass to a policy. common/policy-types.ts describes the same arguments.

import { z } from "zod";
import type { SampleOptions } from "../common/policy-types.js";
import { PPO_LEARNING_RATE, type PpoSettings, ppoStepOptions } from "../config/options/ppo.js";
import { type OptionName, type OptionValues, options } from "../config/schema.js";
import { DEFAULT_PICTURE_SETTINGS } from "../models/picture-geometry.js";
import { LOSS_OPTIONS, type LossType } from "./loss.js";

export const MAX_ROWS = 2 ** 20;
const DEFAULT_MAX_TOKENS = 512;
/** Smaller divisors act no differently, until the logits overflow and every row of the batch is lost. */
const MIN_DIVISOR = 1e-15;
export const asDivisor = (value: number) => value && Math.min(1 / MIN_DIVISOR, Math.max(MIN_DIVISOR, value));

const text = z.string().min(1);
const count = z.int().positive();
const nonNegative = z.number().nonnegative();
const decay = nonNegative.lt(1);
const temperature = z.number().positive().default(1);
const message = z.union([z.looseObject({ role: z.string() }), z.looseObject({ from: z.string() })]);
/** Typed arrays are as good as plain ones. */
const numbers = (item: z.ZodType<number>) =>
  z.preprocess((value) => (ArrayBuffer.isView(value) ? Array.from(value as Int32Array) : value), z.array(item));
const ids = numbers(z.int32());
const floats = numbers(z.number());
const messages = z.array(message);
const prompt = z
  .union(
    [z.string(), messages, ids.transform((list) => Int32Array.from(list))],
    "a prompt is a string, a list of messages or a list of token ids",
  )
  .refine((given) => typeof given === "string" || given.length > 0, "a prompt needs a message or a token");
const variables = z.record(z.string(), z.json()).optional();
const chat = { tools: z.array(z.looseObject({})).optional(), chatTemplateKwargs: variables };
const unread = z.unknown().optional();

/** A row may be a whole sample with what it earned. Any other key is a mistake. */
const completionRow = z.strictObject({
  prompt,
  tokens: ids,
  ...chat,
  routes: z.strictObject({ prompt: z.instanceof(Uint8Array), tokens: z.instanceof(Uint8Array) }).optional(),
  ...{ text: unread, logprobs: unread, finishReason: unread, reward: unread, score: unread, advantage: unread },
});
const maskedRow = completionRow.extend({ mask: numbers(z.literal([0, 1])).optional() });
const hasFullMask = ({ tokens, mask = tokens }: { tokens: number[]; mask?: number[] }) => mask.length === tokens.length;
const SHORT_MASK = "mask needs one entry for each token";

const LOGPROB_FIELDS = ["oldLogprobs", "referenceLogprobs", "samplerLogprobs"] as const;

const advantageRow = maskedRow
  .extend({
    advantage: z.union([z.number(), floats]).optional(),
    weight: z.number().optional(),
    oldLogprobs: floats.optional(),
    referenceLogprobs: floats.optional(),
    samplerLogprobs: floats.optional(),
  })
  .refine(hasFullMask, SHORT_MASK)
  .superRefine((row, context) => {
    for (const name of ["advantage", ...LOGPROB_FIELDS] as const) {
      const list = row[name];
      if (Array.isArray(list) && list.length !== row.tokens.length)
        context.addIssue(`${name} needs one entry for each token`);
    }
  });

const ppoRow = maskedRow
  .extend({ score: z.number() })
  .refine(hasFullMask, SHORT_MASK)
  .refine(({ tokens, mask }) => mask?.includes(1) ?? tokens.length > 0, "a row needs a token that the model wrote");

/** The rows of a training call can be scored as they are. Every token gets its log-prob. */
const ofTraining = { weight: unread, oldLogprobs: unread, referenceLogprobs: unread, samplerLogprobs: unread };
const scoredRow = completionRow.extend({ ...ofTraining, mask: unread }).transform(({ mask: _, ...row }) => row);

const step = z.strictObject({
  learningRate: nonNegative,
  beta1: decay.default(0.9),
  beta2: decay.default(0.999),
  epsilon: z.number().positive().default(1e-8),
  weightDecay: nonNegative.default(0),
  maxGradNorm: nonNegative.default(1),
});

const camelCase = (name: string) => name.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase());

/** Training options in camel case. The options themselves have the checks and the defaults. */
function fromOptions<Name extends OptionName>(names: readonly Name[]) {
  return {
    shape: Object.fromEntries(names.map((name) => [camelCase(name), options[name].type.schema.optional()])),
    read: (given: object) =>
      Object.fromEntries(
        names.map((name) => {
          const value = Reflect.get(given, camelCase(name));
          return [name, value === undefined ? options[name].default : value];
        }),
      ) as Pick<OptionValues, Name>,
  };
}

const ppoSettings = fromOptions(Object.keys(ppoStepOptions) as (keyof PpoSettings)[]);
const ppo = z
  .strictObject({
    ...ppoSettings.shape,
    miniBatchSize: count.nullable().default(null),
    gradientAccumulationSteps: count.default(1),
    seed: z.int().optional(),
  })
  .transform(({ miniBatchSize, gradientAccumulationSteps: accumulationSteps, seed, ...given }) => ({
    settings: ppoSettings.read(given),
    miniBatchSize,
    accumulationSteps,
    seed,
  }));

const lossSettings = fromOptions(LOSS_OPTIONS);
const loss = z
  .strictObject({
    ...lossSettings.shape,
    temperature,
    lossType: z.enum([...(options.loss_type.type.choices ?? []), "nll"] as LossType[]).default("dapo"),
    importanceSamplingLevel: z.enum(["token", "sequence", "sequence_sum"]).default("token"),
    entropyCoef: z.number().default(0),
    maxCompletionLength: count.default(DEFAULT_MAX_TOKENS),
  })
  .transform(({ importanceSamplingLevel, entropyCoef, maxCompletionLength, ...given }) => ({
    loss: {
      ...lossSettings.read(given),
      loss_type: given.lossType,
      importance_sampling_level: importanceSamplingLevel,
    },
    entropyCoef,
    maxCompletionLength,
  }));

export const schemas = {
  ppoRows: z.array(ppoRow).min(1),
  ppoStep: step.extend({
    temperature,
    learningRate: nonNegative.default(PPO_LEARNING_RATE),
    maxGradNorm: nonNegative.default(0),
  }),
  text,
  prompts: z.array(prompt),
  scoredRows: z.array(scoredRow),
  trainingRows: z.array(advantageRow).superRefine((rows, context) => {
    for (const name of LOGPROB_FIELDS)
      if (new Set(rows.map((row) => !row[name])).size > 1) context.addIssue(`give ${name} for all rows or for none`);
  }),
  customRows: z.array(maskedRow.extend(ofTraining).refine(hasFullMask, SHORT_MASK)),
  customLoss: z.object({ loss: z.number().optional(), gradients: z.array(floats) }),
  callback: z.custom((value) => typeof value === "function", "expected a function"),
  ids,
  anyText: z.string(),
  messages,
  chat: z.strictObject(chat),
  load: z.strictObject({
    revision: text.optional(),
    device: z.enum(["auto", "cpu", "cuda", "mps"]).default("auto"),
    dtype: z.enum(["auto", "float32", "bfloat16"]).default("auto"),
    threads: count.max(4096).optional(),
    memoryLimit: z.number().positive().optional(),
    maxTokensPerPass: count.optional(),
    reference: z.boolean().default(false),
    processes: count.max(1024).default(1),
    zeroStage: z.int().min(0).max(3).optional(),
    offload: z.boolean().default(false),
    lora: z
      .strictObject({
        r: count.max(2 ** 16),
        alpha: z.number().positive(),
        dropout: decay,
        targetModules: z.array(text),
        targetParameters: z.array(text),
        bias: z.enum(["none", "all", "lora_only"]),
        rslora: z.boolean(),
        seed: z.int(),
      })
      .partial()
      .optional(),
    adapter: text.optional(),
    loadIn4bit: z.boolean().default(false),
    useBnbNestedQuant: z.boolean().default(true),
    chatTemplatePath: text.optional(),
    chatTemplateKwargs: variables,
    eosToken: text.optional(),
    ppo: ppo.optional(),
    vision: z
      .strictObject({
        tower: z.enum(["frozen", "trained"]).default("frozen"),
        minPixels: count.nullable().default(null),
        maxPixels: count.nullable().default(null),
        videoFrames: count.max(4096).nullable().default(null),
        videoFps: z.number().positive().default(DEFAULT_PICTURE_SETTINGS.videoFps),
      })
      .prefault({}),
  }),
  sample: z.strictObject({
    ...chat,
    n: count.max(MAX_ROWS).default(1),
    maxTokens: count.default(DEFAULT_MAX_TOKENS),
    temperature: nonNegative.transform(asDivisor).default(1),
    topK: z.int().nonnegative().default(0),
    topP: z.number().positive().max(1).default(1),
    minP: nonNegative.max(1).default(0),
    repetitionPenalty: z.number().positive().transform(asDivisor).default(1),
    stopStrings: z.array(text).default([]),
    recordRoutes: z.boolean().default(false),
    seed: z.int().optional(),
    signal: z.instanceof(AbortSignal).optional(),
    onToken: z
      .custom<SampleOptions["onToken"]>((value) => typeof value === "function", "expected a function")
      .optional(),
  }),
  logprobs: z.strictObject({ temperature, reference: z.boolean().default(false) }),
  custom: z.strictObject({ temperature }),
  loss,
  step,
  save: z.strictObject({
    dtype: z.enum(["float32", "bfloat16", "float16"]).default("float32"),
    merged: z.boolean().default(false),
  }),
};

export type LoadOptions = z.output<typeof schemas.load>;
