import type { Agent } from "../common/agent-types.js";
import type { RewardSource } from "../common/reward-types.js";
import type { Row } from "../common/values.js";
import type { FoldedValues } from "./folded-options.js";
import type { OptionValues } from "./schema.js";
import type { TrlOnlyName } from "./trl-only.js";

type Rows<R> = string | readonly string[] | readonly R[] | AsyncIterable<R> | null;

/** `R` is inferred from `data` alone. Other columns can still be read, as `unknown`. */
type Rewards<R> = RewardSource<NoInfer<R> & Row> | readonly RewardSource<NoInfer<R> & Row>[];

/** Aliases, and options that take more forms than `RunConfig` keeps. */
interface OtherForms<R> {
  data: Rows<R>;
  eval_data: Rows<object>;
  model_name_or_path: string;
  model_name: string;
  dataset_name: string;
  num_processes: number;
  agent: string | Agent<NoInfer<R> & Row> | null;
  reward_funcs: Rewards<R>;
  reward: Rewards<R>;
  rewards: Rewards<R>;
  reward_weights: readonly number[] | null;
  reward_clip_range: readonly number[] | null;
  lora_target_modules: string | readonly string[] | null;
  environment_options: Record<string, unknown> | null;
  stop_strings: string | readonly string[];
  report_to: string | readonly string[] | null;
  scale_rewards: OptionValues["scale_rewards"] | boolean;
  chat_template_kwargs: Record<string, unknown> | null;
}

type SnakeCaseOptions<R> = Omit<OptionValues, keyof OtherForms<R>> &
  OtherForms<R> &
  FoldedValues &
  Record<TrlOnlyName, unknown>;

type CamelCase<Name> = Name extends `${infer Head}_${infer Tail}` ? `${Head}${Capitalize<CamelCase<Tail>>}` : Name;

/** Any of the options, each as `num_generations` or as `numGenerations`. */
export type EitherCase<Options> = { [Name in keyof Options as Name | CamelCase<Name>]?: Options[Name] };

/** What a user of the library passes. `R` is the type of a data row. */
export type TrainOptions<R = Row> = EitherCase<SnakeCaseOptions<R>>;

/** What a recipe takes. An option of its own replaces the core option of that name. */
export type RecipeOptions<Own> = EitherCase<Omit<SnakeCaseOptions<object>, keyof Own>> & EitherCase<Own>;
