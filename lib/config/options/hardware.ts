import { option } from "../option.js";
import { boolean, choice, count, nullable, positive } from "../value-types.js";

export const hardwareOptions = {
  device: option(choice("auto", "cpu", "cuda", "mps"), "auto", "Where the model runs."),
  dtype: option(
    choice("auto", "float32", "bfloat16"),
    "auto",
    "Precision of the computation. Master weights are float32.",
    {
      aliases: ["torch_dtype"],
    },
  ),
  threads: option(nullable(count), null, "CPU threads of the engine. Unset, it suits the machine."),
  memory_limit: option(
    nullable(positive),
    null,
    "GiB of memory to plan for, in each process. Unset, the device's total.",
  ),
  gradient_checkpointing: option(
    nullable(boolean),
    null,
    "Recompute activations in the backward pass to save memory. Unset, it is chosen from the memory.",
  ),
  max_tokens_per_pass: option(
    nullable(count),
    null,
    "Most tokens in one training pass. Unset, it is chosen from the memory.",
  ),
  max_decode_rows: option(
    nullable(count),
    null,
    "Most completions decoded at once. Unset, it is chosen from the memory.",
  ),
};
