"""Writes test/fixtures/lora: an adapter that PEFT saved for each family, with its log-probs and gradients."""

import make_models
import tiny
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ADAPTERS = {
    "qwen2": {"r": 3, "lora_alpha": 5, "bias": "lora_only"},
    "qwen3": {"r": 4, "lora_alpha": 3, "target_modules": "all-linear", "use_rslora": True},
    "llama": {"r": 2, "lora_alpha": 2, "target_modules": ["k_proj", "o_proj", "up_proj"], "bias": "all"},
    "gpt2": {"r": 5, "target_modules": ["c_attn", "mlp.c_proj"], "bias": "all", "fan_in_fan_out": True},
    "qwen3_moe": {"r": 2, "lora_alpha": 3, "target_modules": ["q_proj"], "target_parameters": EXPERTS},
    "qwen3_5_text": {"r": 3, "lora_alpha": 3, "target_modules": "all-linear", "bias": "all"},
    "qwen3_5_moe_text": {
        "r": 2,
        "lora_alpha": 1,
        "target_modules": r".*\.(shared_expert\.\w+_proj|shared_expert_gate|in_proj_[az])",
        "target_parameters": EXPERTS[:1],
    },
}


def write(family, settings):
    base = tiny.load_model(tiny.FIXTURES / "models" / family)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **settings))
    trained = {name.replace(".default", ""): value for name, value in model.named_parameters() if value.requires_grad}
    # With B at zero, A would have no gradient.
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for _, value in sorted(trained.items()):
            value.copy_(0.15 * torch.randn(value.shape, generator=generator))

    folder = tiny.empty_folder(tiny.FIXTURES / "lora" / family)
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    config = tiny.read_json(folder / "adapter_config.json")
    config["base_model_name_or_path"] = f"test/fixtures/models/{family}"
    if isinstance(config["target_modules"], list):
        config["target_modules"].sort()
    tiny.write_json(folder / "adapter_config.json", config, indent=2)
    assert load_file(folder / "adapter_model.safetensors").keys() == trained.keys()

    expected = {"temperature": make_models.TEMPERATURE, "groups": make_models.scored_groups(model.eval())}
    tiny.write_json(folder / "expected.json", expected)
    save_file({name: value.grad for name, value in trained.items()}, folder / "gradients.safetensors")


if __name__ == "__main__":
    for family, settings in ADAPTERS.items():
        write(family, settings)
