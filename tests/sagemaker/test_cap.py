"""What a cap covers on SageMaker besides trials, and how a search ends at it."""

import pytest

from prefect_training import InvalidInput, TuningFailed
from prefect_training.blocks import LocalMachine
from prefect_training.jobs.run import Run
from prefect_training.sagemaker.prices import price_of
from tests.support.aws.instances import Outcome, save
from tests.support.contract import run
from tests.support.processes import eventually

FIRST = {"first": [{"x": 0.5}]}
# At this price and with no warm pool, a trial can cost 6, and installing the requirements 7.
BLOCK = {"price_per_hour": 6, "keep_alive_seconds": 0}
BOUNDED = {"resources": {"time_limit": "50m"}, "retry": {"interruptions": 0}}
NEEDY = BOUNDED | {"requirements": ["timm"]}
EITHER = pytest.mark.parametrize("fields", [FIRST, {}], ids=["a study", "the service"])


@pytest.fixture
def cloud(cloud):
    """A trial is billed 3, and installing the requirements 5."""
    play = cloud.sagemaker.play

    def billed(job):
        if is_build := job["TrainingJobName"].startswith("environment"):
            save(cloud, job["ModelArtifacts"]["S3ModelArtifacts"], {"packages/timm.py": b""})
        return Outcome(play(job).metrics, fields={"BillableTimeInSeconds": 3000 if is_build else 1800})

    cloud.sagemaker.play = billed
    return cloud


def bill(cloud):
    return sum(job.get("BillableTimeInSeconds", 0) for job in cloud.sagemaker.training_jobs.values()) / 600


@EITHER
def test_installing_the_requirements_is_under_the_cap_and_charged_once(cloud, search, tune, fields):
    with pytest.raises(InvalidInput, match=r"max_cost: 12\.9.* 7 "):
        tune(search(NEEDY, **fields, max_cost=12.9), **BLOCK)
    assert not cloud.sagemaker.training_jobs

    result = tune(search(NEEDY, **fields, max_cost=14, max_parallel=2), **BLOCK)
    assert (len(result.trials), result.cost, bill(cloud), result.reserved) == (2, 11, 11, 0)
    assert cloud.block(**BLOCK).stored_search("key", Run("key")).look().result.cost == 11
    assert tune(search(NEEDY, **fields, max_cost=6, max_trials=1), key="next", **BLOCK).cost == 3


def test_so_is_each_retry_of_it_for_a_single_training(cloud, search):
    lost = {"FailureReason": "InternalServerError", "BillableTimeInSeconds": 3000}
    cloud.sagemaker.play = lambda job: Outcome(status="Failed", fields=lost)
    with pytest.raises(
        InvalidInput, match="10 of 14 is spent or reserved, and environment could cost 7 more"
    ):
        run(cloud.block(**BLOCK).backend, search(NEEDY).training.model_copy(update={"max_cost": 14}))
    assert bill(cloud) == 10


def test_so_is_it_on_the_overflow(cloud, full, search):
    block = full.overflowing_to(cloud.block(**BLOCK))
    tuning = search(NEEDY, max_trials=2, max_parallel=2, max_cost=14, overflow_after="0.1s")
    forecast = block.forecast_costs(tuning, Run("key"))["Cost"]
    assert "installing the requirements: at most 7.00" in forecast
    # Nothing is built on the first compute, where there is no package index either.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(full.backend()), "prepare", lambda *arguments: None)
        result = block.run_tuning(tuning, Run("key"), print)
    assert ([trial.cost for trial in result.trials], result.cost, result.reserved) == ([3, 3], 11, 0)


def test_a_stopped_tuning_job_with_no_money_left_ends_with_its_best(cloud, search, tune, caplog):
    play, block, shown = cloud.sagemaker.play, cloud.block(**BLOCK), []

    def second_is_slow(job):
        if "-002-" not in job["TrainingJobName"]:
            return play(job)
        is_stopping = job["TrainingJobStatus"] == "Stopping"
        return Outcome(status="Stopped", fields={"BillableTimeInSeconds": 2400}) if is_stopping else None

    def stop(result):
        shown.append(result)
        eventually(lambda: len(cloud.sagemaker.training_jobs) == 2)
        block.stored_search("key", Run("key")).cancel()

    cloud.sagemaker.play = second_is_slow
    with pytest.raises(TuningFailed, match="was stopped"):
        tune(search(BOUNDED, max_cost=12), stop, **BLOCK)
    assert (shown[0].reserved, shown[0].cost) == (6, pytest.approx(shown[0].best.seconds / 600))
    result = tune(search(BOUNDED, max_cost=12), **BLOCK)
    assert (result.best.number, result.cost, len(cloud.sagemaker.tuning_jobs)) == (0, 7, 1)
    assert "7 of max_cost 12 is spent" in caplog.text
    assert block.stored_search("key", Run("key")).look().result.best == result.best

    cloud.sagemaker.play = play
    assert tune(search(BOUNDED), **BLOCK).cost == 13
    assert "had max_cost 12, and now goes on with no cap" in caplog.text


