"""Writes test/fixtures/models: one small checkpoint per family, with what transformers computes from it."""

import random
import shutil
import tempfile
from pathlib import Path

import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoTokenizer,
    GenerationConfig,
    GPT2Config,
    LlamaConfig,
    Qwen2Config,
    Qwen3_5MoeTextConfig,
    Qwen3_5TextConfig,
    Qwen3Config,
    Qwen3MoeConfig,
)

TEMPERATURE = 0.7
GROUP_LENGTHS = [(1, [6, 1, 17]), (75, [9, 73]), (13, [4, 21, 2, 11])]  # The prompt, then its completions.

# No pad_token_id: with one, transformers drops that embedding row's gradient.
TOKENS = {"vocab_size": tiny.VOCAB_SIZE, "bos_token_id": None, "eos_token_id": tiny.EOS}
DECODER = TOKENS | {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 4e-3,
}


def rope(kind, theta, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


QWEN2 = Qwen2Config(
    **DECODER, **rope("default", 2000.0), num_attention_heads=2, num_key_value_heads=1, tie_word_embeddings=True
)
QWEN3 = Qwen3Config(**DECODER, **rope("default", 5000.0), num_attention_heads=4, num_key_value_heads=2, head_dim=16)
LLAMA = LlamaConfig(
    **DECODER | {"bos_token_id": tiny.BOS},
    **rope("llama3", 500.0, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=32,
    attention_bias=True,
    mlp_bias=True,
)
GPT2 = GPT2Config(**TOKENS, n_embd=32, n_layer=2, n_head=2, n_positions=192, layer_norm_epsilon=4e-3)
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
QWEN3_MOE = Qwen3MoeConfig(
    **DECODER | {"num_hidden_layers": 3}, **rope("default", 5000.0), **HEADS, **EXPERTS, mlp_only_layers=[1]
)
HYBRID = (
    DECODER
    | HEADS
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 8,
    }
)
HYBRID_MOE = {name: value for name, value in HYBRID.items() if name != "intermediate_size"}
HYBRID_MOE |= EXPERTS | {"shared_expert_intermediate_size": 20}
QWEN3_5 = Qwen3_5TextConfig(
    **HYBRID, **rope("default", 300.0, partial_rotary_factor=0.25, mrope_section=[1, 1, 0]), tie_word_embeddings=True
)
QWEN3_5_MOE = Qwen3_5MoeTextConfig(
    **HYBRID_MOE, **rope("default", 300.0, partial_rotary_factor=0.5, mrope_section=[2, 1, 1])
)

YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
QWEN2_VARIANTS = {
    "linear": {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "yarn": {"rope_scaling": {"type": "yarn", **YARN}},
    "dynamic": {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
}
LLAMA_VARIANTS = {
    "linear": rope("linear", 500.0, factor=3.0),
    "yarn": rope("yarn", 500.0, **YARN),
    "yarn-tuned": rope("yarn", 500.0, **YARN, beta_fast=8.0, beta_slow=2.0, attention_factor=1.3),
    "dynamic": rope("dynamic", 500.0, factor=3.0),
}


def save(name, model, **save_options):
    folder = tiny.empty_folder(tiny.FIXTURES / "models" / name)
    model.save_pretrained(folder, **save_options)
    tiny.make_tokenizer(adds_bos=model.config.bos_token_id is not None).save_pretrained(folder)
    return folder


def respell_as_version_4(folder):
    config = tiny.read_json(folder / "config.json")
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    config["rope_scaling"] = None
    config["torch_dtype"] = config.pop("dtype")
    config["sliding_window"] = 8  # Published files set one too; it means nothing while use_sliding_window is false.
    del config["layer_types"], config["transformers_version"]
    tiny.write_json(folder / "config.json", config, indent=2)


def scored_groups(model):
    """Leaves the gradient of -sum(weights * logprobs) in the model."""
    rng = random.Random(0)
    groups = []
    for prompt_length, lengths in GROUP_LENGTHS:
        prompt = rng.choices(range(tiny.VOCAB_SIZE), k=prompt_length)
        completions = []
        for length in lengths:
            tokens = rng.choices(range(tiny.VOCAB_SIZE), k=length)
            weights = [rng.randint(-8, 8) / 64 for _ in tokens]
            logprobs, entropies = tiny.score(model, prompt, tokens, TEMPERATURE)
            (-(torch.tensor(weights) * logprobs).sum()).backward()
            scores = {"logprobs": tiny.rounded(logprobs), "entropies": tiny.rounded(entropies)}
            completions.append({"tokens": tokens, **scores, "weights": weights})
        groups.append({"prompt": prompt, "completions": completions})
    return groups


def greedy_run(model, prompt):
    tokens, margin = tiny.greedy(model, prompt, 24)
    assert margin > 1e-3, "rounding could change a greedy token: pick another seed"
    assert len(set(tokens)) >= 5, "a greedy run that repeats itself shows little: pick another seed"
    return {"prompt": prompt, "tokens": tokens}


def variant(folder, name, changes, groups):
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch) / "model")
        tiny.write_json(copy / "config.json", tiny.read_json(folder / "config.json") | changes)
        model = tiny.load_model(copy)
        assert name == "renormalised" or name.startswith(model.config.rope_parameters["rope_type"])
        logprobs = [
            [tiny.rounded(tiny.score(model, g["prompt"], c["tokens"], TEMPERATURE)[0]) for c in g["completions"]]
            for g in groups
        ]
    return {"name": name, "config": changes, "logprobs": logprobs}


def check_tokenizer(folder, bos):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = "".join(map(chr, range(32, 127))) + "\n"
    ids = tokenizer(text)["input_ids"]
    assert ids[: -len(text)] == bos and tokenizer.decode(ids, skip_special_tokens=True) == text
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], return_dict=False)
    assert chat[: len(bos) + 1] == [*bos, tiny.TURN_START]


