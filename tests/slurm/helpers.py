"""Shorthands for tests on a real cluster."""

import os
import shlex
import shutil
from pathlib import Path

from prefect_training.slurm.backend import SlurmBackend
from prefect_training.slurm.settings import SlurmSettings
from tests.support.processes import eventually


def backend_in(folder, python=None, setup=(), **fields):
    """Makes new back ends for one work folder, as separate runs would."""
    settings = SlurmSettings(**{"work_dir": folder / "work", "poll_interval": "1s", **fields})
    return lambda: SlurmBackend(settings, python, setup)


def log_of(result):
    return Path(result.log).read_text()


def shown(cluster, job_id):
    return cluster.run("scontrol", "show", "job", job_id)


def queued(cluster, prefix):
    """The unfinished jobs whose names start so, each as its id and the reason that it waits."""
    rows = [line.split("|") for line in cluster.run("squeue", "-hr", "-o", "%j|%i|%r").splitlines()]
    return {job_id: reason for name, job_id, reason in rows if name.startswith(prefix)}


def assert_nothing_is_left(cluster, prefix):
    assert not [job for job, reason in queued(cluster, prefix).items() if "Held" in reason]
    eventually(lambda: not queued(cluster, prefix))


class Shims:
    """Puts scripts ahead of Slurm's commands on the PATH, to count their calls or to act as a site would."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder / "shims"
        self.folder.mkdir()
        self._path = os.environ["PATH"]
        monkeypatch.setenv("PATH", f"{self.folder}{os.pathsep}{self._path}")
        for command in ("sbatch", "squeue", "sacct", "scontrol", "scancel"):
            self.wrap(command)

    def wrap(self, command, body='real "$@"'):
        real = shlex.quote(shutil.which(command, path=self._path) or "false")
        draft = self.folder / "draft"
        draft.write_text(
            f'#!/bin/bash\nreal() {{ {real} "$@"; }}\n'
            f'[[ $SLURMD_NODENAME ]] || echo "${{*//$\'\\n\'/ }}" >>"$0.calls"\n{body}\n'
        )
        draft.chmod(0o755)
        draft.replace(self.folder / command)

    def calls(self, command):
        file = self.folder / f"{command}.calls"
        return file.read_text().splitlines() if file.exists() else []
