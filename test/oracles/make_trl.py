"""Writes test/fixtures/trl: three optimizer steps of TRL's own trainers on fixed completions, and rate schedules.

Two things are replaced: generation, and the reordering of a generation batch before it is cut into micro-batches.
"""

import itertools
import json
import logging
import random
import tempfile
from unittest.mock import patch

import tiny
import torch
from datasets import Dataset
from safetensors.torch import load_file, save_file
from transformers import PrinterCallback, Qwen2Config, TrainingArguments, get_scheduler
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

FOLDER = tiny.FIXTURES / "trl"
MAX_LENGTH = 12
TRAINERS = {"grpo": (GRPOTrainer, GRPOConfig), "rloo": (RLOOTrainer, RLOOConfig)}

MODEL = Qwen2Config(
    vocab_size=tiny.VOCAB_SIZE,
    hidden_size=16,
    intermediate_size=28,
    num_hidden_layers=2,
    num_attention_heads=1,
    num_key_value_heads=1,
    max_position_embeddings=1024,
    # A low theta turns every pair of a head. Otherwise some key biases get only rounding noise, which Adam magnifies.
    rope_parameters={"rope_type": "default", "rope_theta": 50.0},
    tie_word_embeddings=True,
    eos_token_id=tiny.EOS,
)
PROMPTS = (
    "2+3=|Name a colour:|Q|Count: 1 2 3|up, down,|Why?|Spell cat:|7*6|The sky is|a b a b|Hi|One more word:|Last"
).split("|")


# Both rewards are binary fractions, so that they are the same in float32 and in a double.
def residue(completion_ids, **_):
    return [None if len(ids) == 1 else sum(ids) % 8 / 4 for ids in completion_ids]


def brevity(completion_ids, **_):
    return [None if len(ids) % 4 == 1 else 1 - len(ids) / 16 for ids in completion_ids]


def make_completions():
    """Every three groups hold a bare EOS (unscorable), a row that `brevity` skips, cut rows and a tied group."""
    rng = random.Random(0)

    def completion(length, ends=True):
        tokens = rng.choices(range(len(tiny.CHARACTERS)), k=length)
        return tokens[:-1] + [tiny.EOS] if ends else tokens

    groups = []
    for _ in range(5):
        first = [completion(rng.choice([3, 4, 6])), completion(MAX_LENGTH, ends=False)]
        first += [completion(rng.choice([5, 9])), completion(rng.choice([7, 8]))]
        second = [completion(length) for length in [1, rng.choice([10, MAX_LENGTH]), rng.choice([2, 3, 7])]]
        second += [completion(MAX_LENGTH, ends=False)]
        body = completion(rng.choice([3, 5, 6]), ends=False)
        tied = [rng.sample(body, len(body)) + [tiny.EOS] for _ in range(4)]
        groups += [first, second, tied]
    return groups


def layout(batch, accumulation, **options):
    return {
        "learning_rate": 0.002,
        "max_steps": 3,
        "max_completion_length": MAX_LENGTH,
        "shuffle_dataset": False,
        "num_generations": 4,
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": accumulation,
        **options,
    }


def without(name, options):
    return {key: value for key, value in options.items() if key != name}


def on_policy(**options):
    """Three groups a step, in two micro-batches that split the middle group."""
    return layout(6, 2, **options)


def off_policy(**options):
    """The same three groups at all three steps."""
    return on_policy(num_iterations=3, **options)


