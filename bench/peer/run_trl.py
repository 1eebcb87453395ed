"""TRL's side: trains with GRPOTrainer and writes metrics.jsonl in the form that Cohort does."""

import argparse
import functools
import json
import math
import os
import time
from pathlib import Path

import torch
from datasets import Dataset, Image
from peft import LoraConfig
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

# transformers renamed it in 5.23, and a GPU machine brings its own transformers.
RECOMPUTATION = next(
    name for name in ["activation_checkpointing", "gradient_checkpointing"] if name in GRPOConfig.__dataclass_fields__
)


def reward(completion_ids, **_):
    """The same function as in reward.ts."""
    return [functools.reduce(lambda h, token: (h * 31 + token) % 65521, ids, 0) / 65521 for ids in completion_ids]


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class WholeStepLog(TrainerCallback):
    """TRL's own step_time leaves out clipping and the optimizer. This runs from before sampling to after them."""

    def __init__(self, file):
        self.file = file

    def on_step_begin(self, *_, **__):
        self.began, self.sampling = now(), 0

    def on_step_end(self, *_, **__):
        self.seconds = now() - self.began

    def timed(self, generate):
        """Wraps the trainer's sampling, so that the log can give a step's time without it."""

        def wrapper(*args, **kwargs):
            began = now()
            result = generate(*args, **kwargs)
            self.sampling += now() - began
            return result

        return wrapper

    def on_log(self, *_, logs, **__):
        if "loss" in logs:
            lengths = {name: logs[name] for name in ["completions/mean_length", "num_tokens"]}
            times = {"step_time": self.seconds, "update_time": self.seconds - self.sampling}
            print(json.dumps(times | lengths), file=self.file)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["model", "data", "dtype", "device", "sampler", "output-dir"]:
        parser.add_argument(f"--{name}", required=True)
    sizes = ["num-generations", "per-device-train-batch-size", "gradient-accumulation-steps"]
    for name in [*sizes, "max-completion-length", "max-steps", "threads"]:
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--lora-r", type=int)
    parser.add_argument("--lora-target-modules")
    return parser.parse_args()


def longest_row(args, prompts):
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    if isinstance(prompts[0], str):
        encoded = tokenizer(prompts)
    else:
        encoded = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)
    return max(map(len, encoded["input_ids"])) + args.max_completion_length


def colocated_vllm(args, prompts):
    """Without the correction, which Cohort's side does not run either, and which costs TRL a pass."""
    return {
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_max_model_length": longest_row(args, prompts),
        "vllm_importance_sampling_correction": False,
    }


def continuous_batching(args, prompts):
    """A cache that holds every row of a step at full length. Left alone, it would take half the machine's memory."""
    longest = longest_row(args, prompts)
    rows = args.per_device_train_batch_size * args.gradient_accumulation_steps
    page = 256
    # Twice the need, because the scheduler admits no row once the cache is nearly full.
    cache = {"page_size": page, "num_blocks": 2 * rows * math.ceil(longest / page), "max_batch_tokens": 1024}
    return {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": cache}


def main():
    args = parse_arguments()
    # The GPU simulator cannot run Triton's kernels, so TRL runs on the CPU there.
    if "GPUSIM_SCRATCH" in os.environ:
        args.device = "cpu"
    # One GPU at most, as on Cohort's side.
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = first_gpu if args.device == "cuda" else ""
    torch.set_num_threads(args.threads)
    rows = Dataset.from_list([json.loads(line) for line in Path(args.data).read_bytes().splitlines()])
    if "image" in rows.column_names:
        rows = rows.cast_column("image", Image())
    prompts = list(rows["prompt"])
    config = GRPOConfig(
        **{name: value for name, value in vars(args).items() if name in GRPOConfig.__dataclass_fields__},
        **(continuous_batching(args, prompts) if args.sampler == "continuous" else {}),
        **(colocated_vllm(args, prompts) if args.sampler == "vllm" else {}),
        model_init_kwargs={"dtype": "float32", "attn_implementation": "sdpa"},
        bf16=args.dtype == "bfloat16",
        use_cpu=args.device == "cpu",
        **{RECOMPUTATION: False},
        optim="adamw_torch_fused",
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    with open(Path(args.output_dir) / "metrics.jsonl", "w") as metrics:
        lora = args.lora_r and LoraConfig(task_type="CAUSAL_LM", r=args.lora_r, target_modules=args.lora_target_modules)
        log = WholeStepLog(metrics)
        trainer = GRPOTrainer(args.model, reward, config, rows, callbacks=[log], peft_config=lora)
        trainer._generate = log.timed(trainer._generate)
        trainer.train()
    if trainer.model.dtype != torch.float32:
        raise SystemExit("TRL cast its master weights to bfloat16, so the two sides would not have the same precision.")


if __name__ == "__main__":
    main()
