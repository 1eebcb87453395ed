"""Writes test/fixtures/real/smollm2.json: what transformers says, greedily and in float32, with a published model."""

import tiny
import torch
from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 40
CHATS = [
    [{"role": "user", "content": "Explain why ice floats on water."}],
    [
        {"role": "system", "content": "You answer in one short sentence."},
        {"role": "user", "content": "What is the capital of Portugal?"},
    ],
    [
        {"role": "user", "content": "A café sells 12 crêpes at €3 each. How much is that?"},
        {"role": "assistant", "content": "That is €36."},
        {"role": "user", "content": "Write a Python function\nthat works out such a total."},
    ],
]


@torch.no_grad()
def answer(model, tokenizer, messages):
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    tokens, margin = tiny.greedy(model, prompt, MAX_TOKENS, stop=tokenizer.eos_token_id)
    assert margin > 5e-3, "rounding could change a greedy token: pick another prompt"
    return {
        "messages": messages,
        "prompt": prompt,
        "tokens": tokens,
        "text": tokenizer.decode(tokens, skip_special_tokens=True),
        "logprobs": tiny.rounded(tiny.score(model, prompt, tokens, temperature=1)[0]),
    }


def main():
    model, tokenizer = tiny.load_model(MODEL), AutoTokenizer.from_pretrained(MODEL)
    chats = [answer(model, tokenizer, messages) for messages in CHATS]
    folder = tiny.empty_folder(tiny.FIXTURES / "real")
    tiny.write_json(folder / "smollm2.json", {"model": MODEL, "maxTokens": MAX_TOKENS, "chats": chats})


if __name__ == "__main__":
    main()