SEQUENCE = {"importance_sampling_level": "sequence"}
GRPO_CASES = {
    "grpo": off_policy(loss_type="grpo"),
    "bnpo": off_policy(loss_type="bnpo"),
    "dr-grpo": off_policy(loss_type="dr_grpo"),
    "dapo": off_policy(),
    "cispo": off_policy(loss_type="cispo", epsilon_high=1.3),
    "sapo": off_policy(loss_type="sapo"),
    "luspo": off_policy(loss_type="luspo", **SEQUENCE),
    "vespo": off_policy(loss_type="vespo", learning_rate=0.001),
    "on-policy": on_policy(),
    "sequence-on-policy": on_policy(loss_type="grpo", **SEQUENCE),
    "sequence": off_policy(loss_type="grpo", **SEQUENCE),
    "sequence-beta": off_policy(loss_type="grpo", beta=0.3, **SEQUENCE),
    "beta": off_policy(beta=0.3),
    "beta-uncorrected": off_policy(beta=0.3, use_bias_correction_kl=False),
    # Delta binds only where a penalised token grew likelier, which takes rows that no earlier step trained on.
    "delta": layout(6, 1, steps_per_generation=4, delta=1.1, epsilon=0.03, epsilon_high=0.06),
    "scale-batch-temperature": off_policy(scale_rewards="batch", temperature=0.7),
    "normalize-then-sum": off_policy(multi_objective_aggregation="normalize_then_sum", reward_weights=[0.5, 2.0]),
    "mask-truncated": off_policy(mask_truncated_completions=True, reward_weights=[1.5, -0.5]),
    "top-entropy-on-policy": on_policy(top_entropy_quantile=0.25),
    "top-entropy": off_policy(top_entropy_quantile=0.75, beta=0.3, entropy_coef=0.2),
    "entropy-bonus": off_policy(entropy_coef=0.2),
    "adaptive-entropy": off_policy(
        use_adaptive_entropy=True, entropy_coef=0.1, entropy_coef_delta=0.1, entropy_coef_max=0.25, entropy_target=5.0
    ),
    "off-policy-mask": off_policy(off_policy_mask_threshold=0.1),
    "generation-spans-steps": layout(3, 2, steps_per_generation=8, scale_rewards="none"),
    "generations-within-step": layout(4, 4, steps_per_generation=2, lr_scheduler_type="cosine"),
    "sync-reference": on_policy(beta=0.3, sync_ref_model=True, ref_model_sync_steps=1),
    # Five prompts a step: two steps an epoch, three rows left over, and the third step starts again at the first row.
    "decay-cosine-epochs": without(
        "max_steps",
        layout(10, 2, num_train_epochs=1.5, lr_scheduler_type="cosine", warmup_steps=1)
        | {"weight_decay": 0.5, "max_grad_norm": 0.05},
    ),
    # Twelve micro-steps in windows of 5, 5 and 2. The third generation is sampled in step 1 and used up in step 2.
    "short-last-window": without("max_steps", layout(4, 5, steps_per_generation=2, num_train_epochs=1)),
}
RLOO_CASES = {
    "rloo": without("num_generations", layout(4, 2)),
    # One generation in two halves: the third step returns to the first half.
    "rloo-normalized": layout(6, 1, steps_per_generation=2, num_iterations=2)
    | {"normalize_advantages": True, "reward_clip_range": [0.5, 1.75], "learning_rate": 0.001},
}

# Options that cannot be dropped, or that by their arithmetic change nothing in this case.
INERT = {
    ("sequence-on-policy", "importance_sampling_level"),
    ("sync-reference", "beta"),
    ("decay-cosine-epochs", "lr_scheduler_type"),
}


