"""Writes test/fixtures/vision: pictures, and for each family a checkpoint and an adapter with what they compute.

Needs requirements-vision.txt and ffmpeg.
"""

import hashlib
import random
import subprocess

import make_models
import numpy as np
import tiny
import tiny_vision
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForImageTextToText,
    Qwen2_5_VLConfig,
    Qwen3_5Config,
    Qwen3_5MoeConfig,
    Qwen3VLConfig,
    Qwen3VLMoeConfig,
)
from transformers.video_utils import VideoMetadata

FOLDER = tiny.FIXTURES / "vision"
FPS, FRAMES_TAKEN = 4, 5


def text_config(sections, **more):
    rope = make_models.rope("default", 300.0, mrope_section=sections)
    return make_models.DECODER | rope | {"num_attention_heads": 2, "num_key_value_heads": 1, **more}


TOWER = {"depth": 3, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32, "patch_size": 4}
TOWER_3 = TOWER | {"hidden_size": 16, "num_position_embeddings": 25}
PARTIAL_ROPE = make_models.rope("default", 300.0, partial_rotary_factor=0.5, mrope_section=[2, 1, 1])
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
CONFIGS = {
    "qwen2_5_vl": Qwen2_5_VLConfig(
        text_config=text_config([2, 3, 3]),
        vision_config=TOWER | {"hidden_size": 32, "window_size": 24, "fullatt_block_indexes": [1]},
        tie_word_embeddings=True,
        **tiny_vision.TOKEN_IDS,
    ),
    "qwen3_vl": Qwen3VLConfig(
        text_config=text_config([4, 2, 2], head_dim=16, num_hidden_layers=3),
        vision_config=TOWER_3 | {"deepstack_visual_indexes": [0, 1]},
        **tiny_vision.TOKEN_IDS,
    ),
    "qwen3_vl_moe": Qwen3VLMoeConfig(
        text_config=text_config([4, 2, 2], head_dim=16, **make_models.EXPERTS),
        vision_config=TOWER_3 | {"depth": 2, "deepstack_visual_indexes": [0]},
        **tiny_vision.TOKEN_IDS,
    ),
    "qwen3_5": Qwen3_5Config(
        text_config=make_models.HYBRID | TWO_LAYERS | PARTIAL_ROPE,
        vision_config=TOWER_3 | {"depth": 2},
        **tiny_vision.TOKEN_IDS,
    ),
    "qwen3_5_moe": Qwen3_5MoeConfig(
        text_config=make_models.HYBRID_MOE | TWO_LAYERS | PARTIAL_ROPE,
        vision_config=TOWER_3 | {"depth": 1},
        **tiny_vision.TOKEN_IDS,
    ),
}
AREAS = dict.fromkeys(CONFIGS, ((500, 2600), (64, 5000))) | {"qwen2_5_vl": ((500, 2600), (64, 900))}

# Pictures by their file names, and text.
PROMPTS = {
    "one image": ["wide.png", "What is it?"],
    "two images": ["Is ", "small.png", " in ", "turned.jpg", "?"],
    "the first prompt's tokens with another image": ["clear.png", "What is it?"],
    "a video": ["clip.mkv", "What moves?"],
    "text alone": ["No picture."],
}


