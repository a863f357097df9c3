import textwrap

import pytest


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes a script in a fresh working folder, on a machine without GPUs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def write(body, name="train.py"):
        prelude = "import json, os, pathlib, signal, sys, time\nrank = int(os.environ.get('RANK', -1))\n"
        (tmp_path / name).write_text(prelude + textwrap.dedent(body))
        return name

    return write
