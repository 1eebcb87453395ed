"""Prints, as JSON, published chat templates and what transformers makes of one episode under each.

The templates are their makers', so they are read from TRL's package when a test runs, and are not kept here.
"""

import json
from importlib.metadata import distribution

import tiny
from transformers import AutoTokenizer

TEMPLATES = distribution("trl").locate_file("trl/chat_templates")
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's.", "parameters": PARAMETERS}}]

# The template that Cohort gets, the one that renders the whole chat, its variables, and the episode's kind.
# With thinking off, Qwen3's own drops the empty thinking that the model was given; TRL's copy for training keeps it.
CASES = [
    ("qwen2_5", "qwen2_5", {}, {"parallel"}),
    ("qwen3", "qwen3", {}, {"parallel", "thinks"}),
    ("qwen3", "qwen3_training", {"enable_thinking": False}, {"parallel"}),
    ("qwen3_instruct_2507", "qwen3_instruct_2507", {}, {"parallel"}),
    ("qwen3_thinking_2507", "qwen3_thinking_2507", {}, {"parallel", "thinks"}),
    ("qwen3_vl", "qwen3_vl", {}, {"parallel"}),
    ("qwen3_coder", "qwen3_coder", {}, {"parallel"}),
    ("qwen3_coder_v2", "qwen3_coder_v2", {}, {"parallel"}),
    ("qwen3_5_think", "qwen3_5_think", {}, {"parallel", "reasons"}),
    ("qwen3_5_nothink", "qwen3_5_nothink", {}, {"parallel"}),
    ("qwen3_5_nothink", "qwen3_5_nothink", {"enable_thinking": True}, {"parallel", "thinks"}),
    ("qwen3_6_v2", "qwen3_6_v2", {"enable_thinking": False}, {"parallel"}),
    ("qwen3_8_v2", "qwen3_8_v2", {"reasoning_effort": "low"}, {"parallel", "reasons"}),
    ("llama3_1", "llama3_1", {"bos_token": ""}, set()),
]


def episode(kind):
    def turn(content, *cities):
        calls = [{"type": "function", "function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
        thinking = "<think>\nLet me see.\n</think>\n\n" if "thinks" in kind else ""
        field = {"reasoning_content": "Let me see."} if "reasons" in kind else {}
        results = [{"role": "tool", "content": f'{city}: "mild"\n12 °C'} for city in cities]
        return [
            {"role": "assistant", "content": thinking + content} | field | ({"tool_calls": calls} if calls else {}),
            *results,
        ]

    second = ["Oslo", "1770"] if "parallel" in kind else ["Oslo"]
    return [
        {"role": "user", "content": "Where is it warm?"},
        *turn("", "Zürich"),
        *turn("", *second),
        *turn("Nowhere."),
    ]


def render(tokenizer, given, whole, variables, kind):
    def ids_of(messages, opens_turn):
        return tokenizer.apply_chat_template(
            messages,
            tools=TOOLS,
            chat_template=(TEMPLATES / f"{whole}.jinja").read_text(),
            add_generation_prompt=opens_turn,
            return_dict=False,
            **variables,
        )

    messages = episode(kind)
    ids = ids_of(messages, False)
    ends = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|eot_id|>"])
    turns = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            before = ids_of(messages[:index], True)
            assert ids[: len(before)] == before
            turns.append([len(before), next(at + 1 for at in range(len(before), len(ids)) if ids[at] in ends)])
    template = (TEMPLATES / f"{given}.jinja").read_text()
    return {
        "name": whole,
        "template": template,
        "variables": variables,
        "messages": messages,
        "ids": ids,
        "turns": turns,
    }


if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(tiny.FIXTURES / "sft" / "model")
    print(json.dumps([render(tokenizer, *case) for case in CASES]))
