"""Writes test/fixtures/prompt: small tokenizers, and what transformers makes of some prompts with each.

SmolLM2-135M-Instruct must be in the Hugging Face cache.
"""

import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

FIXTURES = Path(__file__).parent.parent / "fixtures" / "prompt"
CORPUS = ["the answer is the sum of the other numbers", "what is the weather in the north", "think, then answer"]
TEXTS = [
    "What is 12 + 345?",
    " the answer\n\n  is\tthere ",
    "café, cafe\u0301, 数学 and 🙂",
    "<think>the sum</think> 7<|end|></s><extra><late>",
    "don't pad or cut " * 4,
]
USER = {"role": "user", "content": "What is the sum?"}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "a < b, é", "parameters": {"n": [1, 2]}}}]
CHATS = [
    ([USER], {}),
    ([{"role": "system", "content": " Be brief. "}, USER], {"enable_thinking": False}),
    ([USER, {"role": "assistant", "content": "<think>hm</think>\n7"}, {"role": "user", "content": "{{ 1 }} 🙂"}], {}),
    ([USER], {"tools": TOOLS}),
]

THINKING_TEMPLATE = """\
{% set state = namespace(last_user=0) %}
{% for index in range(messages | length - 1, -1, -1) %}
    {% if messages[index].role == "user" %}
        {% set state.last_user = index %}
        {% break %}
    {% endif %}
{% endfor %}
{% if tools is not none %}
<|start|>tools {{ tools | tojson }}{{ eos_token }}
{% endif %}
{% macro turn(role, text) %}<|start|>{{ role }}
{{ text }}{{ eos_token }}{% endmacro %}
{% for message in messages %}
    {% if message.role == "assistant" and loop.index0 < state.last_user %}
{{ turn(message.role, message.content.split("</think>")[-1].lstrip()) }}
    {% else %}
{{ turn(message.role, message.content) }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}
<|start|>assistant
    {% if enable_thinking is defined and not enable_thinking %}
<think></think>
    {% endif %}
{% endif %}
"""
BOS_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message['role'] | upper }}] {{ message['content'] | trim }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[ASSISTANT]{% endif %}"
)


def write_json(path, value):
    path.write_text(json.dumps(value, ensure_ascii=False) + "\n", encoding="utf-8")


def save(name, tokenizer, files):
    folder = FIXTURES / name
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    for file, content in files.items():
        if isinstance(content, str):
            (folder / file).write_text(content, encoding="utf-8")
        else:
            write_json(folder / file, content)
    return folder


def byte_level_model():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def byte_level():
    """Like Qwen3, with traps: stored truncation and padding, a stale template, a token only the settings have."""
    tokenizer = byte_level_model()
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>", "<|pad|>"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ["<think>", "</think>"]])
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8, pad_token="<|pad|>", pad_id=tokenizer.token_to_id("<|pad|>"))
    added = {
        index: {"content": token.content, "special": token.special, "normalized": False}
        for index, token in tokenizer.get_added_tokens_decoder().items()
    }
    added[tokenizer.get_vocab_size()] = {"content": "<late>", "special": False, "normalized": False}
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|end|>",
        "added_tokens_decoder": added,
        "chat_template": "stale",
    }
    return save("byte-level", tokenizer, {"tokenizer_config.json": config, "chat_template.jinja": THINKING_TEMPLATE})


def byte_fallback():
    """Like Llama 2: both the tokenizer and the template add a BOS. The settings are in the older layout."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyzé"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("i", "s"), ("▁", "is"), ("▁", "▁")]
    vocabulary = {piece: index for index, piece in enumerate(pieces + [left + right for left, right in merges])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    templates = [
        {"name": "tool_use", "template": "{{ bos_token }}{{ tools[0].function.name }}: {{ messages[0].content }}"},
        {"name": "default", "template": BOS_TEMPLATE},
    ]
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": templates}
    special = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "additional_special_tokens": ["<extra>"]}
    return save("byte-fallback", tokenizer, {"tokenizer_config.json": config, "special_tokens_map.json": special})


def bare():
    """Like the original GPT-2: no template, and no file that names the EOS."""
    tokenizer = byte_level_model()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return save("bare", tokenizer, {"config.json": {"model_type": "gpt2"}})


def expectations(source):
    tokenizer = AutoTokenizer.from_pretrained(source)
    texts = []
    for text in TEXTS:
        ids = tokenizer(text=[text])["input_ids"][0]
        plain_ids = tokenizer.encode(text, add_special_tokens=False)
        decoded = tokenizer.decode(ids, skip_special_tokens=True)
        texts.append({"text": text, "ids": ids, "plainIds": plain_ids, "decoded": decoded})
    chats = []
    for messages, arguments in CHATS if tokenizer.chat_template else []:
        options = {"add_generation_prompt": True, **arguments}
        text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
        ids = tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]
        chats.append({"messages": messages, "templateArguments": arguments, "text": text, "ids": ids})
    return {"eosTokenId": tokenizer.eos_token_id, "texts": texts, "chats": chats}


if __name__ == "__main__":
    expected = {folder.name: expectations(folder) for folder in [byte_level(), byte_fallback(), bare()]}
    expected["SmolLM2"] = expectations("HuggingFaceTB/SmolLM2-135M-Instruct")
    write_json(FIXTURES / "expected.json", expected)
