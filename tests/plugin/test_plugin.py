import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from prefect_training.jobs.disk import DiskFiles
from tests.support.contract import JobContract
from tests.support.searches import started_trials, write_search

HERE = Path(__file__).parent


def with_the_package(*command):
    """In a process of its own, since a block that is imported shows in every later run form."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(HERE), *sys.path])}
    ended = subprocess.run([sys.executable, *map(str, command)], env=env, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr


class TestTheBackEnd(JobContract):
    @pytest.fixture
    def backend(self, tmp_path, monkeypatch):
        monkeypatch.syspath_prepend(HERE)
        from tiny_backend import TinyBackend

        return lambda: TinyBackend(DiskFiles(str(tmp_path / "work")), None, [])


@pytest.mark.xdist_group("prefect")
@pytest.mark.usefixtures("prefect_server")
def test_the_commands_save_its_block_and_search_on_it(tmp_path):
    cli = ["-c", "from prefect_training.cli import main; main()"]
    with_the_package(*cli, "block", "tiny/one", f"folder={tmp_path}/work")
    search = ["--config", write_search(tmp_path), "--max-trials", 2, "--output", tmp_path / "out"]
    for _ in range(2):
        with_the_package(*cli, "hpo", *search, "--compute", "tiny/one", "--key", "same")
    trials = json.loads((tmp_path / "out/result.json").read_text())["trials"]
    assert [trial["log"].startswith(f"{tmp_path}/work/") for trial in trials] == [True, True]
    assert len(started_trials(tmp_path)) == 2
