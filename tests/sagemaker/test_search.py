"""Tuning jobs: once, however things go wrong; how they end; and how they go on."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from prefect_training import InvalidInput, StaleResult, TuningFailed
from prefect_training.jobs.failures import RunCancelled
from prefect_training.jobs.run import Run
from prefect_training.training.metrics import NUMBER
from tests.support.aws.instances import Outcome
from tests.support.processes import eventually, running

CREATE = "CreateHyperParameterTuningJob"
DESCRIBE = "DescribeHyperParameterTuningJob"
LIST = "ListTrainingJobsForHyperParameterTuningJob"
# Without Prefect, which takes longer to import than the search does to run.
DRIVER = """
import logging, sys
from prefect_training import Tuning
from prefect_training.jobs.run import Run
from prefect_training.sagemaker import aws, backend, search, settings
block, tuning = settings.Settings.model_validate_json(sys.argv[1]), Tuning.model_validate_json(sys.argv[2])
place = backend.SageMakerBackend(block, aws.new_session(), logging.getLogger())
print("ready", flush=True), sys.stdin.read()
print(search.ServiceSearch(tuning, place, Run("key")).drive(lambda result: None).id)
"""


def driver(aws, tuning):
    return [sys.executable, "-c", DRIVER, aws.block().model_dump_json(), tuning.model_dump_json()]


def only_job(aws):
    (job,) = aws.sagemaker.tuning_jobs.values()
    return job


def limits(job):
    return job["HyperParameterTuningJobConfig"]["ResourceLimits"]


def finish_only(aws, count):
    """The first trials end, and the next one runs until it is stopped."""
    play, trials = aws.sagemaker.play, aws.sagemaker.training_jobs
    aws.sagemaker.play = lambda job: (
        play(job) if list(trials).index(job["TrainingJobName"]) != count else None
    )


@dataclass
class CancelledWhen(Run):
    condition: object = None

    def raise_if_stopping(self):
        if self.condition():
            raise RunCancelled("The flow run was cancelled.")


@pytest.mark.parametrize("attempts", ["1", "3"], ids=["our own retries", "boto3's retries"])
def test_one_job_after_a_lost_reply_to_create(scripted, search, tune, monkeypatch, attempts):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", attempts)
    # The second Create then fails on the quota that the first one fills.
    scripted.sagemaker.quota = 1
    scripted.lose_reply(CREATE)
    assert tune(search()).id == only_job(scripted)["HyperParameterTuningJobName"]
    assert len(scripted.sagemaker.training_jobs) == 3


def test_one_job_after_a_burst_of_throttling(scripted, search, tune, monkeypatch, caplog):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    for operation in (DESCRIBE, CREATE, LIST, "Search"):
        scripted.throttle(operation, times=1)
    assert len(tune(search()).trials) == 3
    assert (len(scripted.sagemaker.tuning_jobs), scripted.calls.count(CREATE)) == (1, 2)
    assert "too busy to create the tuning job" in caplog.text


def test_one_job_after_kill_9_and_a_rerun(scripted, search, tune, tmp_path):
    play = scripted.sagemaker.play
    finish_only(scripted, 1)
    with running(driver(scripted, search()), tmp_path / "log") as process:
        eventually(lambda: len(scripted.sagemaker.training_jobs) == 2 or process.poll())
        process.kill()
    assert only_job(scripted)["HyperParameterTuningJobStatus"] == "InProgress", (tmp_path / "log").read_text()
    # While Describe still denies the job, a rerun rightly sends its name again, and AWS refuses that.
    scripted.sagemaker.catch_up()
    scripted.sagemaker.play = play
    assert [trial.state for trial in tune(search()).trials] == ["completed"] * 3
    assert scripted.calls.count(CREATE) == 1


def test_one_job_for_two_racing_processes(scripted, search):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    racers = [subprocess.Popen(driver(scripted, search()), **pipes) for _ in range(2)]
    assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 2
    with ThreadPoolExecutor() as pool:
        names = list(pool.map(lambda racer: racer.communicate()[0].strip(), racers))
    assert names == [only_job(scripted)["HyperParameterTuningJobName"]] * 2


def test_cancel_stops_the_job_and_a_retry_runs_only_the_rest(scripted, search, tune):
    finish_only(scripted, 2)
    run = CancelledWhen("key", condition=lambda: len(scripted.sagemaker.training_jobs) == 3)
    with pytest.raises(RunCancelled):
        scripted.block().run_tuning(search(max_trials=5), run, lambda result: None)
    assert only_job(scripted)["HyperParameterTuningJobStatus"] == "Stopped"
    states = [trial.state for trial in tune(search(max_trials=5)).trials]
    assert states == ["completed", "completed", "stopped", "completed", "completed", "completed"]


def test_a_job_stopped_from_outside_is_an_error_that_reports_the_finished_trials(scripted, search, tune):
    def stop(result):
        if only_job(scripted)["HyperParameterTuningJobStatus"] == "InProgress" and len(result.trials) == 2:
            eventually(lambda: len(scripted.sagemaker.training_jobs) == 3)
            scripted.client.stop_hyper_parameter_tuning_job(HyperParameterTuningJobName=result.id)

    finish_only(scripted, 2)
    with pytest.raises(TuningFailed, match="was stopped after 2 finished trials") as failure:
        tune(search(max_trials=5), stop)
    assert "FailureReason" not in only_job(scripted)
    assert [trial.state for trial in failure.value.result.trials] == ["completed", "completed", "stopped"]
    assert failure.value.result.best


def test_when_every_trial_fails_the_error_quotes_their_reasons_and_a_rerun_starts_anew(
    scripted, search, tune
):
    play = scripted.sagemaker.play
    scripted.sagemaker.play = lambda job: Outcome(
        status="Failed", fields={"FailureReason": f"AlgorithmError: {job['HyperParameters']['x']} hunter22"}
    )
    tuning = search({"env": {"HUB_TOKEN": "hunter22"}})
    with pytest.raises(TuningFailed, match="all 3 of its trials") as failure:
        tune(tuning)
    assert str(failure.value).count("AlgorithmError") == 1
    for trial in failure.value.result.trials:
        assert f"AlgorithmError: {trial.params['x']} ***" in trial.error
    assert "hunter22" not in failure.value.result.model_dump_json()
    scripted.sagemaker.play = play
    assert [trial.state for trial in tune(tuning).trials] == ["completed"] * 3


def test_a_job_that_fails_by_itself_gives_its_reason_and_its_trials(scripted, search, tune):
    tune(search())
    only_job(scripted).update(HyperParameterTuningJobStatus="Failed", FailureReason="The role is gone.")
    with pytest.raises(TuningFailed, match="failed: The role is gone") as failure:
        tune(search())
    assert len(failure.value.result.ranked) == 3


def test_with_no_best_job_the_error_shows_the_expression(scripted, search, tune):
    scripted.sagemaker.play = lambda job: Outcome()
    with pytest.raises(TuningFailed) as failure:
        tune(search())
    assert f"no trial printed score: no line matches score=({NUMBER})" in str(failure.value)
    assert len(failure.value.result.trials) == 3


def test_a_search_that_ended_unwatched_with_no_best_runs_again_once_mended(scripted, search, tune, tmp_path):
    play, scripted.sagemaker.play = scripted.sagemaker.play, lambda job: Outcome()
    with pytest.raises(SystemExit):
        tune(search(), sys.exit)
    eventually(lambda: only_job(scripted)["HyperParameterTuningJobStatus"] == "Completed")
    (tmp_path / "code/fit.py").write_text("print('score=1')")
    scripted.sagemaker.play = play
    assert len(tune(search()).ranked) == 3


def test_a_larger_budget_is_continued_by_warm_start(scripted, search, tune):
    first = tune(search(seed=0))
    assert tune(search(seed=0, max_trials=2)) == first
    more = tune(search(seed=0, max_trials=5))
    _, second = scripted.sagemaker.tuning_jobs.values()
    assert limits(second)["MaxNumberOfTrainingJobs"] == 2
    assert second["WarmStartConfig"] == {
        "ParentHyperParameterTuningJobs": [{"HyperParameterTuningJobName": first.id}],
        "WarmStartType": "IdenticalDataAndAlgorithm",
    }
    assert more.trials[:3] == first.trials
    assert len({trial.value for trial in more.trials}) == 5
    assert tune(search(seed=0, max_trials=5)) == more
    assert scripted.block().find_tuning(more.id).trials == more.trials
    assert len(scripted.sagemaker.training_jobs) == 5


def test_trials_of_other_source_are_never_mixed_in(scripted, search, tune, tmp_path):
    tune(search())
    (tmp_path / "code/fit.py").write_text("changed = True")
    with pytest.raises(StaleResult, match=r"fit\.py changed"):
        tune(search(max_trials=5))
    only_job(scripted)["HyperParameterTuningJobStatus"] = "Stopped"
    assert len(tune(search()).trials) == 3
    assert len(scripted.sagemaker.training_jobs) == 6


def test_the_time_budget_ends_a_search_well_and_a_larger_one_continues_it(scripted, search, tune):
    scripted.sagemaker.seconds_a_trial = 300
    assert len(tune(search(max_trials=9, max_time="10m")).trials) == 2
    assert len(tune(search(max_trials=9, max_time="10m")).trials) == 2
    assert len(tune(search(max_trials=9, max_time="15m")).trials) == 3
    assert [limits(job)["MaxRuntimeInSeconds"] for job in scripted.sagemaker.tuning_jobs.values()] == [
        600,
        300,
    ]

    grid = {"strategy": "grid", "space": {"x": [1, 2, 3]}}
    tune(search(**grid, max_time="5m"))
    with pytest.raises(InvalidInput, match="cannot run only the rest"):
        tune(search(**grid))


def test_a_parent_that_ran_another_script_cannot_be_the_best(scripted, search, tune):
    parent = tune(search(space={"x": {"low": 5.0, "high": 6.0}}))
    child = search(warm_start=parent.id)
    with child.training.on_worker(child.training.script).open("a") as script:
        script.write("\n# Mended.\n")
    assert tune(child).best.model != parent.best.model


def test_after_a_warm_start_the_best_may_be_a_parents_trial(scripted, search, tune):
    parent = tune(search(space={"x": {"low": 5.0, "high": 6.0}}))
    child = tune(search(warm_start=parent.id))
    assert (child.best.job_id, child.best.model) == (parent.best.job_id, parent.best.model)
    assert (len(child.trials), child.usage) == (4, parent.usage)

    tune(search({"data": {"rows": scripted.put("rows")}}, warm_start=parent.id))
    assert [*scripted.sagemaker.tuning_jobs.values()][-1]["WarmStartConfig"][
        "WarmStartType"
    ] == "TransferLearning"
    unfit = {
        "was to maximize score": {"direction": "minimize"},
        "differ in x, y": {"space": {"y": [1, 2]}},
        "no tuning job 'absent'": {"warm_start": "absent"},
    }
    for words, fields in unfit.items():
        with pytest.raises(InvalidInput, match=words):
            tune(search(**{"warm_start": parent.id} | fields))
    scripted.sagemaker.tuning_jobs[parent.id]["HyperParameterTuningJobStatus"] = "InProgress"
    with pytest.raises(InvalidInput, match="Wait until it has finished"):
        tune(search(warm_start=parent.id))


@pytest.mark.parametrize(
    "fields",
    [{"strategy": "hyperband", "max_steps": 9}, {"early_stopping": True}, {"strategy": "random"}],
    ids=str,
)
def test_each_trial_gets_the_state_that_it_would_have_elsewhere(scripted, search, tune, fields):
    endings = [
        Outcome({"score": 1, "loss": 2}),
        Outcome({"score": 0.5}, "Stopped"),
        Outcome({"score": 0.5}, "Stopped", {"SecondaryStatus": "MaxRuntimeExceeded"}),
        Outcome({"score": 9}, "Failed"),
        Outcome(),
    ]
    scripted.sagemaker.play = lambda job: endings.pop(0)
    result = tune(search(max_trials=5, **fields))
    ended_early = "stopped" if fields == {"strategy": "random"} else "pruned"
    assert [trial.state for trial in result.trials] == ["completed", ended_early, *["failed"] * 3]
    assert (result.best.number, result.best.metrics) == (0, {"score": 1, "loss": 2})


def test_750_trials_are_summarised_whole_and_waiting_costs_the_same_each_cycle(
    scripted, search, tune, caplog
):
    caplog.set_level("INFO")
    aws, seen = scripted, []
    times = {"TrainingTimeInSeconds": 3600, "BillableTimeInSeconds": 900}

    def play(job):
        last = "-750-" in job["TrainingJobName"]
        if last and not (seen and len(seen[-1].trials) == 749):
            return None
        return Outcome(
            {} if "-007-" in job["TrainingJobName"] else {"score": json.loads(job["HyperParameters"]["x"])},
            fields=times,
        )

    aws.sagemaker.play = play
    tuning = search({"resources": {"nodes": 2}}, max_trials=750, max_parallel=250, direction="minimize")
    result = tune(tuning, seen.append, spot=True, hourly_price=0.5, instance_type="m5.large")

    assert [trial.number for trial in result.trials] == list(range(750))
    assert [trial.number for trial in result.trials if trial.state != "completed"] == [6]
    best = aws.client.describe_hyper_parameter_tuning_job(HyperParameterTuningJobName=result.id)[
        "BestTrainingJob"
    ]
    assert result.best.job_id == best["TrainingJobName"]
    assert result.usage == {"Billable instance-hours": 375, "Spot savings (%)": 75, "Cost": 187.5}
    assert [t.job_id for t in seen[-2].trials] == [t.job_id for t in result.trials[:749]]
    assert "1 running; best score" in caplog.text

    *cycles, summary, _ = "\n".join(aws.calls[aws.calls.index(CREATE) :]).split(DESCRIBE)
    # Beside Describe: the cancel mark, at most one page of trials, and the tags once.
    assert len(cycles) > 8
    assert max(len(cycle.strip().splitlines()) for cycle in cycles) <= 3
    assert len(summary.strip().splitlines()) <= 20


def test_an_edit_under_one_key_pays_for_no_second_job(scripted, search):
    def tune(**fields):
        return scripted.block().run_tuning(search(**fields), Run("key", searches=set()), lambda result: None)

    first = tune()
    with pytest.raises(InvalidInput, match=r"(?s)space.x.high was 1.0 and is now 2.0.*warm_start"):
        tune(space={"x": {"low": 0.0, "high": 2.0}})
    assert tune().id == first.id == only_job(scripted)["HyperParameterTuningJobName"]
