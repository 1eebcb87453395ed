"""Writes test/fixtures/balancing: make_trl.py's three steps on a mixture of experts, under TRL's balancing loss."""

import logging

import make_trl
import tiny
from transformers import Qwen3MoeConfig

FOLDER = tiny.FIXTURES / "balancing"
MODEL = Qwen3MoeConfig(
    vocab_size=tiny.VOCAB_SIZE,
    hidden_size=16,
    num_hidden_layers=2,
    num_attention_heads=1,
    num_key_value_heads=1,
    num_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=8,
    norm_topk_prob=True,
    router_aux_loss_coef=0.5,
    max_position_embeddings=1024,
    tie_word_embeddings=True,
    eos_token_id=tiny.EOS,
)
CASES = {
    "grpo": {
        "own-weight": make_trl.on_policy(),
        "masked": make_trl.on_policy(mask_truncated_completions=True, router_aux_loss_coef=2.0),
    },
    "rloo": {"rloo": make_trl.RLOO_CASES["rloo"]},
}

if __name__ == "__main__":
    logging.getLogger("trl").setLevel(logging.ERROR)
    tiny.empty_folder(FOLDER)
    tiny.random_model(MODEL, seed=0).save_pretrained(FOLDER / "model", save_original_format=False)
    tiny.make_tokenizer().save_pretrained(FOLDER / "model")
    make_trl.FOLDER = FOLDER
    make_trl.write_cases(make_trl.make_completions(), FOLDER, CASES)
