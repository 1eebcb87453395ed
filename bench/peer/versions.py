"""Prints the versions on TRL's side as JSON."""

import json
import platform
from importlib.metadata import version

packages = {name: version(name) for name in ["trl", "transformers", "torch"]}
print(json.dumps({"python": platform.python_version(), **packages}))
