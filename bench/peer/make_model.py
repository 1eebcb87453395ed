"""make_model.py FOLDER SHAPE_JSON: saves a tied model of that shape, with seeded random weights, that never stops."""

import json
import sys
from pathlib import Path

import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM


@torch.no_grad()
def rule_out_eos(model):
    """With no bias in the head, one hidden channel serves as one: every token sets it, and no layer writes to it."""
    embeddings = model.model.embed_tokens.weight
    embeddings[:, 0] = 0.25
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[0] = 0
        layer.mlp.down_proj.weight[0] = 0
    probe = torch.randint(len(tiny.CHARACTERS), (1, 64))
    channel = model.model(probe).last_hidden_state[..., 0]
    embeddings[tiny.EOS, 0] -= 40 / channel.min()
    assert model(probe).logits.log_softmax(-1)[..., tiny.EOS].max() < -30


def main():
    folder, shape = Path(sys.argv[1]), json.loads(sys.argv[2])
    config = AutoConfig.for_model(
        **shape, tie_word_embeddings=True, max_position_embeddings=2048, bos_token_id=None, eos_token_id=tiny.EOS
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    rule_out_eos(model)
    partial = tiny.empty_folder(folder.with_suffix(".partial"))
    model.save_pretrained(partial)
    tiny.make_tokenizer().save_pretrained(partial)
    partial.rename(folder)


if __name__ == "__main__":
    main()
