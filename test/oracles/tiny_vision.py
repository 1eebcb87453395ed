"""What the scripts for vision models share: a processor over the character tokenizer, and its placeholders."""

import tiny
import transformers

VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
PLACEHOLDERS = list(range(tiny.BOS + 1, tiny.BOS + 1 + len(VISION_TOKENS)))
TOKEN_IDS = dict(
    zip([f"{name}_token_id" for name in ["vision_start", "vision_end", "image", "video"]], PLACEHOLDERS, strict=True)
)

CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' }}"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def make_processor(family, patch, image_areas, video_areas):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": VISION_TOKENS})
    tokenizer.chat_template = CHAT_TEMPLATE
    assert tokenizer.convert_tokens_to_ids(VISION_TOKENS) == PLACEHOLDERS
    shared = {"patch_size": patch}
    family = family if family == "qwen2_5_vl" else "qwen3_vl"
    if family == "qwen3_vl":
        shared |= {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.4]}
    image, video = ({"shortest_edge": least, "longest_edge": most} for least, most in [image_areas, video_areas])
    whole, for_video = {
        "qwen2_5_vl": (transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor),
        "qwen3_vl": (transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor),
    }[family]
    return whole(
        image_processor=transformers.Qwen2VLImageProcessorPil(size=image, **shared),
        tokenizer=tokenizer,
        video_processor=for_video(size=video, **shared),
        chat_template=CHAT_TEMPLATE,
    )