def write_expected(folder, variants=None, gradients=True):
    model = tiny.load_model(folder)
    check_tokenizer(folder, [] if model.config.bos_token_id is None else [tiny.BOS])
    groups = scored_groups(model)
    expected = {
        "temperature": TEMPERATURE,
        "groups": groups,
        "greedy": [greedy_run(model, group["prompt"]) for group in groups],
        "variants": [variant(folder, name, changes, groups) for name, changes in (variants or {}).items()],
    }
    tiny.write_json(folder / "expected.json", expected)
    if gradients:
        save_file(tiny.stored_gradients(model, folder), folder / "gradients.safetensors")


def add_drafting_head(folder):
    """Published Qwen3.5 files have such tensors, which transformers skips."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"fc.weight": (32, 64), "norm.weight": (32,), "layers.0.mlp.experts.0.up_proj.weight": (12, 32)}
    head = {f"mtp.{name}": torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors", {"format": "pt"})


def main():
    qwen2 = tiny.random_model(QWEN2, seed=6)
    qwen2.generation_config = GenerationConfig(
        eos_token_id=[tiny.EOS, tiny.PAD], pad_token_id=tiny.PAD, do_sample=True, temperature=0.3, top_k=2, top_p=0.5
    )
    folder = save("qwen2", qwen2)
    respell_as_version_4(folder)
    write_expected(folder, QWEN2_VARIANTS)

    write_expected(save("qwen3", tiny.random_model(QWEN3, seed=3), max_shard_size="45KB"))

    llama = tiny.random_model(LLAMA, seed=2)
    write_expected(save("llama", llama), LLAMA_VARIANTS)
    write_expected(save("llama-bf16", llama.to(torch.bfloat16)), gradients=False)

    write_expected(save("gpt2", tiny.random_model(GPT2, seed=3)))

    renormalised = {"renormalised": {"norm_topk_prob": True}}
    write_expected(save("qwen3_moe", tiny.random_model(QWEN3_MOE, seed=2)), renormalised)
    folder = save("qwen3_5_text", tiny.random_model(QWEN3_5, seed=1))
    add_drafting_head(folder)
    write_expected(folder, {"yarn": rope("yarn", 300.0, partial_rotary_factor=0.5, mrope_section=[2, 1, 1], **YARN)})
    write_expected(save("qwen3_5_moe_text", tiny.random_model(QWEN3_5_MOE, seed=4), save_original_format=False))


if __name__ == "__main__":
    main()
