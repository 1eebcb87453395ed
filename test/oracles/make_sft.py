"""Writes test/fixtures/sft: a small chat model that knows tools, rows of each form, and TRL's SFTTrainer on them."""

import json
import tempfile

import tiny
import torch
from datasets import Dataset
from safetensors.torch import save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM
from trl import SFTConfig, SFTTrainer

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
TAGS = [f"<{slash}{name}>" for name in ["tool_call", "tool_response", "think"] for slash in ["", "/"]]
CORPUS = ['{"name": "add", "arguments": {"a": 1, "b": 2}}\n\n', "the user asks, and the assistant answers\n\n"] * 3

TEMPLATE = """\
{% if tools %}
{{ '<|im_start|>tools\\n' + tools | map(attribute='function.name') | join(' ') + '<|im_end|>\\n' -}}
{% endif %}
{% for turn in messages %}
{{ '<|im_start|>' + turn.role + '\\n' -}}
{% if turn.role == 'assistant' %}
{% generation %}{{ turn.content or '' -}}
{% for call in turn.tool_calls or [] %}
{{ '<tool_call>{"name": "' + call.function.name + '", "arguments": ' + call.function.arguments | tojson -}}
{{ '}</tool_call>' -}}
{% endfor %}
{{ '<|im_end|>' }}{% endgeneration %}
{% else %}
{{ turn.content + '<|im_end|>' -}}
{% endif %}
{{ '\\n' -}}
{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

NUMBER = {"type": "number"}
ADD = {
    "name": "add",
    "description": "Adds.",
    "parameters": {"type": "object", "properties": {"a": NUMBER, "b": NUMBER}},
}
PAIRS = [(1, 2), (30, 4), (5, 600), (7, 7), (81, 19)]


def say(role, content):
    return {"role": role, "content": content}


def with_tools(a, b):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": a, "b": b}}}
    turns = [
        say("assistant", "") | {"tool_calls": [call]},
        say("tool", str(a + b)),
        say("assistant", f"It is {a + b}."),
    ]
    more = [say("user", "Sure?"), say("assistant", "Yes.")] * (a % 2)
    messages = [say("system", "Use the tools."), say("user", f"{a} + {b}?"), *turns, *more]
    return {"messages": messages, "tools": json.dumps([{"type": "function", "function": ADD}])}


TEXTS = [{"text": f"the sum of {a} and {b} is {a + b}" + " and so on" * (a % 3)} for a, b in PAIRS]
COMPLETIONS = [{"prompt": f"the user asks {a} + {b} =", "completion": f" {a + b}, é"} for a, b in PAIRS]
CHAT_COMPLETIONS = [
    {
        "prompt": [say("user", "Hi"), say("assistant", "Hello"), say("user", f"{a} + {b}?")],
        "completion": [say("assistant", str(a + b))],
    }
    for a, b in PAIRS
]
CASES = {
    "text": (TEXTS, {"max_length": 30}),
    "completion": (COMPLETIONS, {}),
    "whole-completion": (COMPLETIONS, {"completion_only_loss": False}),
    "chat-completion": (CHAT_COMPLETIONS, {"assistant_only_loss": True}),
    "chat": ([with_tools(*pair) for pair in PAIRS], {"assistant_only_loss": True}),
    "whole-chat": ([with_tools(*pair) for pair in PAIRS], {"assistant_only_loss": False}),
}
# Five rows leave each epoch's second step with one.
OPTIONS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 2,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-5,
    "logging_steps": 1,
}


def write_model(folder):
    core = Tokenizer(models.BPE())
    # As in Qwen's and Llama's, a run of line feeds is a piece of its own.
    pieces = pre_tokenizers.Split(Regex(r"\n+| ?\w+| ?[^\s\w]+|\s"), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([pieces, pre_tokenizers.ByteLevel(False, use_regex=False)])
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet, show_progress=False)
    )
    core.add_special_tokens(SPECIALS)
    core.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 4096}
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "tie_word_embeddings": True}
    torch.manual_seed(0)
    Qwen3ForCausalLM(Qwen3Config(**sizes, **heads, **tokens, initializer_range=0.1)).save_pretrained(folder)
    return tokenizer


def train(model_folder, tokenizer, rows, options):
    with tempfile.TemporaryDirectory() as scratch:
        plain = {"use_cpu": True, "bf16": False, "train_sampling_strategy": "sequential", "save_strategy": "no"}
        config = SFTConfig(scratch, **plain, **OPTIONS, **options, disable_tqdm=True)
        model = tiny.load_model(model_folder)
        trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
        trainer.train()
    names = ["loss", "grad_norm", "learning_rate", "num_tokens"]
    metrics = [{name: line[name] for name in names} for line in trainer.state.log_history if "loss" in line]
    return metrics, model.model.layers[0].self_attn.v_proj.weight.detach()


def main():
    folder = tiny.empty_folder(tiny.FIXTURES / "sft")
    tokenizer = write_model(folder / "model")
    cases, weights = [], {}
    for name, (rows, options) in CASES.items():
        metrics, weights[name] = train(folder / "model", tokenizer, rows, options)
        cases.append({"name": name, "rows": rows, "options": OPTIONS | options, "metrics": metrics})
    tiny.write_json(folder / "cases.json", cases)
    save_file(weights, folder / "weights.safetensors")


if __name__ == "__main__":
    main()
