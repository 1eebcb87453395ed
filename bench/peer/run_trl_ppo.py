"""TRL's side of the PPO benchmark. It writes metrics.jsonl in the form that Cohort does. Needs requirements-ppo.txt."""

import argparse
import functools
import json
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer
from trl import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer


def reward(tokens):
    """The same function as in reward.ts."""
    return torch.tensor(functools.reduce(lambda h, token: (h * 31 + token) % 65521, tokens.tolist(), 0) / 65521)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["model", "data", "output-dir"]:
        parser.add_argument(f"--{name}", required=True)
    sizes = ["batch-size", "mini-batch-size", "gradient-accumulation-steps", "ppo-epochs", "num-generations"]
    for name in [*sizes, "max-completion-length", "max-steps", "top-k", "threads"]:
        parser.add_argument(f"--{name}", type=int, required=True)
    for name in ["temperature", "top-p"]:
        parser.add_argument(f"--{name}", type=float, required=True)
    return parser.parse_args()


def main():
    args = parse_arguments()
    torch.set_num_threads(args.threads)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    prompts = [json.loads(line)["prompt"] for line in Path(args.data).read_bytes().splitlines()]
    queries = [torch.tensor(tokenizer.encode(prompt)) for prompt in prompts for _ in range(args.num_generations)]
    model = AutoModelForCausalLMWithValueHead.from_pretrained(args.model, attn_implementation="sdpa")
    model.config.use_cache = False
    names = ["batch_size", "mini_batch_size", "gradient_accumulation_steps", "ppo_epochs"]
    config = PPOConfig(**{name: getattr(args, name) for name in names}, accelerator_kwargs={"cpu": True})
    optimizer = torch.optim.Adam(model.parameters(), lr=config.learning_rate, fused=True)
    trainer = PPOTrainer(config, model, None, tokenizer, optimizer=optimizer)
    sampling = {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p, "do_sample": True}
    sampling |= {"max_new_tokens": args.max_completion_length, "pad_token_id": tokenizer.eos_token_id}

    with open(Path(args.output_dir) / "metrics.jsonl", "w") as metrics:
        for step in range(args.max_steps):
            began = time.perf_counter()
            batch = queries[step * args.batch_size : (step + 1) * args.batch_size]
            responses = trainer.generate(batch, batch_size=len(batch), return_prompt=False, use_cache=True, **sampling)
            sampled = time.perf_counter()
            trainer.step(batch, responses, [reward(tokens) for tokens in responses])
            length = sum(map(len, responses)) / len(responses)
            ended = time.perf_counter()
            times = {"step_time": ended - began, "update_time": ended - sampled}
            print(json.dumps(times | {"completions/mean_length": length}), file=metrics)


if __name__ == "__main__":
    main()
