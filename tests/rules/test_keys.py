"""A key names one search: edits, learning from an earlier search, and running failed trials again."""

import json
from contextlib import suppress
from itertools import count

import pytest

from prefect_training import (
    InvalidInput,
    JobState,
    StaleResult,
    Training,
    TrainingError,
    Tuning,
    TuningFailed,
)
from prefect_training.jobs.run import Run
from prefect_training.tuning.edits import SearchChanged
from prefect_training.tuning.keys import find_search, stored_tuning
from prefect_training.tuning.stored import StoredSearch
from prefect_training.tuning.study import Study
from tests.support.memory import HOUR, Course, Killed, Site


@pytest.fixture
def site():
    """Until fit.py is mended, it fails for x=3."""

    def program(submission):
        x = submission.work.hyperparameters["x"]
        if x == 3 and site.source["fit.py"] == "first":
            return Course(HOUR, ["IndexError"], JobState.FAILED, 1)
        return Course(HOUR, [f"loss={abs(x - 3)} size={x}"])

    site = Site(program, 600)
    return site


def search(site, key="old", met=None, training=(), **fields):
    usual = {"space": {"x": [1, 2, 3, 4]}, "objective": "loss", "direction": "min", "strategy": "grid"}
    tuning = Tuning(training=Training(command="fit", **dict(training)), **usual | fields)
    run = Run(key, clock=site.clock, searches=set() if met is None else met)
    return Study(tuning, site.backend(), run).drive(lambda result: None)


def xs(jobs):
    return [job.submission.work.hyperparameters["x"] for job in jobs]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ({"space": {"x": [1, 2]}}, r"space.x.values was \[1, 2, 3, 4\] and is now \[1, 2\]"),
        ({"training": {"hyperparameters": {"epochs": 2}}}, "training.hyperparameters.epochs was added"),
        ({"training": {"hyperparameters": {"clip": None}}}, "hyperparameters.clip was added"),
        ({"strategy": "asha"}, 'strategy was "grid" and is now "asha"'),
        ({"name": "other"}, 'name was "tune" and is now "other"'),
        ({"training": {"env": {"HF_TOKEN": "hunter2hunter2"}}}, "training.env.HF_TOKEN was added"),
    ],
)
def test_an_edit_is_refused_and_writes_nothing(edit, words, site):
    search(site, max_trials=2)
    before = dict(site.files)
    with pytest.raises(SearchChanged, match=rf"(?s){words}.*--learn-from old"):
        search(site, **edit)
    assert site.files == before
    assert len(search(site, max_trials=4, max_time="1d", max_parallel=2).trials) == len(site.started) == 4


def test_an_edit_is_refused_while_the_first_trial_runs(site):
    site.kill_the_run(lambda: site.alive)
    with suppress(Killed):
        search(site)
    with pytest.raises(SearchChanged):
        search(site, space={"x": [1]})


def test_a_search_that_came_to_nothing_leaves_its_key(site):
    with pytest.raises(TuningFailed):
        search(site, objective="los")
    mended = search(site)
    assert find_search(site.backend().files, "old").id == mended.id


def test_one_flow_may_run_several_searches_under_its_key(site):
    for spaces in ([[1]], [[1], [2]], [[1], [2]]):
        met = set()
        ids = [search(site, met=met, space={"x": values}).id for values in spaces]
    assert xs(site.started) == [1, 2]
    with pytest.raises(InvalidInput, match=f"2 searches have the key 'old'.*{ids[1]}"):
        find_search(site.backend().files, "old")


def test_no_secret_is_kept_with_the_description(site, monkeypatch):
    result = search(site, training={"env": {"HF_TOKEN": "hunter2hunter2", "MODE": "fast"}})
    assert not any(b"hunter2" in content for content in site.files.values())
    ledger = find_search(site.backend().files, result.id)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    with pytest.raises(InvalidInput, match="needs HF_TOKEN"):
        stored_tuning(ledger, to_run=True)
    monkeypatch.setenv("HF_TOKEN", "renewed")
    assert stored_tuning(ledger, to_run=True).training.env == {"HF_TOKEN": "renewed", "MODE": "fast"}


