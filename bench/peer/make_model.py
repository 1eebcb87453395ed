"""make_model.py FOLDER SHAPE_JSON: saves a tied model of that shape, with seeded random weights, that never stops."""

import json
import sys
from pathlib import Path

import tiny
import tiny_vision
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText


@torch.no_grad()
def rule_out_eos(model):
    """The head has no bias, so one hidden channel emulates it: every embedding sets it, and no layer changes it."""
    decoder = getattr(model.model, "language_model", model.model)
    embeddings = decoder.embed_tokens.weight
    embeddings[:, 0] = 0.25
    for name, weight in decoder.layers.named_parameters():
        if name.removesuffix(".weight").endswith(("o_proj", "out_proj", "down_proj")):
            weight[..., 0, :] = 0
    # TRL's training pass fails on a placeholder that it has sampled.
    never = [tiny.EOS, *(tiny_vision.PLACEHOLDERS if decoder is not model.model else [])]
    probe = torch.randint(len(tiny.CHARACTERS), (1, 64))
    channel = decoder(probe).last_hidden_state[..., 0]
    embeddings[never, 0] -= 40 / channel.min()
    assert model(probe).logits.log_softmax(-1)[..., never].max() < -30


def main():
    folder, shape = Path(sys.argv[1]), json.loads(sys.argv[2])
    shape.get("text_config", shape).update(max_position_embeddings=2048, bos_token_id=None, eos_token_id=tiny.EOS)
    sees = "vision_config" in shape
    config = AutoConfig.for_model(**shape | {"tie_word_embeddings": True}, **(tiny_vision.TOKEN_IDS if sees else {}))
    torch.manual_seed(0)
    model = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_config(config, dtype=torch.float32)
    rule_out_eos(model)
    partial = tiny.empty_folder(folder.with_suffix(".partial"))
    model.save_pretrained(partial)
    areas = (56 * 56, 1280 * 28 * 28)
    processor = tiny_vision.make_processor(config.model_type, 14, areas, areas) if sees else tiny.make_tokenizer()
    processor.save_pretrained(partial)
    partial.rename(folder)


if __name__ == "__main__":
    main()
