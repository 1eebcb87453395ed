// A run's config, and what it asks of the model loader and of the memory planner.
import { ALGORITHMS, algorithmOf, usesReference } from "../algorithms/index.js";
import type { Layer } from "../config/layers.js";
import { flagOf } from "../config/names.js";
import { resolveOptions } from "../config/resolve.js";
import type { Command, RunConfig } from "../config/schema.js";
import { hasRewards } from "../config/usage.js";
import { type LoraSettings, PEFT_DEFAULTS } from "../models/adapter.js";
import type { ModelRequest } from "../models/open.js";
import { needsOwnReference, type PlannedModel, towerWorkOf, type Workload } from "../policy/memory-sizes.js";
import { BUILT_IN } from "../rollout/rewards/builtin/index.js";

const TRL_SCRIPT_DEFAULTS: LoraSettings = { ...PEFT_DEFAULTS, r: 16, alpha: 32, dropout: 0.05 };

function givenSettings(config: RunConfig): Partial<LoraSettings> {
  const split = (lists: readonly string[] | null) =>
    lists?.flatMap((names) => names.split(/[\s,]+/).filter(Boolean)) ?? null;
  const all = {
    r: config.lora_r,
    alpha: config.lora_alpha,
    dropout: config.lora_dropout,
    targetModules: split(config.lora_target_modules),
    targetParameters: split(config.lora_target_parameters),
    bias: config.lora_bias,
    rslora: config.use_rslora || null,
  };
  return Object.fromEntries(Object.entries(all).filter(([, value]) => value !== null));
}

/** The model that a run's options ask for. */
export function modelRequestOf(config: RunConfig): ModelRequest {
  const given = givenSettings(config);
  const { hasValueHead = false } = algorithmOf(config);
  const isOn = config.lora_r !== 0 && (config.use_peft ?? Object.keys(given).length > 0);
  return {
    model: config.model,
    revision: config.model_revision ?? undefined,
    adapter: config.lora_adapter ?? undefined,
    loadsIn4Bit: config.load_in_4bit,
    quantizesScales: config.use_bnb_nested_quant,
    lora: isOn ? given : undefined,
    loraDefaults: config.use_peft ? TRL_SCRIPT_DEFAULTS : PEFT_DEFAULTS,
    disablesDropout: config.disable_dropout || hasValueHead,
    hasValueHead,
    trainsTower: config.vision_tower === "trained",
  };
}

/** Turns layers of options, highest precedence first, into a whole checked config, and notices of one line each. */
export function resolveConfig(command: Command, layers: readonly Layer[]): { config: RunConfig; notices: string[] } {
  return resolveOptions(command, layers, { algorithms: ALGORITHMS, rewards: BUILT_IN });
}

/** `longest` is the tokens of the longest prompt or, in supervised training, of the longest row or pack. */
export function workloadOf(
  config: RunConfig,
  shape: PlannedModel,
  longest: number,
  trains: boolean,
  maxImageTokens = longest,
): Workload {
  const { learnsFrom, klOption, needsWholeGroups } = algorithmOf(config);
  const { spec, parameters, adapter } = shape;
  const hasReference = trains && usesReference(config) && needsOwnReference(shape);
  const model = { spec, parameters, adapter, trains, hasReference, tower: towerWorkOf(shape, maxImageTokens) };
  if (learnsFrom === "examples") {
    const samplesToEvaluate = hasRewards(config);
    // A held-out prompt is the start of its row.
    const longestCompletion = longest - 1 + (samplesToEvaluate ? config.max_completion_length : 0);
    return { ...model, isSupervised: true, samplesToEvaluate, longestPrompt: 1, longestCompletion, groupSize: 1 };
  }
  return {
    ...model,
    withoutReference: klOption && `${flagOf(klOption)} 0`,
    hasWholeGroups: needsWholeGroups?.(config),
    hasEpisodes: Boolean(config.environment ?? config.agent),
    longestPrompt: longest,
    longestCompletion: config.max_completion_length,
    groupSize: config.num_generations,
  };
}
