import json

import pytest

from prefect_training import Job, Training, Tuning
from prefect_training.blocks import LocalMachine
from prefect_training.jobs.run import Run
from prefect_training.jobs.supervisor import Supervisor
from tests.support.aws.instances import Outcome, write_log
from tests.support.processes import eventually


@pytest.fixture
def script(tmp_path):
    """Makes a training of the given lines of Python."""

    def training(*lines, **fields):
        (tmp_path / "code").mkdir(exist_ok=True)
        (tmp_path / "code/fit.py").write_text("\n".join(["import json, os, sys", *lines, ""]))
        return Training(script=tmp_path / "code/fit.py", **fields)

    return training


@pytest.fixture
def search(script):
    """Makes a search for the x with the highest score."""
    training = script(metrics={"score": r"score=(\S+)"})

    def tuning(training_fields=(), **fields):
        usual = {
            "training": Training(**dict(training) | dict(training_fields)),
            "space": {"x": {"low": 0.0, "high": 1.0}},
            "objective": "score",
            "direction": "maximize",
            "max_trials": 3,
        }
        return Tuning(**usual | fields)

    return tuning


@pytest.fixture
def scripted(aws):
    """Jobs end at once, with x as their score, and no toolkit runs."""
    aws.sagemaker.play = lambda job: Outcome({"score": json.loads(job["HyperParameters"].get("x", "1"))})
    return aws


@pytest.fixture
def cloud(aws):
    """Jobs print x as their score and end at once, billed for 10 s. No toolkit runs."""

    def play(job):
        x = json.loads(job["HyperParameters"].get("x", "1"))
        write_log(aws, f"{job['TrainingJobName']}/algo-1-1", [f"score={x}", f"size={-x}"])
        return Outcome({"score": x})

    aws.sagemaker.play = play
    return aws


@pytest.fixture
def full(tmp_path):
    """A machine whose only job slot is taken."""
    block, taken = LocalMachine(work_dir=tmp_path / "free", max_jobs=1), tmp_path / "taken"
    supervisor = Supervisor(block.backend(), Run("other"))
    supervisor.start(Job(name="blocker", command=["sh", "-c", 'touch "$0"; sleep 900', taken]))
    eventually(taken.exists)
    yield block
    supervisor.stop_all()


@pytest.fixture
def tune(aws):
    """A new execution of a search, as `tune` would run it."""

    def run(tuning, on_progress=lambda result: None, key="key", **block):
        return aws.block(**block).run_tuning(tuning, Run(key), on_progress)

    return run
