// RoPE frequencies from config.json, under each scaling method.
import type { ModelSpec } from "../../../bindings/model.js";
import type { ConfigFields } from "../config-fields.js";

type Rotary = Pick<ModelSpec, "frequencies" | "rotaryScale">;

interface RopeSettings {
  rope: ConfigFields;
  theta: number;
  /** The channels of a head that RoPE turns. */
  headSize: number;
  context: number;
}

/** A RoPE scaling method: how it adjusts frequency number `index`, and the factor for cos and sin. */
type Scaling = (settings: RopeSettings) => { adjust: (frequency: number, index: number) => number; scale?: number };

const ramp = (value: number) => Math.min(1, Math.max(0, value));
const unscaled: Scaling = () => ({ adjust: (frequency) => frequency });

const llama3: Scaling = ({ rope, context }) => {
  const factor = rope.number("factor");
  const original = rope.size("original_max_position_embeddings", context);
  const low = rope.number("low_freq_factor");
  const high = rope.number("high_freq_factor");
  return {
    adjust(frequency) {
      const kept = ramp(((original * frequency) / (2 * Math.PI) - low) / (high - low));
      return kept * frequency + ((1 - kept) * frequency) / factor;
    },
  };
};

const yarn: Scaling = ({ rope, theta, headSize, context }) => {
  for (const name of ["mscale", "mscale_all_dim"]) rope.allowOnly(name);
  const original = rope.size("original_max_position_embeddings", context);
  const factor = rope.number("factor", context / original);
  const indexWith = (turns: number) => (headSize * Math.log(original / (2 * Math.PI * turns))) / (2 * Math.log(theta));
  const whole = rope.flag("truncate", true);
  const fast = indexWith(rope.number("beta_fast", 32));
  const slow = indexWith(rope.number("beta_slow", 1));
  const low = Math.max(whole ? Math.floor(fast) : fast, 0);
  const high = Math.min(whole ? Math.ceil(slow) : slow, headSize - 1);
  return {
    scale: rope.number("attention_factor", 0.1 * Math.log(Math.max(factor, 1)) + 1),
    adjust(frequency, index) {
      const stretched = ramp((index - low) / (high - low || 0.001));
      return (1 - stretched) * frequency + (stretched * frequency) / factor;
    },
  };
};

const SCALINGS = new Map<unknown, Scaling>([
  ["default", unscaled],
  // Older vision configs use this type. M-RoPE itself is configured in the tower's spec.
  ["mrope", unscaled],
  // Dynamic NTK scaling applies only beyond max_position_embeddings, and longer sequences are rejected.
  ["dynamic", unscaled],
  ["linear", ({ rope }) => ({ adjust: (frequency) => frequency / rope.number("factor") })],
  ["llama3", llama3],
  ["yarn", yarn],
]);

/**
 * Reads both layouts: transformers 4's `rope_theta` with `rope_scaling`, and 5's `rope_parameters`. A family with
 * partial RoPE gives its default `share` of each head.
 */
export function rotaryOf(config: ConfigFields, wholeHead: number, context: number, share?: number): Rotary {
  const section = config.section("rope_scaling") ?? config.section("rope_parameters");
  const rope = section ?? config;
  const kind = section?.raw("rope_type") ?? section?.raw("type") ?? "default";
  const scaling = SCALINGS.get(kind);
  if (!scaling)
    throw rope.refusal(`rope_type ${JSON.stringify(kind)} is not one of ${[...SCALINGS.keys()].join(", ")}`);
  const factor = "partial_rotary_factor";
  if (share === undefined) for (const fields of [config, rope]) fields.allowOnly(factor, 1);
  const headSize = Math.floor(wholeHead * rope.number(factor, config.number(factor, share ?? 1)));
  if (wholeHead % 2 !== 0) throw config.refusal(`the head size ${wholeHead} is not even`);
  if (headSize % 2 !== 0 || headSize === 0 || headSize > wholeHead)
    throw rope.refusal(`${factor} must give an even number of a head's ${wholeHead} channels, not ${headSize}`);
  const theta = rope.number("rope_theta", config.number("rope_theta", 10_000));
  const { adjust, scale = 1 } = scaling({ rope, theta, headSize, context });
  return {
    frequencies: Float32Array.from({ length: headSize / 2 }, (_, index) =>
      adjust(theta ** ((-2 * index) / headSize), index),
    ),
    rotaryScale: scale,
  };
}
