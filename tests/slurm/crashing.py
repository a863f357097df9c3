"""Usage: crashing.py PICKLE. Runs the first list of works, and dies by kill -9 before the first step that
changes anything; then the second list until the second step, and so on. Prints where each died."""

import itertools
import os
import pickle
import signal
import sys
from pathlib import Path

from prefect_training.jobs import disk
from prefect_training.jobs.run import Run
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.slurm import agent
from prefect_training.slurm.backend import SlurmBackend


def die(where):
    print(where, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def run_until(step, work_lists, settings):
    steps = itertools.count()

    def fatal(function, name_of):
        def call(subject, *arguments):
            if (name := name_of(subject)) and next(steps) == step:
                die(name)
            return function(subject, *arguments)

        return call

    disk.create_whole = fatal(
        disk.create_whole, lambda path: "/work/jobs/" in path and path.rpartition("/")[2]
    )
    agent.run = fatal(agent.run, lambda words: (words[0] == "sbatch" or "release" in words) and words[0])
    run = Run(f"step-{step}")
    run.sleep = lambda seconds: die("waiting")
    Supervisor(SlurmBackend(settings), run).run_all(work_lists[step])
    die("waiting")


if __name__ == "__main__":
    work_lists, settings = pickle.loads(Path(sys.argv[1]).read_bytes())
    for step in range(len(work_lists)):
        if not (child := os.fork()):
            run_until(step, work_lists, settings)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
