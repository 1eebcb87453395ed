"""Writes test/fixtures/token-weights: SOVA's advantages and TW-GRPO's loss from whole logits, with plain autograd."""

import math
import random

import tiny
import torch
from safetensors.torch import load_file, save_file

MODEL = tiny.FIXTURES / "models" / "qwen2"
TEMPERATURE, SPAN = 0.3, 0.7  # So cold that the clamp acts.
# The second row of the first group has no advantage. The second group is all wrong, and its rows begin alike.
GROUPS = [([1, 0.5, 0], [9, 14, 3], 0), ([0, 0, 0], [6, 11, 11], 3)]


def advantages_of(accuracies):
    rewards = torch.tensor(accuracies, dtype=torch.float64) + 1

    def against(others):
        return (rewards - others.mean()) / (others.std() + 1e-4)

    base = against(rewards)
    virtual = against(torch.cat([rewards, torch.tensor([2.0])]))
    return base if any(accuracies) else base + 0.03125 * (virtual - base)


def group_loss(model, prompt, rows, advantages):
    longest = max(map(len, rows))
    mask = torch.tensor([[position < len(row) for position in range(longest)] for row in rows])
    padded = torch.tensor([row + [0] * (longest - len(row)) for row in rows])
    logits = model(torch.cat([torch.tensor([prompt] * len(rows)), padded], 1)).logits[:, len(prompt) - 1 : -1]
    logprobs = torch.where(mask[..., None], (logits / TEMPERATURE).log_softmax(-1), -math.log(logits.size(-1)))
    gaps = logprobs.mean(0) - logprobs
    assert gaps.abs().max() > 11
    gaps = gaps.clamp(-11, 11)
    spread = (gaps.exp() - gaps - 1).sum(-1).mean(0)
    weights = 1 + SPAN * (spread - spread.min()) / (spread.max() - spread.min() + 1e-8)
    chosen = logprobs.gather(-1, padded[..., None])[..., 0]
    return -(mask * weights * (chosen - chosen.detach()).exp() * advantages[:, None]).sum() / mask.sum()


def main():
    model, rng, groups, total = tiny.load_model(MODEL).double(), random.Random(0), [], 0
    for accuracies, lengths, alike in GROUPS:
        prompt, start = (rng.choices(range(tiny.VOCAB_SIZE), k=count) for count in (8, alike))
        rows = [start + rng.choices(range(tiny.VOCAB_SIZE), k=length - alike) for length in lengths]
        advantages = advantages_of(accuracies)
        total += group_loss(model, prompt, rows, advantages) / len(GROUPS)
        groups.append({"prompt": prompt, "rows": rows, "accuracies": accuracies, "advantages": advantages.tolist()})
    total.backward()
    folder = tiny.empty_folder(tiny.FIXTURES / "token-weights")
    tiny.write_json(folder / "expected.json", {"temperature": TEMPERATURE, "loss": total.item(), "groups": groups})
    gradients = {name: model.get_parameter(name).grad.float() for name in load_file(MODEL / "model.safetensors")}
    save_file(gradients, folder / "gradients.safetensors")


if __name__ == "__main__":
    main()
