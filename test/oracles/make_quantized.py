"""Writes test/fixtures/quantized: checkpoints in NF4 and FP8, their dequantised values, and an adapter on each.

Needs requirements-quantized.txt.
"""

import make_models
import tiny
import torch
from bitsandbytes import functional
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config, Qwen2Config, Qwen3MoeConfig

FOLDER = tiny.FIXTURES / "quantized"
# down_proj's rows are not whole blocks, and the larger matrices have more than one block of scales.
DENSE = Qwen2Config(
    **make_models.DECODER | {"hidden_size": 128, "intermediate_size": 136, "num_hidden_layers": 1},
    num_attention_heads=2,
    num_key_value_heads=1,
    tie_word_embeddings=True,
)
MIXTURE = Qwen3MoeConfig(
    **make_models.DECODER | {"hidden_size": 128, "num_hidden_layers": 1},
    **make_models.EXPERTS | {"num_experts": 3, "moe_intermediate_size": 64},
    num_attention_heads=2,
    num_key_value_heads=1,
    tie_word_embeddings=True,
)
BLOCK = (32, 64)


def start(name, model):
    folder = tiny.empty_folder(FOLDER / name)
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


def write_adapter(folder, base):
    """With its log-probs and gradients."""
    model = get_peft_model(
        base, LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=3, target_modules=r".*_attn\.[qvo]_proj")
    )
    trained = {name.replace(".default", ""): value for name, value in model.named_parameters() if value.requires_grad}
    with torch.no_grad():
        for seed, (_, value) in enumerate(sorted(trained.items())):
            value.copy_(0.1 * torch.randn(value.shape, generator=torch.Generator().manual_seed(seed)))
    own = tiny.empty_folder(folder / "adapter")
    model.peft_config["default"].base_model_name_or_path = f"test/fixtures/quantized/{folder.name}"
    model.save_pretrained(own)
    (own / "README.md").unlink()
    # In evaluation mode, bitsandbytes would repack its weights for a CPU kernel that computes in bfloat16.
    groups = make_models.scored_groups(model.train())
    tiny.write_json(own / "expected.json", {"temperature": make_models.TEMPERATURE, "groups": groups})
    save_file({name: value.grad for name, value in trained.items()}, own / "gradients.safetensors")


def in_4bit(folder, twice):
    settings = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=twice,
        bnb_4bit_compute_dtype=torch.float32,
    )
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=settings, attn_implementation="eager"
    )


def checksums(model):
    """Of the bits of each dequantised weight, each times its index, so that one wrong bit or place shows."""
    sums = {}
    for name, weight in model.named_parameters():
        if hasattr(weight, "quant_state"):
            bits = functional.dequantize_4bit(weight.data, weight.quant_state).flatten().view(torch.int32).long()
            sums[name] = str((bits * torch.arange(1, len(bits) + 1)).sum().item())
    return sums


def write_nf4():
    plain = start("plain", tiny.random_model(DENSE, seed=1).to(torch.bfloat16))
    tiny.write_json(
        plain / "nf4.json",
        {"once": checksums(in_4bit(plain, False)), "twice": checksums(in_4bit(plain, True))},
        indent=1,
    )
    model = in_4bit(plain, True)
    write_adapter(start("nf4", model), model)


def write_fp8():
    folder = start("fp8", tiny.random_model(MIXTURE, seed=2).to(torch.bfloat16))
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        blocks = tensors[name].float().unflatten(1, (-1, BLOCK[1])).unflatten(0, (-1, BLOCK[0]))
        scales = (blocks.abs().amax((1, 3), keepdim=True) / 440).to(torch.bfloat16)
        tensors[name] = (blocks / scales).to(torch.float8_e4m3fn).view(tensors[name].shape)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
    tiny.write_json(
        folder / "config.json", tiny.read_json(folder / "config.json") | {"quantization_config": settings}, 2
    )
    dequantising = FineGrainedFP8Config(weight_block_size=BLOCK, dequantize=True)
    write_adapter(
        folder, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=dequantising)
    )


if __name__ == "__main__":
    # Its CUDA kernel and its plain PyTorch give a scale the nearest level. Its C++ for CPUs first rounds to 16 bits,
    # which moves about one scale in 500 by a level, so the plain form takes its place.
    op = torch.ops.bitsandbytes.quantize_blockwise
    plain = torch.library.get_kernel(op.default, "XLA")  # A device without a kernel of its own.
    op.default = lambda *arguments: plain.call_boxed(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *arguments)
    write_nf4()
    write_fp8()
