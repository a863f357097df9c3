"""The examples in the manual."""

import re
import runpy
import textwrap
from pathlib import Path

FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def fenced(text, *languages):
    return [textwrap.dedent(code) for _, language, code in FENCE.findall(text) if language in languages]


def run_as_script(*examples):
    """In the current folder. The examples share their names, as for a reader who follows along."""
    Path("example.py").write_text("\n".join(examples))
    runpy.run_path("example.py")