def write_pictures():
    """Returns the video's frames."""
    rng = np.random.default_rng(0)

    def noise(*shape):
        return rng.integers(0, 256, shape, dtype=np.uint8)

    Image.fromarray(noise(45, 83, 3)).save(FOLDER / "wide.png")
    Image.fromarray(noise(9, 13)).save(FOLDER / "small.png")
    Image.fromarray(np.dstack([noise(45, 83, 3), 255 * (noise(45, 83) // 128)])).save(FOLDER / "clear.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(noise(20, 44, 3)).save(FOLDER / "turned.jpg", exif=exif, subsampling=0)
    frames = noise(11, 26, 42, 3)
    raw = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", "42x26", "-r", str(FPS), "-i", "-"]
    lossless = ["-c:v", "ffv1", "-pix_fmt", "bgr0", "-fflags", "+bitexact", str(FOLDER / "clip.mkv")]
    subprocess.run(["ffmpeg", "-v", "error", *raw, *lossless], input=frames.tobytes(), check=True)
    return frames


def part_of(text):
    kind = {"png": "image", "jpg": "image", "mkv": "video"}.get(text[-3:], "text")
    return {"type": kind, kind: text}


def video_inputs(processor, frames):
    """Resized by Pillow, as the models' authors do, to the size that the processor chooses."""
    indexes = np.linspace(0, len(frames) - 1, FRAMES_TAKEN).round().astype(int).tolist()
    grid = processor.video_processor([frames[indexes]], do_sample_frames=False)["video_grid_thw"][0]
    size = [int(side) * processor.video_processor.patch_size for side in (grid[2], grid[1])]
    resized = np.stack([Image.fromarray(frame).resize(size, Image.BICUBIC) for frame in frames[indexes]])
    metadata = VideoMetadata(total_num_frames=len(frames), fps=FPS, frames_indices=indexes)
    return {"videos": [resized], "video_metadata": [metadata], "do_sample_frames": False, "do_resize": False}


def inputs_of(processor, messages, frames):
    parts = messages[0]["content"]
    images = [ImageOps.exif_transpose(Image.open(FOLDER / part["image"])) for part in parts if "image" in part]
    media = video_inputs(processor, frames) if any("video" in part for part in parts) else {"images": images or None}
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=[text], return_tensors="pt", **media)
    return {name: value for name, value in inputs.items() if name not in ("attention_mask", "video_metadata")}


def pixel_hashes(processor, inputs):
    """Of each picture's pixel values, turned back into 8-bit frames."""
    own, is_video = processor.image_processor, "video_grid_thw" in inputs
    grids = inputs.get("video_grid_thw" if is_video else "image_grid_thw", torch.zeros(0, 3, dtype=torch.long))
    values = inputs.get("pixel_values_videos" if is_video else "pixel_values", torch.zeros(0))
    for (pairs, rows, columns), patches in zip(grids.tolist(), values.split(grids.prod(1).tolist()), strict=True):
        side = own.patch_size
        cut = patches.view(pairs, rows // 2, columns // 2, 2, 2, 3, 2, side, side)
        frames = cut.permute(0, 6, 1, 3, 7, 2, 4, 8, 5).reshape(2 * pairs, rows * side, columns * side, 3)
        pixels = ((frames * torch.tensor(own.image_std) + torch.tensor(own.image_mean)) * 255).round().byte()
        yield hashlib.sha256(pixels[: FRAMES_TAKEN if is_video else 1].numpy().tobytes()).hexdigest()


def logits_of(model, inputs, tokens):
    """For each of `tokens` and the one after them."""
    more = torch.tensor([tokens], dtype=torch.long)
    longer = {
        "input_ids": torch.cat([inputs["input_ids"], more], 1),
        "mm_token_type_ids": torch.cat([inputs["mm_token_type_ids"], torch.zeros_like(more)], 1),
    }
    for module in model.modules():
        if hasattr(module, "rope_deltas"):
            module.rope_deltas = None
    return model(**inputs | longer, use_cache=False).logits[0, -len(tokens) - 1 :]


@torch.no_grad()
def greedy(model, inputs):
    tokens = []
    for _ in range(12):
        logits = logits_of(model, inputs, tokens)[-1]
        best = logits.index_fill(0, torch.tensor(tiny_vision.PLACEHOLDERS), -torch.inf).topk(2)
        assert best.values[0] - best.values[1] > 1e-3, "rounding could change a greedy token: pick another seed"
        tokens.append(best.indices[0].item())
    return tokens


def scored(model, inputs, rng):
    """Adds the gradient of -sum(weights * logprobs) to the model's."""
    for length in [7, 1, 4]:
        tokens = rng.choices(range(len(tiny.CHARACTERS)), k=length)
        weights = [rng.randint(-8, 8) / 64 for _ in tokens]
        logprobs = (logits_of(model, inputs, tokens) / make_models.TEMPERATURE).log_softmax(-1)[range(length), tokens]
        (-(torch.tensor(weights) * logprobs).sum()).backward()
        yield {"tokens": tokens, "logprobs": tiny.rounded(logprobs), "weights": weights}


def positions_of(model, inputs):
    names = ["input_ids", "mm_token_type_ids", "image_grid_thw", "video_grid_thw", "second_per_grid_ts"]
    positions, _ = model.model.get_rope_index(**{name: inputs[name] for name in names if name in inputs})
    return positions[:, 0].T.flatten().long().tolist()


def write_adapter(family, model, all_inputs):
    """On the decoder and on the tower's blocks."""
    targets = r".*\.(layers|blocks)\.\d+\..*(q_proj|up_proj|qkv|linear_fc2)"
    if "moe" in family:
        targets = r".*\.(layers|blocks)\.\d+\..*\.(q_proj|qkv|linear_fc2)"
    model.zero_grad()
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=3, target_modules=targets))
    trained = {name.replace(".default", ""): value for name, value in model.named_parameters() if value.requires_grad}
    with torch.no_grad():
        for seed, (_, value) in enumerate(sorted(trained.items())):
            value.copy_(0.15 * torch.randn(value.shape, generator=torch.Generator().manual_seed(seed)))
    folder = FOLDER / f"{family}-lora"
    model.peft_config["default"].base_model_name_or_path = f"test/fixtures/vision/{family}"
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    rng = random.Random(0)
    tiny.write_json(folder / "expected.json", [list(scored(model.eval(), inputs, rng)) for inputs in all_inputs])
    save_file({name: value.grad for name, value in trained.items()}, folder / "gradients.safetensors")


def transpose_experts(file):
    """Into the published layout, [experts, in, out], unless transformers has saved them so."""
    tensors = load_file(file)
    for name, value in tensors.items():
        if (
            name.endswith("experts.gate_up_proj")
            and value.shape[1] != 32
            or name.endswith("experts.down_proj")
            and value.shape[2] != 32
        ):
            tensors[name] = value.mT.contiguous()
    save_file(tensors, file, {"format": "pt"})


def write_family(family, frames):
    folder = FOLDER / family
    processor = tiny_vision.make_processor(family, TOWER["patch_size"], *AREAS[family])
    processor.save_pretrained(folder)
    tiny.random_model(CONFIGS[family], seed=1, auto=AutoModelForImageTextToText).save_pretrained(folder)
    if family == "qwen3_vl_moe":
        transpose_experts(folder / "model.safetensors")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    rng, groups, all_inputs = random.Random(0), [], []
    for name, parts in PROMPTS.items():
        messages = [{"role": "user", "content": [part_of(part) for part in parts]}]
        all_inputs.append(inputs := inputs_of(processor, messages, frames))
        groups.append(
            {
                "name": name,
                "messages": messages,
                "prompt": inputs["input_ids"][0].tolist(),
                "positions": positions_of(model, inputs),
                "pixels": list(pixel_hashes(processor, inputs)),
                "greedy": greedy(model, inputs),
                "completions": list(scored(model, inputs, rng)),
            }
        )
    expected = {"temperature": make_models.TEMPERATURE, "videoFrames": FRAMES_TAKEN, "groups": groups}
    tiny.write_json(folder / "expected.json", expected)

    def in_model(name):
        is_published = family == "qwen2_5_vl"
        return (
            name.replace("model.", "model.language_model.").replace("visual.", "model.visual.")
            if is_published
            else name
        )

    save_file(tiny.stored_gradients(model, folder, in_model), folder / "gradients.safetensors")
    write_adapter(family, model, all_inputs)


if __name__ == "__main__":
    tiny.empty_folder(FOLDER)
    clip = write_pictures()
    for name in CONFIGS:
        write_family(name, clip)
