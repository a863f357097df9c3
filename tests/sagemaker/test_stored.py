import pytest

from prefect_training import InvalidInput
from prefect_training.jobs.run import Run
from prefect_training.tuning.cleaning import plan_cleaning
from prefect_training.tuning.keys import stored_tuning
from tests.support.memory import Killed
from tests.support.processes import eventually


def die(result):
    raise Killed


def test_a_tuning_job_is_found_cancelled_and_resumed_by_its_key(scripted, search, tune):
    play, trials = scripted.sagemaker.play, scripted.sagemaker.training_jobs
    scripted.sagemaker.play = lambda job: (
        play(job) if list(trials).index(job["TrainingJobName"]) != 1 else None
    )
    with pytest.raises(Killed):
        tune(search(name="boxes", labels=["coco"]), die)
    found = scripted.block().stored_search("key", Run("looker"))
    eventually(lambda: found.look().result.running)
    assert (found.look().state, len(found.cancel())) == ("running", 1)
    eventually(lambda: found.look().state == "stopped")
    result = tune(stored_tuning(found.ledger, to_run=True))
    (listed,) = scripted.block().stored_searches(Run("looker"))
    assert (listed.key, listed.look().state, listed.look().result.best) == ("key", "finished", result.best)
    with pytest.raises(InvalidInput, match="lifecycle rule"):
        plan_cleaning(listed)


def test_a_tuning_job_that_format_1_began_is_listed(scripted, search, tune, monkeypatch):
    monkeypatch.setattr(
        "prefect_training.sagemaker.search.ServiceSearch._claim_key", lambda self, records: None
    )
    result = tune(search())
    assert scripted.block().stored_search("key", Run("looker")).look().result.best == result.best
