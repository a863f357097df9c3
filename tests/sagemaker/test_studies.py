"""Searches that the tuning service cannot run: our Study drives a training job for each trial."""

import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from prefect_training import InvalidInput, Training, TuningFailed
from prefect_training.blocks import LocalMachine
from prefect_training.jobs.run import Run
from prefect_training.training.model import Model, download
from tests.support.aws.instances import Outcome
from tests.support.contract import execution
from tests.support.processes import eventually

FIRST = {"first": [{"x": 0.5}]}
HOUR = {"resources": {"time_limit": "48m"}}


def jobs_of(aws):
    return list(aws.sagemaker.training_jobs.values())


def test_asha_with_a_condition_and_a_metric_file_runs_in_the_toolkit(aws, script, search, tune, tmp_path):
    script(
        "given = json.loads(os.environ['SM_HPS'])",
        "open(os.environ['SM_MODEL_DIR'] + '/weights', 'w').write(json.dumps(given))",
        "open('scores.csv', 'w').write(f'score\\n{given[\"x\"]}\\n')",
        "print('trial=' + sys.argv[1])",
    )
    metrics = {"score": {"file": "scores.csv"}, "trial": None}
    training = Training(command="python fit.py {trial} {args}", base_dir=tmp_path / "code", metrics=metrics)
    space = {"x": {"low": 0, "high": 8, "step": 4}, "y": {"values": ["a"], "when": {"x": 8}}}
    first = [{"x": 4}, {"x": 8}, {"x": 0}]
    result = tune(search(training=training, space=space, strategy="asha", first=first, max_parallel=3))

    assert [trial.params for trial in result.trials] == [{"x": 4}, {"x": 8, "y": "a"}, {"x": 0}]
    assert (result.best.value, result.best.metrics["trial"]) == (8, 1)
    assert (len(jobs_of(aws)), aws.sagemaker.tuning_jobs) == (3, {})
    # One bundle for each set of parameters' names, and not for each trial.
    assert len(aws.keys("work/sources/")) == 2
    best = aws.block().find_tuning(result.id).best
    wanted = Model(path=tmp_path / "model", job_id=best.job_id, location=best.model, params={}, metrics={})
    model = download(wanted, aws.block().holder_of(best, result.id).fetch_model)
    assert json.loads((model.path / "weights").read_text()) == {"x": 8, "y": "a"}


def test_several_objectives_have_a_front(cloud, search, tune):
    goals = {"objective": ["score", "size"], "direction": ["max", "max"]}
    assert len(tune(search({"metrics": ["score", "size"]}, **goals)).pareto) == 3


def test_a_search_stays_with_whichever_began_it(cloud, search, tune):
    old = tune(search(**FIRST, max_trials=1), key="old")
    learned = tune(search(learn_from="old", max_trials=1))
    more = tune(search(max_trials=2))
    assert [trial.learned_from for trial in more.trials] == [old.id, "", ""]
    assert (more.id, cloud.sagemaker.tuning_jobs) == (learned.id, {})

    tune(search(max_trials=1), key="service")
    with pytest.raises(InvalidInput, match=r"service began the search .* cannot take retry_failed"):
        tune(search(retry_failed=True), key="service")
    with pytest.raises(InvalidInput, match="Name its tuning job in warm_start"):
        tune(search(learn_from="service"), key="new")
    for key, edited in (("service", search(**FIRST)), ("old", search())):
        with pytest.raises(InvalidInput, match="this one differs: first"):
            cloud.block().run_tuning(edited, Run(key, searches=set()), print)
    found = {at.key: at.look() for at in cloud.block().stored_searches(Run(""))}
    assert {key: (at.state, len(at.result.trials)) for key, at in found.items()} == {
        "old": ("finished", 1),
        "key": ("finished", 3),
        "service": ("finished", 1),
    }


def test_failed_trials_are_run_again_on_request(cloud, search, tune):
    play, failure = cloud.sagemaker.play, Outcome(status="Failed", fields={"FailureReason": "AlgorithmError"})
    cloud.sagemaker.play = lambda job: failure if "-trial-1-" in job["TrainingJobName"] else play(job)
    assert [trial.state for trial in tune(search(**FIRST, max_trials=2)).trials] == ["completed", "failed"]
    cloud.sagemaker.play = play
    again = tune(search(**FIRST, max_trials=2, retry_failed=True))
    assert ([trial.state for trial in again.trials], len(jobs_of(cloud))) == (["completed"] * 2, 3)


