import { mathsOption, option } from "../option.js";
import {
  boolean,
  choice,
  integer,
  list,
  nonEmptyText,
  nullable,
  number,
  path,
  positive,
  withSynonyms,
} from "../value-types.js";

export const loraOptions = {
  lora_r: mathsOption(
    nullable(integer({ min: 0, max: 2 ** 16 })),
    null,
    "Train a LoRA adapter of this rank on a frozen base. Any LoRA setting turns it on, and the rank is then 8. 0 is off.",
  ),
  lora_alpha: mathsOption(
    nullable(positive),
    null,
    "The adapter's update is scaled by this over the rank. Unset, it is 32.",
  ),
  lora_dropout: mathsOption(
    nullable(number({ min: 0, below: 1 })),
    null,
    "Dropout on the adapter's input, in the training pass. Unset, it is 0.",
  ),
  lora_target_modules: mathsOption(
    nullable(list(nonEmptyText, "names of modules")),
    null,
    "Ends of the paths of the modules to adapt, or all-linear. Unset, all-linear, or with use_peft PEFT's choice for the model.",
  ),
  lora_target_parameters: mathsOption(
    nullable(list(nonEmptyText, "names of parameters")),
    null,
    "Adapt the experts: mlp.experts.gate_up_proj, mlp.experts.down_proj or both. Modules are then adapted only if they are named.",
  ),
  lora_bias: mathsOption(
    nullable(choice("none", "all", "lora_only")),
    null,
    "Which of the base's biases the adapter trains copies of.",
  ),
  use_rslora: mathsOption(nullable(boolean), null, "Scale by lora_alpha over the square root of the rank."),
  use_peft: option(
    nullable(boolean),
    null,
    "true turns LoRA on with the defaults of TRL's scripts: rank 16, alpha 32, dropout 0.05. false turns it off.",
  ),
  disable_dropout: option(
    withSynonyms(boolean, [null, false]),
    false,
    "Make lora_dropout 0. A model's own dropout is never applied.",
  ),
  lora_adapter: option(
    nullable(path("a folder or a hub id")),
    null,
    "A saved PEFT adapter to put on model, whatever base it names.",
  ),
  load_in_4bit: mathsOption(boolean, false, "Hold the frozen base's linear layers in NF4, made as the model loads."),
  use_bnb_nested_quant: mathsOption(boolean, true, "With load_in_4bit, quantize the scales too, as QLoRA does."),
  merge_lora: option(
    boolean,
    false,
    "Also write the base with the adapter folded in, to merged/ in the output folder.",
  ),
};
