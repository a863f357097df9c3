"""Budgets, pruning, outages and crashes of a search, over days."""

import math
import random
from contextlib import suppress
from itertools import count

import pytest

from prefect_training import JobState, Training, TransientError, Tuning, TuningFailed
from prefect_training.tuning.study import Study
from tests.support.memory import DAY, HOUR, Course, Killed, Site

STEPS = 9


def learning(curve=lambda x, step: x + 1 / step, seconds=lambda x: STEPS * HOUR):
    """A site whose trials print a loss for each step."""

    def program(submission):
        x = submission.work.hyperparameters["x"]
        return Course(seconds(x), [f"loss={curve(x, step)}" for step in range(1, STEPS + 1)])

    return Site(program, poll_interval=600)


def search(site, key="key", **fields):
    defaults = {"space": {"x": {"low": 0.0, "high": 10.0}}, "direction": "minimize", "seed": 1}
    tuning = Tuning(training=Training(command="fit"), objective="loss", **defaults | fields)
    return Study(tuning, site.backend(), site.run(key)).drive(lambda result: None)


def params(result):
    return [trial.params for trial in result.trials]


def states(result):
    return [trial.state for trial in result.trials]


def test_a_larger_budget_adds_the_trials_that_one_long_run_would_have():
    site = learning()
    short, longer = search(site, max_trials=6), search(site, max_trials=8)
    assert (longer.trials[:6], len(site.started)) == (short.trials, 8)
    assert params(longer) == params(search(site, "other", max_trials=8))
    assert params(longer)[0] != params(search(site, "other", max_trials=1, seed=2))[0]


def test_no_more_than_max_parallel_trials_are_under_way():
    site, under_way = learning(seconds=lambda x: (1 + x) * HOUR), set()
    site.fault = lambda verb: under_way.add(len(site.alive))
    assert states(search(site, max_trials=12, max_parallel=3)) == ["completed"] * 12
    assert max(under_way) == 3


def test_the_time_budget_stops_trials_and_is_not_renewed_by_a_rerun():
    site = learning(seconds=lambda x: HOUR + x * 7 * DAY)
    grid = {"strategy": "grid", "space": {"x": [0, 1, 2]}}
    assert states(search(site, **grid, max_time="48h")) == ["completed", "stopped"]
    assert 2 * DAY <= site.clock.elapsed < 2 * DAY + HOUR
    assert (len(search(site, **grid, max_time="48h").trials), site.alive) == (2, [])


def test_the_time_between_two_runs_is_not_taken_from_the_budget():
    site = learning()
    search(site, max_trials=1)
    site.clock.nap(30 * DAY)
    assert states(search(site, max_trials=9, max_time="24h")) == ["completed", "completed", "stopped"]


@pytest.mark.parametrize("how", [{"strategy": "hyperband"}, {"strategy": "random", "early_stopping": True}])
def test_bad_trials_are_stopped_while_they_run_and_stay_so(how):
    site = learning()
    result = search(site, **how, max_trials=20)
    assert set(states(result)) == {"completed", "pruned"}
    ran = [job.ran_for(site.clock.elapsed) for job in site.started]
    assert [seconds < STEPS * HOUR for seconds in ran] == [state == "pruned" for state in states(result)]
    assert result.best.params["x"] == min(point["x"] for point in params(result))
    assert (search(site, **how, max_trials=20), len(site.started)) == (result, 20)


def test_pruning_does_not_hide_a_broken_script():
    with pytest.raises(TuningFailed, match="first 5 trials all failed"):
        search(learning(lambda x, step: "nan"), strategy="hyperband", max_steps=STEPS, max_trials=8)


def test_a_preempted_trial_goes_on_and_is_one_trial():
    def program(submission):
        first = submission.attempt.number == 1
        return Course(
            HOUR, [f"loss={2 if first else 1}"], JobState.PREEMPTED if first else JobState.COMPLETED
        )

    result = search(site := Site(program, 600), max_trials=3)
    assert ([trial.value for trial in result.trials], len(site.started)) == ([1, 1, 1], 6)


def test_an_outage_of_a_day_loses_no_trial():
    site = learning()
    site.be_down(10 * HOUR, 10 * HOUR + DAY)
    assert states(search(site, max_trials=6, max_parallel=2)) == ["completed"] * 6
    assert len(site.started) == 6


def test_a_crash_at_any_call_doubles_and_orphans_nothing():
    grid = {"strategy": "grid", "space": {"x": [1, 5, 0, 7]}, "early_stopping": True, "max_parallel": 2}
    for fatal in count():
        site, calls = learning(seconds=lambda x: (1 + x) * 600), count()
        site.kill_the_run(lambda: next(calls) == fatal)  # noqa: B023
        with suppress(Killed):
            search(site, **grid)
            break
        assert search(site, **grid).best.params == {"x": 0}
        assert (len(site.started), site.alive) == (4, [])
    assert fatal > 50


def crossing(x, step):
    """Curves that cross, so that a verdict depends on when it is given."""
    return x / 10 + math.sin(7 * x * step) / 4 + 1 / step