def run(algorithm, options, completions):
    """Returns the metrics logged at each step, and the last step's gradient and weights."""
    trainer_class, config_class = TRAINERS[algorithm]
    groups = iter(completions)
    tensors = {}

    class FixedTrainer(trainer_class):
        def _generate_single_turn(self, prompt_ids, _images, _fields, size):
            rows = [list(ids) for _ in range(len(prompt_ids) // size) for ids in next(groups)[:size]]
            return (rows, None, None) if algorithm == "grpo" else rows

        def training_step(self, *arguments):
            loss = super().training_step(*arguments)
            # What the last micro-step leaves here is the whole sum, not yet clipped.
            tensors.update({f"gradient.{name}": value.grad.clone() for name, value in self.model.named_parameters()})
            return loss

    with (
        tempfile.TemporaryDirectory() as output,
        # TRL shuffles the rows, then sorts those of each optimizer step by length.
        patch(f"{trainer_class.__module__}.shuffle_sequence_dict", lambda batch: batch),
        patch(f"{trainer_class.__module__}.permute_sequence_dict", lambda batch, _order: batch),
    ):
        machine = {"use_cpu": True, "bf16": False, "activation_checkpointing": False}
        reporting = {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
        trainer = FixedTrainer(
            model=str(FOLDER / "model"),
            reward_funcs=[residue, brevity],
            args=config_class(output_dir=output, **machine, **reporting, **options),
            train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    tensors.update({f"weights.{name}": value.detach() for name, value in trainer.model.named_parameters()})
    return [without("step_time", entry) for entry in trainer.state.log_history if "loss" in entry], tensors


def check_case(name, options, metrics):
    assert [entry["step"] for entry in metrics] == [1, 2, 3], name
    last = metrics[-1]
    assert last["grad_norm"] > 0.01, f"{name}: the last step has next to no gradient"
    if "num_iterations" in options or options.get("steps_per_generation", 0) > options["gradient_accumulation_steps"]:
        if options.get("loss_type") not in ("sapo", "vespo"):  # These two have no clipping.
            clipped = last.get("clip_ratio/region_mean", last.get("cispo_clip_ratio"))
            assert 0 < clipped < 0.9, f"{name}: {clipped} of the last step is clipped"


def flattened(tensors, prefix):
    return torch.cat([tensors[key].flatten() for key in sorted(tensors) if key.startswith(prefix)])


def check_options_matter(name, algorithm, options, completions, tensors):
    """An engine that ignored an option must miss the weights by well over the 0.1% of the update that it is allowed."""
    weights = flattened(tensors, "weights.")
    update = weights - flattened(load_file(FOLDER / "model" / "model.safetensors"), "")
    for option in options.keys() - layout(0, 0).keys() - {"num_train_epochs", "steps_per_generation"}:
        if (name, option) not in INERT:
            _, other = run(algorithm, without(option, options), completions)
            assert (flattened(other, "weights.") - weights).norm() > 0.003 * update.norm(), f"{name}: {option} is idle"


def write_cases(completions, folder, tables):
    cases, gradients = [], {}
    for algorithm, table in tables.items():
        for name, options in table.items():
            metrics, tensors = run(algorithm, options, completions)
            check_case(name, options, metrics)
            check_options_matter(name, algorithm, options, completions, tensors)
            save_file(tensors, folder / f"{name}.safetensors")
            cases.append({"name": name, "algorithm": algorithm, "options": options, "metrics": metrics})
            gradients[name] = flattened(tensors, "gradient.")
    for (one, first), (other, second) in itertools.combinations(gradients.items(), 2):
        assert (first - second).norm() > 0.01 * first.norm(), f"{one} and {other} have the same gradient"
    tiny.write_json(folder / "cases.json", cases, indent=1)


def schedule(options):
    with tempfile.TemporaryDirectory() as output:
        args = TrainingArguments(output_dir=output, use_cpu=True, **options)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=args.learning_rate)
    warmup = args.get_warmup_steps(args.max_steps)
    scheduler = get_scheduler(args.lr_scheduler_type, optimizer, warmup, args.max_steps, args.lr_scheduler_kwargs)
    rates = []
    for _ in range(args.max_steps):
        rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return {"options": options, "rates": rates}


def write_schedules():
    kinds = [{"lr_scheduler_type": kind} for kind in ["linear", "cosine", "constant", "constant_with_warmup"]]
    for floor in [{"min_lr": 0.002}, {"min_lr_rate": 0.1}]:
        kinds.append({"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": floor})
    runs = [
        {"learning_rate": 0.01, "max_steps": 10, "warmup_steps": warmup, **kind}
        for kind in kinds
        for warmup in [0, 1, 4, 0.21]
    ]
    tiny.write_json(FOLDER / "schedules.json", [schedule(options) for options in runs])


def main():
    logging.getLogger("trl").setLevel(logging.ERROR)  # It warns of every unscorable row.
    tiny.empty_folder(FOLDER)
    tiny.random_model(MODEL, seed=0).save_pretrained(FOLDER / "model")
    tiny.make_tokenizer().save_pretrained(FOLDER / "model")
    (FOLDER / "rows.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS))
    completions = make_completions()
    tiny.write_json(FOLDER / "completions.json", completions)
    write_cases(completions, FOLDER, {"grpo": GRPO_CASES, "rloo": RLOO_CASES})
    write_schedules()


if __name__ == "__main__":
    main()
