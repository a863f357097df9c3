"""However a search ends, nothing of it goes on being billed, also where SageMaker is only its overflow."""

from contextlib import suppress
from pathlib import Path

import optuna
import pytest
from prefect import flow
from prefect.runtime import flow_run

from prefect_training.cli import jobs_command, searches_command
from prefect_training.jobs.run import Run
from prefect_training.sagemaker.backend import SageMakerBackend
from prefect_training.tasks import cancel_run, train
from prefect_training.tasks.runs import current_run
from prefect_training.tuning.winner import Winner
from tests.support.processes import eventually

pytestmark = pytest.mark.xdist_group("prefect")

HOUR = {"resources": {"time_limit": "48m"}}


@pytest.fixture
def full(full, monkeypatch):
    """The commands use it unless they are given a block."""
    for command in (jobs_command, searches_command):
        monkeypatch.setattr(command, "read_compute", lambda given: given or full)
    return full


@pytest.fixture
def paid(cloud):
    cloud.sagemaker.warm_pools = 2
    return cloud.block(price_per_hour=360)


@pytest.fixture
def moving(search):
    return search(HOUR, max_trials=2, max_parallel=2, max_cost=800, overflow_after="0.1s")


@pytest.fixture
def crashed(prefect_server, cloud, full, paid, moving, monkeypatch):
    """The id of a run that died with trial 0 running on SageMaker, and the pool of trial 1 warm."""
    play = cloud.sagemaker.play
    cloud.sagemaker.play = lambda job: play(job) if "-trial-1-" in job["TrainingJobName"] else None

    def die(result):
        if result.trials and cloud.sagemaker.pools("InUse"):
            raise ZeroDivisionError

    @flow
    def doomed():
        with monkeypatch.context() as dead, suppress(ZeroDivisionError):
            dead.setattr(SageMakerBackend, "release", lambda self: False)
            full.overflowing_to(paid).run_tuning(moving, current_run("key", full), die)
        return flow_run.id

    run_id = doomed()
    assert pools(cloud) == {0: "InUse", 1: "Available"}
    return run_id


def pools(cloud):
    jobs = cloud.sagemaker.training_jobs
    return {int(name.split("-")[2]): job["WarmPoolStatus"]["Status"] for name, job in jobs.items()}


@pytest.mark.parametrize(
    "cancel",
    [
        lambda run_id, paid: cancel_run(run_id),
        lambda run_id, paid: searches_command.cancel("key"),
        lambda run_id, paid: jobs_command.cancel(key="key"),
        lambda run_id, paid: jobs_command.cancel(key="key", compute=paid),
    ],
    ids=["the run", "the search", "the key", "the key on the overflow"],
)
def test_a_cancel_after_a_crash_stops_what_moved_and_releases_the_pools(cancel, crashed, cloud, full, paid):
    cancel(crashed, paid)
    assert pools(cloud)[1] == "Terminated"
    eventually(lambda: pools(cloud)[0] != "InUse")
    # One that was slow to stop.
    cancel(crashed, paid)
    assert pools(cloud)[0] == "Terminated"
    jobs = cloud.sagemaker.training_jobs.values()
    assert sorted(job["TrainingJobStatus"] for job in jobs) == ["Completed", "Stopped"]
    result = full.stored_search("key", Run("key")).look().result
    bill = sum(job["BillableTimeInSeconds"] + 5 for job in jobs) / 10
    assert (result.cost, sum(trial.cost for trial in result.trials), result.reserved) == (bill, bill, 0)


def test_the_commands_work_on_a_search_whose_trials_moved(
    cloud, full, paid, moving, tmp_path, capsys, caplog
):
    result = full.overflowing_to(paid).run_tuning(moving, Run("key"), print)
    assert set(pools(cloud).values()) <= {"Reused", "Terminated"}
    searches_command.list_searches()
    searches_command.watch("key")
    assert "3.00 spent of max_cost 800" in capsys.readouterr().out

    searches_command.export("key", str(tmp_path / "optuna.db"))
    best = optuna.load_study(study_name=result.id, storage=f"sqlite:///{tmp_path}/optuna.db").best_trial
    assert (best.user_attrs["compute"], best.user_attrs["cost"]) == ("sagemaker", 1.5)

    (loser,) = (tmp_path / "free/jobs").glob(f"*-trial-{1 - result.best.number}-*")
    Path(loser, "checkpoints").mkdir(exist_ok=True)
    Path(loser, "checkpoints/last").write_text("left here")
    searches_command.clean("key", yes=True)
    assert not Path(loser, "checkpoints").exists()
    assert f"Nothing can be deleted in s3://{cloud.bucket}/work" in caplog.text


def test_the_best_trial_trained_again_keeps_no_pool_and_has_a_cost(cloud, paid, search):
    paid.run_tuning(search(HOUR, first=[{"x": 0.5}], max_trials=1), Run("key"), print)
    again = Winner(paid.stored_search("key", Run("again"))).training(None)
    assert train.fn(again, compute=paid, key="again").cost == 1
    assert not cloud.sagemaker.pools("Available")