def test_trials_that_fit_are_carried_over_and_not_run_again(site):
    old = search(site)
    edited = {"space": {"x": [2, 3, 4, 5, 6]}}
    new = search(site, "new", learn_from="old", **edited)
    assert xs(site.started) == [1, 2, 3, 4, 5, 6]
    assert [trial.learned_from for trial in new.trials] == [old.id] * 3 + [""] * 2
    assert (new.best.params, new.best.model) == ({"x": 2}, old.trials[1].model)
    assert search(site, "new", **edited) == search(site, "new", learn_from="old", **edited) == new
    assert search(site) == old


def test_max_trials_counts_only_new_trials(site):
    search(site)
    new = search(
        site, "new", learn_from="old", space={"x": {"low": 0, "high": 99}}, strategy="asha", max_trials=2
    )
    assert (len(new.trials), new.budget, len(site.started)) == (6, 6, 6)


def test_a_fixed_value_may_become_a_searched_one_and_back(site):
    search(site, space={"x": [1, 2]}, training={"hyperparameters": {"depth": 8}})
    search(site, "wider", learn_from="old", space={"x": [1, 2], "depth": [8, 9]})
    last = search(
        site, "last", learn_from="wider", space={"x": [1, 2]}, training={"hyperparameters": {"depth": 9}}
    )
    assert (len(site.started), [trial.params for trial in last.trials]) == (4, [{"x": 1}, {"x": 2}])


def test_scores_of_other_fixed_values_are_left_behind_and_the_best_is_run_first(site, caplog):
    caplog.set_level("INFO")
    search(site, training={"hyperparameters": {"epochs": 1}})
    search(site, "new", learn_from="old", training={"hyperparameters": {"epochs": 9}})
    assert xs(site.started[4:]) == [2, 4, 1, 3]
    assert "Left behind are 4: epochs differs" in caplog.text


def test_another_objective_ranks_the_carried_trials_anew(site):
    both = {"metrics": ["loss", "size"]}
    search(site, training=both)
    new = search(site, "new", learn_from="old", training=both, objective="size", direction="max")
    assert (new.best.value, len(site.started)) == (4, 4)


@pytest.mark.parametrize(
    ("key", "source", "words"),
    [("new", "olde", "No search in /memory has the key"), ("old", "x", "already begun")],
)
def test_learning_that_cannot_be_is_refused(key, source, words, site):
    search(site, max_trials=1)
    with pytest.raises(InvalidInput, match=words):
        search(site, key, learn_from=source)
    assert len(site.started) == 1


def test_failed_trials_run_again_after_a_fix_and_from_no_old_checkpoint(site):
    assert search(site).trials[2].state == "failed"
    site.source["fit.py"] = "mended"
    with pytest.raises(StaleResult, match="--retry-failed"):
        search(site)
    mended = search(site, retry_failed=True)
    assert (mended.best.number, mended.best.value, xs(site.started)) == (2, 0, [1, 2, 3, 4, 3])
    assert site.started[2].submission.attempt.checkpoints != site.started[4].submission.attempt.checkpoints
    assert search(site) == search(site, retry_failed=True) == mended
    site.source["fit.py"] = "rewritten"
    with pytest.raises(StaleResult):
        search(site)


def test_failed_trials_of_unchanged_code_keep_their_checkpoint(site):
    search(site)
    assert search(site, retry_failed=True).trials[2].state == "failed"
    assert site.started[2].submission.attempt.checkpoints == site.started[4].submission.attempt.checkpoints


def test_a_crash_at_any_call_while_learning_and_retrying_doubles_nothing(site):
    search(site)
    files, jobs = dict(site.files), dict(site.jobs)
    site.source["fit.py"] = "mended"
    edit = {"learn_from": "old", "retry_failed": True, "space": {"x": [2, 3, 5]}}
    for fatal in count():
        site.files, site.jobs, calls = dict(files), dict(jobs), count()
        site.kill_the_run(lambda: next(calls) == fatal)  # noqa: B023
        with suppress(Killed):
            search(site, "new", **edit)
            break
        assert search(site, "new", **edit).best.value == 0
        assert xs(site.started[4:]) == [3, 5]
    assert fatal > 50


