"""Writes one small tokenizer under several configs, and prints, as JSON, the ids that transformers gives with each.

Its tokenizer.json has Qwen2's split pattern, as in a Qwen3.5 checkpoint that older transformers saved, or Qwen3.5's.
The arguments are a folder to write in, and the texts.
"""

import json
import sys
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5

# The model's type, the tokenizer's class, and the pattern in the file.
CASES = [
    ("qwen3_5", "Qwen2Tokenizer", QWEN3_5),
    ("qwen3_5", "Qwen2Tokenizer", QWEN2),
    ("qwen3_5", "TokenizersBackend", QWEN2),
    ("qwen3_5_moe", "Qwen2TokenizerFast", QWEN2),
    ("qwen3_5_moe_text", None, QWEN2),
    ("qwen3_5_text", None, QWEN2),
    ("qwen3_5_text", "Qwen3_5Tokenizer", QWEN2),
    ("qwen3_5_text", "TokenizersBackend", QWEN3_5),
    ("qwen3_5_text", "TokenizersBackend", QWEN2),
    ("qwen3_moe", "Qwen2Tokenizer", QWEN2),
]


def trained(texts):
    """Its merges ignore every boundary, so the ids show where a pattern splits."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def encode(folder, tokenizer, texts, model_type, named, pattern):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named} if named else {}))
    loaded = AutoTokenizer.from_pretrained(folder)
    return {"folder": str(folder), "eosTokenId": loaded.eos_token_id, "ids": loaded(texts)["input_ids"]}


if __name__ == "__main__":
    root, texts = Path(sys.argv[1]), json.loads(sys.argv[2])
    tokenizer = trained(texts)
    print(json.dumps([encode(root / str(index), tokenizer, texts, *case) for index, case in enumerate(CASES)]))