def test_a_detached_tuning_job_that_the_cap_kept_small_is_not_the_whole_search(cloud, search, tune):
    block, tuning = cloud.block(**BLOCK), search(BOUNDED, max_cost=10)
    assert "covers 1 of the 3 trials" in block.forecast_costs(tuning, Run("key"))["Cost"]
    block.detach_tuning(tuning, Run("key"))
    stored = block.stored_search("key", Run("key"))
    eventually(lambda: not stored.look().is_active)
    assert stored.look().state == "waiting with no driver"
    assert (len(tune(tuning, **BLOCK).trials), stored.look().state) == (2, "finished")


@EITHER
def test_a_cap_needs_a_time_limit_and_the_price_of_each_fallback(aws, search, tune, fields):
    aws.sagemaker.prices = {"ml.m5.xlarge": 1}
    with pytest.raises(InvalidInput, match=r"whole day\. Set resources\.time_limit"):
        tune(search(**fields, max_cost=1000))
    with pytest.raises(InvalidInput, match=r"price of ml\.m5\.2xlarge in .* is not known"):
        tune(search(BOUNDED, **fields, max_cost=1000), fallback_instance_types=["m5.2xlarge"])
    assert not aws.keys("work/jobs/")


def test_the_overflow_is_checked_and_shown_by_the_dry_run(aws, search, tmp_path):
    aws.sagemaker.quotas["ml.m5.xlarge for training job usage"] = 0
    block = LocalMachine(work_dir=tmp_path / "work").overflowing_to(aws.block(**BLOCK))
    plan = block.plan_tuning(search({"env": {"HUB_TOKEN": "hunter2-hunter2"}}), Run("key"))
    assert "TOO SMALL" in plan.partition("A trial that moves to sagemaker:")[2]
    assert "hunter2" not in plan
    with pytest.raises(InvalidInput, match=r"Set resources\.time_limit"):
        block.plan_tuning(search(max_cost=1000), Run("key"))
    assert not aws.keys()


def test_spot_overflows_to_on_demand_but_a_trial_that_has_begun_stays(cloud, search):
    play, spot, starts = cloud.sagemaker.play, cloud.block(spot=True, **BLOCK), {}

    def short_of_spot(job):
        name = job["TrainingJobName"]
        if not job.get("EnableManagedSpotTraining"):
            starts["on demand"] = True
            return play(job)
        if "-trial-0-" in name:
            job["SecondaryStatus"] = "Interrupted"
            return play(job) if "on demand" in starts else None
        with cloud.sagemaker.lock:
            starts.setdefault(name, job.pop("TrainingStartTime", None))
            job["SecondaryStatus"] = "Starting"
        if job["TrainingJobStatus"] != "Stopping":
            return None
        # It gets its instance just as it is withdrawn.
        job["TrainingStartTime"] = starts[name]
        return Outcome(status="Stopped", fields={"BillableTimeInSeconds": 600})

    cloud.sagemaker.play = short_of_spot
    with pytest.raises(InvalidInput, match="output_uri of its own"):
        spot.overflowing_to(cloud.block(**BLOCK))
    block = spot.overflowing_to(cloud.block(output_uri=f"s3://{cloud.bucket}/demand", **BLOCK))
    tuning = search(BOUNDED, max_trials=2, max_parallel=2, max_cost=13, overflow_after="0.1s")
    result = block.run_tuning(tuning, Run("key"), print)
    assert [(at.compute, at.cost) for at in result.trials] == [("sagemaker", 3), ("sagemaker (overflow)", 4)]


@pytest.mark.parametrize("name", ["price_per_hour", "hourly_price"])
def test_the_blocks_price_is_that_of_its_own_instance_type_under_either_name(aws, name):
    aws.sagemaker.prices = {"ml.m5.xlarge": 0.2, "ml.m5.24xlarge": 5}
    types = {"instance_type": "m5.xlarge", "fallback_instance_types": ["m5.24xlarge", "c5.xlarge"]}
    backend = aws.block(**types, **{name: 0.1}).backend()
    asked = ["ml.m5.xlarge", "ml.m5.24xlarge", "ml.c5.xlarge", "ml.g5.xlarge"]
    assert [price_of(backend.aws, instance_type) for instance_type in asked] == [0.1, 5, 0.1, None]
