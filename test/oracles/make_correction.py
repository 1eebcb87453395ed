"""Writes test/fixtures/correction: TRL's GRPOTrainer with its sampler correction on, in the format of fixtures/trl.

The model, rows and completions are those of fixtures/trl. No vLLM runs: the sampler's log-prob of a token is the true
one at sampling time plus `sampler_error`. vespo has only the token modes, since TRL refuses it with the others.
"""

import logging
import math

import make_trl
import tiny
import torch
from make_trl import off_policy, on_policy
from trl import GRPOConfig, GRPOTrainer

FOLDER = tiny.FIXTURES / "correction"


def sampler_error(token, position):
    return 0.1 * ((7 * token + 3 * position) % 11 - 5)


class CorrectedTrainer(GRPOTrainer):
    __module__ = GRPOTrainer.__module__  # Where make_trl finds the shuffling to replace.

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.use_vllm = True  # Set this late, it starts no engine and only turns the correction on.
        generate = self._generate_single_turn

        def generate_with_logprobs(prompts, *rest):
            rows, _, _ = generate(prompts, *rest)
            return rows, [self.sampler_logprobs(prompt, row) for prompt, row in zip(prompts, rows, strict=True)], None

        self._generate_single_turn = generate_with_logprobs

    @torch.no_grad()
    def sampler_logprobs(self, prompt, row):
        true, _ = tiny.score(self.model, list(prompt), row, self.temperature)
        return [value + sampler_error(row[position], position) for position, value in enumerate(true.tolist())]


def corrected(mode, clip_min=None, clip_max=None):
    settings = {"correction": True, "mode": mode, "clip_min": clip_min, "clip_max": clip_max}
    return {f"vllm_importance_sampling_{name}": value for name, value in settings.items() if value is not None}


CASES = {
    "sequence-mask-on-policy": on_policy(**corrected("sequence_mask", clip_max=1.7)),
    "sequence-mask": off_policy(**corrected("sequence_mask", 0.52, 1.7)),
    "sequence-truncate-on-policy": on_policy(**corrected("sequence_truncate", 0.7, 1.4)),
    "sequence-truncate": off_policy(**corrected("sequence_truncate", clip_max=1.4), loss_type="grpo"),
    "token-mask-on-policy": on_policy(**corrected("token_mask", 0.7, 1.4)),
    "token-mask": off_policy(**corrected("token_mask", clip_max=1.4), beta=0.3),
    "token-truncate-on-policy": on_policy(**corrected("token_truncate", clip_max=1.15), temperature=0.7),
    "token-truncate": off_policy(**corrected("token_truncate", 0.85, 1.15)),
    "off-policy-mask": off_policy(**corrected("token_truncate", clip_max=1.15), off_policy_mask_threshold=0.105),
    # With the default epsilon, Adam blows this case's rounding up to 0.3% of the update on some processors.
    "vespo-token-mask": off_policy(
        **corrected("token_mask", 0.7, 1.4), loss_type="vespo", learning_rate=0.001, adam_epsilon=1e-4
    ),
    "vespo-token-truncate": off_policy(
        **corrected("token_truncate", 0.85, 1.15), loss_type="vespo", learning_rate=0.001
    ),
}


def check_bounds(name, options):
    """Every ratio is e to a multiple of 0.1. A bound next to one would leave the result to rounding."""
    for side in ["min", "max"]:
        tenths = 10 * math.log(options.get(f"vllm_importance_sampling_clip_{side}", math.exp(0.05)))
        assert abs(tenths - round(tenths)) > 0.1, f"{name}: clip_{side} is too close to a ratio"


def main():
    logging.getLogger("trl").setLevel(logging.ERROR)
    make_trl.TRAINERS["grpo"] = (CorrectedTrainer, GRPOConfig)
    # Left out, these two take TRL's defaults, which are the same.
    make_trl.INERT |= {(name, "vllm_importance_sampling_correction") for name in CASES}
    make_trl.INERT |= {(name, "vllm_importance_sampling_mode") for name in CASES if name.startswith("sequence-mask")}
    for name, options in CASES.items():
        check_bounds(name, options)
    completions = tiny.read_json(make_trl.FOLDER / "completions.json")
    make_trl.write_cases(completions, tiny.empty_folder(FOLDER), {"grpo": CASES})


if __name__ == "__main__":
    main()