@pytest.mark.parametrize("how", [{"strategy": "asha"}, {"strategy": "hyperband"}, {"early_stopping": True}])
def test_a_search_killed_at_twenty_moments_is_the_search_that_was_never_killed(how):
    def outcome(site):
        result = search(site, **how, max_trials=24, max_parallel=3)
        return [(trial.params, trial.state, trial.steps) for trial in result.trials], len(site.started)

    whole, site, calls = *(learning(crossing, lambda x: (9 + x) * 600) for _ in range(2)), count()
    whole.fault = lambda verb: next(calls)
    expected = outcome(whole)
    assert {state for _, state, _ in expected[0]} == {"completed", "pruned"}
    moments, calls = random.Random(0).sample(range(next(calls)), 20), count()
    for moment in sorted(moments):
        site.kill_the_run(lambda: next(calls) >= moment)  # noqa: B023
        with pytest.raises(Killed):
            outcome(site)
    assert outcome(site) == expected


def test_a_trial_that_passed_a_rung_is_not_judged_there_again():
    """The first falls behind at its only step while nobody drives the search."""
    courses = {5: Course(9 * HOUR, ["loss=5"] * 2), 1: Course(HOUR, ["loss=1"] * 2, queued_for=5 * HOUR)}
    site = Site(lambda submission: courses[submission.work.hyperparameters["x"]], 600)
    grid = {"strategy": "grid", "space": {"x": [5, 1]}, "early_stopping": True, "max_parallel": 2}
    site.kill_the_run(lambda: site.clock.elapsed > 4.8 * HOUR)
    with pytest.raises(Killed):
        search(site, **grid)
    site.clock.nap(2 * HOUR)
    assert states(search(site, **grid)) == ["completed"] * 2


def test_steps_that_arrive_in_a_burst_are_judged():
    site = learning(seconds=lambda x: 2000)
    assert "pruned" in states(search(site, strategy="hyperband", max_steps=STEPS, max_trials=12))


@pytest.mark.parametrize("queued_for", [0, 8 * HOUR])
def test_crashes_do_not_renew_the_time_budget(queued_for):
    def program(submission):
        is_quick = submission.work.hyperparameters["x"] < 2
        return Course(HOUR if is_quick else 7 * DAY, ["loss=1"], queued_for=queued_for)

    site, grid = Site(program, 600), {"strategy": "grid", "space": {"x": [0, 1, 2]}, "max_time": "48h"}
    for hours in (20, 30, 40):
        site.kill_the_run(lambda: site.clock.elapsed > hours * HOUR)  # noqa: B023
        with pytest.raises(Killed):
            search(site, **grid)
        site.clock.nap(HOUR)
    assert states(search(site, **grid)) == ["completed", "completed", "stopped"]
    assert 48 * HOUR <= site.clock.elapsed < 49 * HOUR


def test_a_larger_time_budget_extends_the_search():
    site = learning()
    assert states(search(site, max_time="12h")) == ["completed", "stopped"]
    site.clock.nap(30 * DAY)
    assert states(search(site, max_time="24h")) == ["completed", "stopped", "completed", "stopped"]


def test_trials_are_pruned_while_the_site_takes_no_more_jobs():
    def limit(verb):
        if verb == "submit" and len(site.alive) >= 2:
            raise TransientError("No more jobs for now.")

    site = learning()
    site.fault = limit
    result = search(site, strategy="grid", space={"x": [0, 1, 2, 3, 4]}, early_stopping=True, max_parallel=3)
    assert states(result) == ["completed"] * 2 + ["pruned"] * 3
    assert max(job.ran_for(site.clock.elapsed) for job in site.started[2:]) < 2 * HOUR


def test_a_script_that_fails_only_at_its_end_stops_asha_and_the_mended_one_starts_over():
    def program(submission):
        lines = [f"loss={submission.work.hyperparameters['x'] + 1 / step}" for step in range(1, STEPS + 1)]
        return Course(STEPS * HOUR, lines, JobState.FAILED if is_broken else JobState.COMPLETED)

    site, is_broken = Site(program, 600), True
    with pytest.raises(TuningFailed, match="all failed") as failure:
        search(site, strategy="asha", max_trials=200, max_parallel=3)
    assert len(site.started) < 40
    site.source["fit.py"], is_broken = "mended", False
    result = search(site, strategy="asha", max_trials=len(site.started), max_parallel=3)
    assert (params(result), "failed" in states(result)) == (params(failure.value.result), False)


def test_an_attempt_that_was_preempted_with_no_driver_counts_against_the_time_budget():
    def program(submission):
        if not submission.work.hyperparameters["x"]:
            return Course(600, ["loss=1"])
        return Course(8 * HOUR, [], JobState.PREEMPTED)

    site, grid = Site(program, 600), {"strategy": "grid", "space": {"x": [0, 1]}, "max_time": "10h"}
    site.kill_the_run(lambda: site.clock.elapsed > 1000)
    with pytest.raises(Killed):
        search(site, **grid)
    site.clock.nap(8 * HOUR)
    assert states(search(site, **grid)) == ["completed", "stopped"]
    assert site.clock.elapsed < 11 * HOUR


def test_a_pruned_trial_that_is_preempted_just_then_is_not_started_again():
    def preempt(verb):
        if verb == "cancel":
            for job in site.alive:
                job.course = Course(job.ran_for(site.clock.elapsed), [], JobState.PREEMPTED)

    site = learning()
    site.fault = preempt
    result = search(site, strategy="grid", space={"x": [0, 5]}, early_stopping=True)
    assert (states(result), len(site.started)) == (["completed", "pruned"], 2)