def test_with_an_overflow_any_search_is_ours_and_has_a_forecast(cloud, search, tmp_path):
    cloud.sagemaker.prices = {"ml.m5.xlarge": 2}
    block = cloud.block().overflowing_to(LocalMachine(work_dir=tmp_path / "work"))
    assert "a trial on sagemaker: at most 2" in block.forecast_costs(search(HOUR), Run("key"))["Cost"]
    assert '"TrainingJobName"' in block.plan_tuning(search(HOUR), Run("key"))
    assert not cloud.keys()
    assert len(block.run_tuning(search(HOUR, max_trials=1), Run("key"), print).trials) == 1
    assert not cloud.sagemaker.tuning_jobs


def test_it_cannot_be_detached(cloud, search):
    with pytest.raises(InvalidInput, match=r"needs a caller\. Leave detach out"):
        cloud.block().detach_tuning(search(**FIRST), Run("key"))
    assert not cloud.keys()


def test_two_drivers_share_each_trial_and_the_cap_while_the_quota_is_full(cloud, search, tune):
    cloud.sagemaker.quota = 1
    tuning = search(HOUR, **FIRST, max_parallel=3, max_cost=800)
    with ThreadPoolExecutor() as pool:
        one, other = pool.map(lambda _: tune(tuning, price_per_hour=360), range(2))
    assert sorted(job["TrainingJobName"] for job in jobs_of(cloud)) == [at.job_id for at in one.trials]
    assert [at.params for at in one.trials] == [at.params for at in other.trials]
    assert (len(one.trials), cloud.block().find_tuning(one.id).cost) == (3, 3)


def test_creates_are_a_second_apart_and_a_quick_caller_is_answered_from_memory(aws, script):
    aws.sagemaker.play, aws.sagemaker.lag = (lambda job: None), {}
    supervisor = execution(aws.block(poll_interval="1h").backend)
    attempts = [job.attempt for job in supervisor.attach([script(name=name) for name in "abc"])]
    supervisor.refresh()
    created = aws.times["CreateTrainingJob"]
    # The first may have been late, on a busy machine.
    assert created[2] - aws.times["DescribeTrainingJob"][0] >= 2
    _, cursor = supervisor.backend.read_log(attempts[0], None)
    aws.calls.clear()
    for _ in range(20):
        assert [status.state for status in supervisor.backend.poll(attempts)] == ["running"] * 3
        assert supervisor.backend.read_log(attempts[0], cursor) == (b"", cursor)
    assert aws.calls == []


def test_a_warm_pool_is_reused_billed_and_released(cloud, search, tune):
    cloud.sagemaker.warm_pools, cloud.sagemaker.prices = 1, {"ml.m5.xlarge": 360}
    result = tune(search(HOUR, **FIRST, max_cost=1000))
    assert [job["WarmPoolStatus"]["Status"] for job in jobs_of(cloud)] == ["Reused", "Reused", "Terminated"]
    assert ([trial.cost for trial in result.trials], result.cost, result.reserved) == ([1.5] * 3, 4.5, 0)
    assert result.usage == {"Billable instance-hours": 45 / 3600}


def test_a_pool_that_never_says_it_has_ended_is_billed_whole(cloud, search, tune):
    play, cloud.sagemaker.warm_pools = cloud.sagemaker.play, 1
    stale = {"WarmPoolStatus": {"Status": "InUse"}, "TrainingEndTime": 1}
    cloud.sagemaker.play = lambda job: Outcome(play(job).metrics, fields=stale)
    assert tune(search(**FIRST, max_trials=1), price_per_hour=3600).cost == 10 + 120


def test_spot_trials_ask_for_no_pool_and_say_what_they_saved(cloud, search, tune):
    result = tune(search(**FIRST, max_trials=1), spot=True, price_per_hour=3600)
    assert (result.cost, result.usage["Spot savings (%)"]) == (3, pytest.approx(70))


def test_a_cancel_stops_the_driver_its_trial_and_the_pools(cloud, search, tune):
    play, cloud.sagemaker.warm_pools = cloud.sagemaker.play, 2
    cloud.sagemaker.play = lambda job: play(job) if "-trial-1-" in job["TrainingJobName"] else None
    with ThreadPoolExecutor() as pool:
        driver = pool.submit(tune, search(**FIRST, max_trials=2, max_parallel=2), price_per_hour=1)
        try:
            eventually(lambda: cloud.sagemaker.pools("Available") and cloud.sagemaker.pools("InUse"))
            stored = cloud.block().stored_search("key", Run("key"))
            assert stored.look().state == "running"
        finally:
            cloud.block().stored_search("key", Run("key")).cancel()
        with pytest.raises(TuningFailed, match="stopped by `searches cancel`"):
            driver.result()
    assert [job["WarmPoolStatus"]["Status"] for job in jobs_of(cloud)] == ["Terminated"] * 2
    assert ((standing := stored.look()).state, standing.result.reserved) == ("stopped", 0)


