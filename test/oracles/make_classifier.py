"""Writes test/fixtures/classifier: a small reward model, with the scores that TRL would take from it."""

import tiny
import torch
from make_models import DECODER
from transformers import AutoModelForSequenceClassification, Qwen2Config


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


# Each list is scored in one call. Some share a start, one is the start of another, and one ends in padding.
TEXTS = [
    ["2+2=4", "2+2=5, I think", "2+2=", "2+2=4<|endoftext|>"],
    ["yes", "no"],
    [chat("Why?", "Because."), chat("Why?", ""), chat("Why?", "Because.")],
]


@torch.no_grad()
def main():
    folder = tiny.empty_folder(tiny.FIXTURES / "classifier")
    config = Qwen2Config(**DECODER, num_attention_heads=2, num_key_value_heads=1, num_labels=1, pad_token_id=tiny.PAD)
    model, tokenizer = tiny.random_model(config, 5, AutoModelForSequenceClassification), tiny.make_tokenizer()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    expected = []
    for texts in TEXTS:
        spelled = [
            text if isinstance(text, str) else tokenizer.apply_chat_template(text, tokenize=False) for text in texts
        ]
        batch = tokenizer(spelled, return_tensors="pt", padding=True, padding_side="right", add_special_tokens=False)
        expected.append({"texts": texts, "scores": tiny.rounded(model(**batch).logits[:, 0])})
    tiny.write_json(folder / "expected.json", expected)


if __name__ == "__main__":
    main()
