"""The script that wraps a job, under signals that follow each other as closely as Slurm's can."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from prefect_training import Job, Resources
from prefect_training.blocks import SlurmCluster
from prefect_training.jobs.records import Attempt
from prefect_training.slurm.batch import Batch
from prefect_training.slurm.ledger import parse_events
from prefect_training.slurm.request import request_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Slurm's nodes run Linux")

COMMAND = """
import os, signal, sys, time
signal.signal(int(sys.argv[1]), lambda *_: os._exit(int(sys.argv[2])))
print("ready", flush=True)
for _ in range(400):
    time.sleep(0.05)
sys.exit("the signal never came")
"""
ROUNDS = 10


def ignore_nothing():
    """As under Slurm, however pytest itself was started."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture
def wrapped(tmp_path):
    """Starts the first slot of a chain around a line of bash. Slurm's commands say that it is running."""
    (tmp_path / "squeue").write_text("#!/bin/sh\necho RUNNING\n")
    (tmp_path / "scancel").write_text("#!/bin/sh\n")
    for name in ("squeue", "scancel"):
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "1"}
    job = Job(name="n", command=["srun"], resources=Resources(slots=2))
    request = request_for(job, job.resources, SlurmCluster(work_dir="/w"), "/here")
    shells = []

    def start(line):
        names = dict.fromkeys(("name", "kind", "identity", "scope", "fingerprint"), "n")
        attempt = Attempt(**names, number=len(shells) + 1, folder=str(tmp_path))
        Path(attempt.path("slurm.json")).write_text('{"job_id": "7"}')
        Path(attempt.path("sh")).write_text(line)
        command = ["bash", "-c", Batch(str(tmp_path), [attempt], request).script()]
        options = {"stdout": subprocess.PIPE, "start_new_session": True, "preexec_fn": ignore_nothing}
        shells.append(subprocess.Popen(command, env=env, **options))
        return shells[-1], Path(attempt.path("events"))

    yield start
    for shell in shells:
        with shell, suppress(ProcessLookupError):
            if shell.poll() is None:
                os.killpg(shell.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("send", "number", "status", "ending"),
    [
        (os.kill, signal.SIGUSR1, 0, "completed"),
        (os.kill, signal.SIGUSR1, 75, "paused"),
        (os.killpg, signal.SIGTERM, 0, "stopped"),
    ],
    ids=["finishes when warned", "pauses", "exits with 0 when stopped"],
)
def test_neither_signal_nor_status_is_lost_beside_a_sigcont(wrapped, tmp_path, send, number, status, ending):
    (tmp_path / "command.py").write_text(COMMAND)
    chance = random.Random(0)
    started = []
    for _ in range(ROUNDS):
        shell, events = wrapped(f"exec '{sys.executable}' -S '{tmp_path}/command.py' {int(number)} {status}")
        assert shell.stdout.readline() == b"ready\n"
        for each in chance.sample([signal.SIGCONT, number], 2):
            send(shell.pid, each)
            # sleep() cannot be as short as this.
            until = time.perf_counter() + chance.uniform(0, 0.0003)
            while time.perf_counter() < until:
                pass
        started.append((shell, events))
    for shell, events in started:
        assert shell.wait(60) == status
        last = parse_events(events.read_bytes())[-1]
        assert (last.kind, last.exit_code) == (ending, status)


def test_a_stop_that_kills_squeue_before_it_reaches_the_wrapper_is_no_success(wrapped, tmp_path):
    late = "(sleep 0.1; kill -s TERM 0) >/dev/null &"
    (tmp_path / "squeue").write_text(f"#!/bin/sh\nkill -s CONT 0\n{late}\nkill -s TERM $$\n")
    shell, events = wrapped("exit 0")
    shell.wait(60)
    assert parse_events(events.read_bytes())[-1].kind == "stopped"


@pytest.mark.parametrize("name", ["INT", "QUIT", "TERM", "USR2"])
def test_the_command_ignores_no_signal_on_the_wrappers_account(wrapped, name):
    shell, _ = wrapped(f"ulimit -c 0; exec sh -c 'kill -s {name} $$'")
    assert shell.wait(60) == 128 + signal.Signals[f"SIG{name}"]


def test_a_process_that_the_command_leaves_behind_does_not_hold_the_job(wrapped):
    shell, _ = wrapped("sleep 600 & echo $!; exit 3")
    left = int(shell.stdout.readline())
    try:
        assert shell.wait(60) == 3
    finally:
        os.kill(left, signal.SIGKILL)