def test_cancelling_a_search_stops_its_driver_and_a_rerun_does_the_rest(site):
    def cancel_in_the_second_trial(verb):
        if site.clock.elapsed > 1.5 * HOUR:
            site.fault = lambda verb: None
            # Here the driver cannot end until the command has.
            with pytest.raises(TrainingError, match="the process that drives it goes on"):
                StoredSearch.find(site.backend(), "old", site.run()).cancel()

    site.fault = cancel_in_the_second_trial
    with pytest.raises(TuningFailed, match="was stopped"):
        search(site)
    assert (xs(site.started), site.alive) == ([1, 2], [])
    assert [trial.state for trial in search(site).trials] == ["completed", "completed", "failed", "completed"]


def test_a_search_that_carries_only_pruned_trials_still_gets_a_result(site):
    site.program = lambda job: Course(9 * HOUR, [f"loss={job.work.hyperparameters['x']}"] * 9)
    old = search(site, space={"x": [0, 1, 2]}, first=[{"x": x} for x in range(3)], strategy="asha")
    assert [trial.state for trial in old.trials] == ["completed", "pruned", "pruned"]
    new = search(site, "new", learn_from="old", space={"x": [1, 2, 3]}, first={"x": 3}, strategy="asha")
    assert new.best.params == {"x": 3}


def test_trials_that_completed_with_no_driver_hold_the_key_and_are_carried_over(site):
    site.kill_the_run(lambda: len(site.alive) == 2)
    with pytest.raises(Killed):
        search(site, max_parallel=2)
    site.clock.nap(2 * HOUR)
    with pytest.raises(SearchChanged):
        search(site, space={"x": [1, 2, 5]})
    assert search(site, "new", learn_from="old", space={"x": [1, 2, 5]}).best.value == 1
    assert xs(site.started) == [1, 2, 5]


def test_failed_trials_wait_for_a_larger_time_budget(site):
    search(site, max_time="210m")
    site.source["fit.py"] = "mended"
    with pytest.raises(InvalidInput, match="max_time is used up"):
        search(site, max_time="210m", retry_failed=True)
    assert search(site, max_time="9h", retry_failed=True).best.value == 0


def test_a_seed_does_not_draw_the_carried_trials_again(site):
    same = {"space": {"x": {"low": 0.0, "high": 9.0}}, "strategy": "random", "seed": 0}
    search(site, **same)
    told = sorted(at for at in site.files if at.endswith(".told.json"))
    site.files[told[0]] = site.files[told[0]].replace(b'"completed"', b'"stopped"')
    search(site, "new", learn_from="old", **same)
    assert len(set(xs(site.started))) == 20


def test_carried_trials_do_not_hide_a_broken_script(site):
    search(site)
    site.program = lambda submission: Course(HOUR, ["SyntaxError"], JobState.FAILED, 1)
    with pytest.raises(TuningFailed, match="first 5 trials all failed"):
        search(site, "new", learn_from="old", space={"x": list(range(100))})


def test_a_renewed_token_extends_the_search(site):
    first = search(site, max_trials=2, training={"env": {"HF_TOKEN": "expired-token"}})
    assert search(site, training={"env": {"HF_TOKEN": "renewed-token"}}).id == first.id
    assert [job.submission.work.env["HF_TOKEN"][0] for job in site.started] == list("eerr")


@pytest.mark.parametrize(
    "fixed",
    [
        {"api_key": "hunter%d"},
        {"from": "https://lab.example/a?sig=hunter%d"},
        {"all": [{"token": "hunter%d"}]},
    ],
)
def test_a_refusal_shows_no_secret(fixed, site):
    def edit(number):
        return {"hyperparameters": json.loads(json.dumps(fixed) % number) | {"type": number}}

    search(site, max_trials=1, training=edit(1))
    with pytest.raises(SearchChanged, match="type was 1 and is now 2") as refusal:
        search(site, training=edit(2))
    assert "hunter" not in str(refusal.value)