@pytest.mark.parametrize("fields", [FIRST, {}], ids=["a study", "the service"])
def test_a_price_that_is_denied_matters_only_under_a_cap(cloud, search, tune, fields):
    cloud.sagemaker.prices, cloud.denied = {"ml.m5.xlarge": 1}, {"GetProducts"}
    with pytest.raises(InvalidInput, match=r"price of .* is not known\. Set the block's price_per_hour"):
        tune(search(**fields, max_cost=1000))
    cloud.denied = set()
    with pytest.raises(InvalidInput, match=r"max_cost: 0\.5 .* Raise max_cost"):
        tune(search(HOUR, **fields, max_cost=0.5))
    assert not jobs_of(cloud)
    cloud.denied = {"GetProducts"}
    assert tune(search(**fields, max_trials=1)).cost == 0


def test_the_service_gets_only_the_trials_that_the_cap_covers_at_worst(cloud, search, tune, caplog):
    def play(job):
        return Outcome({"score": 1}, fields={"BillableTimeInSeconds": 1800})

    def budgets():
        configs = [job["HyperParameterTuningJobConfig"] for job in cloud.sagemaker.tuning_jobs.values()]
        return [config["ResourceLimits"]["MaxNumberOfTrainingJobs"] for config in configs]

    cloud.sagemaker.play, cloud.sagemaker.prices = play, {"ml.m5.xlarge": 2}
    # Each can cost 2, and does cost 1.
    training = {"resources": {"time_limit": "50m"}, "retry": {"interruptions": 0}}
    result = tune(search(training, max_trials=6, max_cost=5))
    assert (budgets(), result.cost, result.max_cost) == ([2, 1, 1], 4, 5)
    assert {(trial.cost, trial.compute) for trial in result.trials} == {(1, "sagemaker")}
    assert "ends after 4 trials: 4 of max_cost 5 is spent" in caplog.text
    assert tune(search(training, max_trials=6, max_cost=5)).id == result.id
    assert (tune(search(training, max_trials=6, max_cost=50)).cost, budgets()[3:]) == (6, [2])
    with pytest.raises(InvalidInput, match="the 6 that the grid's 3 trials"):
        tune(search(training, space={"x": [1, 2, 3]}, strategy="grid", max_cost=5))


def test_a_cap_that_a_running_tuning_job_can_pass_is_refused(aws, search, tune):
    aws.sagemaker.play = lambda job: None
    aws.block().detach_tuning(search(HOUR), Run("key"))
    with pytest.raises(InvalidInput, match="is under way with 3 trials"):
        tune(search(HOUR, max_cost=2), price_per_hour=1)


def test_the_best_model_is_registered_once(cloud, search, tune):
    with pytest.raises(InvalidInput, match="model_package_group nets"):
        tune(search(), model_package_group="nets")
    assert not jobs_of(cloud)
    versions = cloud.sagemaker.model_packages["nets"] = {}
    cloud.lose_reply("CreateModelPackage")
    (model,) = {tune(search(), model_package_group="nets").best.model for _ in range(2)}
    (version,) = versions.values()
    assert version["InferenceSpecification"]["Containers"][0]["ModelDataUrl"] == model
    assert cloud.calls.count("CreateModelPackage") == 2


def test_the_documented_policy_allows_the_calls_that_are_made_and_no_others(cloud, search, tune):
    cloud.sagemaker.warm_pools, cloud.sagemaker.model_packages = 1, {"nets": {}}
    cloud.block().plan_tuning(search(), Run("key"))
    tune(search(**FIRST, max_trials=1), model_package_group="nets")
    tune(search(max_trials=1), key="service")
    cloud.sagemaker.play = lambda job: None
    cloud.block().detach_tuning(search(), Run("stopped"))
    cloud.block().stored_search("stopped", Run("stopped")).cancel()
    supervisor = execution(cloud.block().backend)
    supervisor.cancel([supervisor.adopt(supervisor.start(search().training))])

    page = (Path(__file__).parents[2] / "docs/sagemaker.md").read_text()
    statements = itertools.chain(
        *(json.loads(text)["Statement"] for text in re.findall(r"```json\n(.*?)```", page, re.DOTALL)[:2])
    )
    allowed = set(re.findall(r"\w+:(\w+)", json.dumps([statement["Action"] for statement in statements])))
    in_s3 = {"PUT": "PutObject", "GET": "GetObject", "HEAD": "ListBucket"}
    made = {in_s3.get(call.split()[0], call) for call in cloud.calls}
    by_the_jobs = {"CreateLogGroup", "CreateLogStream", "PutLogEvents"}
    # Create needs the first two for its role and tags, and an upload that fails needs the third.
    assert allowed == made - by_the_jobs | {"PassRole", "AddTags", "AbortMultipartUpload"}
