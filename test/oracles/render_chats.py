"""Prints, as JSON, each template that TRL ships for our families, and what transformers makes of the given chats.

The templates are their makers', so they are read from TRL's package when a test runs, and are not kept here.
The arguments are the chats, and a pattern for the start of the templates' names.
"""

import json
import re
import sys
from importlib.metadata import distribution
from pathlib import Path

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

TEMPLATES = Path(distribution("trl").locate_file("trl/chat_templates"))
# These also come with their thinking switched the other way.
SWITCHED = {"qwen3_5_think": "false", "qwen3_5_nothink": "true", "qwen3_6_v2": "false", "qwen3_8_v2": "false"}


def render(template, messages, **settings):
    try:
        return render_jinja_template([messages], chat_template=template, bos_token="", **settings)[0][0]
    except (TemplateError, TypeError, ValueError):
        return None


if __name__ == "__main__":
    chats = json.loads(sys.argv[1])
    templates = {path.stem: path.read_text() for path in sorted(TEMPLATES.glob("*.jinja"))}
    for name, thinks in SWITCHED.items():
        templates[f"{name}, thinking {thinks}"] = f"{{%- set enable_thinking = {thinks} %}}{templates[name]}"
    texts = {
        name: {"template": template, "texts": {key: render(template, **chat) for key, chat in chats.items()}}
        for name, template in templates.items()
        if re.match(sys.argv[2], name)
    }
    print(json.dumps(texts))
