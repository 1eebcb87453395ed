"""Writes test/fixtures/config/trl-defaults.json: the fields of TRL's configs, and what TRL derives from them."""

import dataclasses
import json
from pathlib import Path

import trl

OUTPUT = Path(__file__).parent.parent / "fixtures" / "config" / "trl-defaults.json"
DERIVED = ["steps_per_generation", "generation_batch_size", "scale_rewards"]
CASES = [
    {},
    {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 6},
    {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "steps_per_generation": 2},
    {"per_device_train_batch_size": 2, "generation_batch_size": 32},
    {"scale_rewards": False},
    {"scale_rewards": True},
    {"loss_type": "cispo"},
    {"loss_type": "cispo", "epsilon_high": 2.0},
    {"per_device_train_batch_size": 4},
    {"per_device_train_batch_size": 3, "generation_batch_size": 16},
    {"steps_per_generation": 2, "generation_batch_size": 16},
    {"num_generations": 1},
    {"logging_steps": 0},
    {"save_steps": 2.5},
    {"warmup_steps": -1},
]


def defaults(config_class):
    return {
        field.name: field.default_factory() if field.default is dataclasses.MISSING else field.default
        for field in dataclasses.fields(config_class)
    }


def outcome(given):
    """What GRPOConfig makes of these options, or None if it refuses them."""
    try:
        config = trl.GRPOConfig(use_cpu=True, **given)
    except ValueError:
        return None
    names = DERIVED if config.epsilon_high is None else [*DERIVED, "epsilon_high"]
    return {name: getattr(config, name) for name in names}


def main():
    fixture = {
        "trl": trl.__version__,
        "grpo": defaults(trl.GRPOConfig),
        "rloo": defaults(trl.RLOOConfig),
        "sft": defaults(trl.SFTConfig),
        "cases": [{"given": given, "derived": outcome(given)} for given in CASES],
    }
    OUTPUT.write_text(json.dumps(fixture, indent=1) + "\n")


if __name__ == "__main__":
    main()
