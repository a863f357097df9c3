"""Listing, watching, cancelling, cleaning and exporting a search from its records."""

import io
import json
from contextlib import suppress
from itertools import count
from types import SimpleNamespace

import optuna
import pytest
from rich.console import Console

from prefect_training import InvalidInput, JobState, Training, Tuning, TuningFailed
from prefect_training.cli import searches_command
from prefect_training.cli.watching import follow
from prefect_training.errors import TrainingError
from prefect_training.tuning.cleaning import clean, plan_cleaning
from prefect_training.tuning.export import export, storage_url
from prefect_training.tuning.keys import stored_tuning
from prefect_training.tuning.stored import StoredSearch
from prefect_training.tuning.study import Study
from prefect_training.tuning.winner import Winner
from tests.support.memory import HOUR, Course, Killed, Site


@pytest.fixture
def site():
    """x=3 is best and x=9 fails. Each trial leaves a model of 10 bytes and a checkpoint of 100."""

    def program(submission):
        x, attempt = submission.work.hyperparameters["x"], submission.attempt
        site.files[f"{attempt.path('model')}/w"] = bytes(10)
        site.files[f"{attempt.checkpoints}/c"] = bytes(100)
        lines = [f"loss={abs(x - 3) + left} size={x}" for left in (2, 1, 0)]
        return Course(HOUR, lines, JobState.FAILED if x == 9 else JobState.COMPLETED)

    site = Site(program, 600)
    return site


def search(site, key="key", **fields):
    usual = {"space": {"x": [1, 2, 3, 4]}, "objective": "loss", "direction": "min", "strategy": "grid"}
    return drive(site, Tuning(training=Training(command="fit"), **usual | fields), key)


def drive(site, tuning, key="key"):
    return Study(tuning, site.backend(), site.run(key)).drive(lambda result: None)


def stored(site, key="key"):
    return StoredSearch.find(site.backend(), key, site.run("looker"))


def abandoned(site, **fields):
    """Its driver dies half-way through the second trial."""
    site.kill_the_run(lambda: site.clock.elapsed >= 1.5 * HOUR)
    with suppress(Killed):
        search(site, **fields)
    return stored(site)


def once(site, when, action):
    def fault(verb):
        if when():
            site.fault = lambda verb: None
            action()

    site.fault = fault


def models(site):
    jobs = [job.submission for job in site.started]
    return sorted(
        at.work.hyperparameters["x"] for at in jobs if f"{at.attempt.path('model')}/w" in site.files
    )


def test_a_search_goes_through_its_states_and_its_description_resumes_it(site):
    left = abandoned(site)
    (running,) = (standing := left.look()).result.running
    assert (standing.state, standing.is_active, running.curve) == ("waiting with no driver", True, {1: 3})
    assert [attempt.name for attempt in left.cancel()] == ["tune-trial-1"]
    assert (left.look().state, left.look().is_active, site.alive) == ("stopped", False, [])
    seen = []
    once(site, lambda: site.alive, lambda: seen.append(left.look().state))
    assert drive(site, stored_tuning(left.ledger, to_run=True)).id == left.id
    assert (seen, left.look().state, len(site.started)) == (["running"], "finished", 5)


def test_a_search_that_used_its_time_has_finished_and_one_that_never_worked_has_not(site):
    search(site, max_time="90m")
    with pytest.raises(TuningFailed):
        search(site, "broken", space={"x": [9]})
    assert [stored(site, key).look().state for key in ("key", "broken")] == ["finished", "stopped"]


def test_a_cancel_at_any_call_of_the_driver_leaves_nothing_running(site):
    for moment in count():
        own, calls, refusals = Site(lambda submission: Course(HOUR, ["loss=1"]), 600), count(), []

        def cancel(own=own, refusals=refusals):
            # The driver shares this thread, so it cannot end while the cancel waits for that.
            with pytest.raises(TrainingError, match="goes on") as refusal:
                stored(own).cancel()
            refusals.append(refusal)

        once(own, lambda: own.jobs and next(calls) == moment, cancel)  # noqa: B023
        with suppress(TuningFailed):
            search(own, space={"x": [1, 2]})
        if not refusals:
            break
        assert own.alive == []
        assert len(search(own, space={"x": [1, 2]}).ranked) == 2
    assert moment > 20


def test_whoever_waited_for_the_driver_does_not_take_up_a_cancelled_search(site):
    left = abandoned(site)
    site.locks.add(lock := f"{left.ledger.folder}/driver.lock")
    nap = site.clock.nap

    def the_driver_is_cancelled(seconds):
        site.clock.nap = nap
        site.locks.remove(lock)
        left.cancel()

    site.clock.nap = the_driver_is_cancelled
    with pytest.raises(TuningFailed, match="was stopped"):
        search(site)
    assert (len(site.started), site.alive) == (2, [])


@pytest.mark.parametrize("name", ["study.json", "opening-1.json", "0.told.json"])
def test_a_damaged_search_is_listed_beside_the_others(site, name, monkeypatch, capsys):
    site.files[f"/memory/studies/{search(site, 'bad').id}/{name}"] = b"{"
    search(site, "\x1b[2Jgood")
    block = SimpleNamespace(stored_searches=lambda run: StoredSearch.all(site.backend(), run))
    monkeypatch.setattr(searches_command, "read_compute", lambda name: block)
    searches_command.main(["list", "--json"])
    bad, good = json.loads(capsys.readouterr().out)
    assert (bad["state"], good["state"], good["best"]["params"]) == ("unreadable", "finished", {"x": 3})
    searches_command.main(["list"])
    printed = capsys.readouterr()
    assert r"\x1b[2Jgood" in printed.out
    assert f"{name} is damaged" in printed.err


@pytest.mark.parametrize("is_terminal", [True, False])
def test_watching_shows_text_as_it_is_rides_out_an_outage_and_ends_with_the_last_trial(site, is_terminal):
    left = abandoned(site, space={"note": ["[red]\x1b[2J" + "long" * 20], "x": [2, 3, 4]})
    site.be_down(1.6 * HOUR, 1.8 * HOUR)
    console = Console(file=io.StringIO(), force_terminal=is_terminal, width=80, _environ={"TERM": "xterm"})
    assert follow(left, console).result.best.params["x"] == 3
    text = console.file.getvalue()
    assert r"[red]\x1b[2J" in text
    assert "\x1b[2J" not in text
    assert "█▅▁" in text
    assert text.count("Still trying") == 1
    assert ("…" in text, "running, loss 1 at step 2." in text) == (is_terminal, not is_terminal)


def test_a_later_look_reads_no_finished_trial_again(site, monkeypatch):
    search(site, space={"x": list(range(10, 60))}, max_parallel=50)
    watched, read = stored(site), []
    first, real = watched.look(), watched.backend.files.read
    monkeypatch.setattr(watched.backend.files, "read", lambda paths: read.extend(paths) or real(paths))
    assert watched.look() == first
    assert len(read) < 6


def test_cleaning_keeps_the_best_and_the_search_extends(site):
    search(site, max_trials=3)
    plan = plan_cleaning(stored(site))
    assert (sum(at.size for at in plan.leftovers), plan.kept, models(site)) == (220, [2], [1, 2, 3])
    clean(stored(site), plan.leftovers)
    assert (models(site), plan_cleaning(stored(site)).leftovers) == ([3], [])
    assert (len(search(site).ranked), models(site)) == (4, [3, 4])


def test_cleaning_keeps_the_front_and_what_another_search_prizes(site):
    search(site, space={"x": [2, 3, 4, 5, 6]}, objective=["loss", "size"], direction=["min", "min"])
    search(site, "heir", space={"x": [5, 6, 7]}, learn_from="key")
    for key in ("key", "heir"):
        clean(stored(site, key), plan_cleaning(stored(site, key)).leftovers)
    assert models(site) == [2, 3, 5]


def test_cleaning_waits_for_trials_and_keeps_those_that_are_to_resume(site):
    left = abandoned(site)
    with pytest.raises(InvalidInput, match="is under way"):
        plan_cleaning(left)
    left.cancel()
    assert plan_cleaning(left).leftovers == []
    site.locks.add(f"{left.ledger.folder}/driver.lock")
    with pytest.raises(InvalidInput, match="is under way"):
        clean(left, [])


def exported(found, folder):
    url = storage_url(str(folder / "a b%20?.db"))
    export(found.id, found.key, found.look().result, found.histories(), url)
    return optuna.load_study(study_name=found.id, storage=url)


def test_an_export_has_real_values_and_follows_the_search(site, tmp_path):
    space = {
        "x": [1, 3, 9],
        "size": {"values": [[3, 32]], "when": {"x": 3}},
        "rate": {"low": 0.1, "high": 0.25, "step": 0.1, "when": {"x": 1}},
    }
    fields = {"space": space, "objective": ["loss", "size"], "direction": ["min", "max"]}
    states = [trial.state.name for trial in exported(abandoned(site, **fields), tmp_path).trials]
    assert states == ["COMPLETE", "RUNNING"]
    search(site, **fields)
    for _ in range(2):
        study = exported(stored(site), tmp_path)
        assert [(trial.params, trial.values) for trial in study.trials] == [
            ({"x": 1, "rate": 0.1}, [2, 1]),
            ({"x": 1, "rate": 0.2}, [2, 1]),
            ({"x": 3, "size": "[3, 32]"}, [0, 3]),
            ({"x": 9}, None),
        ]
    assert (study.trials[2].intermediate_values, study.metric_names) == ({1: 2, 2: 1, 3: 0}, ["loss", "size"])
    assert [path.name for path in tmp_path.iterdir()] == ["a b%20?.db"]
    study.ask()
    with pytest.raises(InvalidInput, match="were not exported"):
        exported(stored(site), tmp_path)


def test_a_key_keeps_the_winner_that_it_began_with(site):
    search(site, max_trials=2, seed=7)
    Winner(stored(site)).keep()
    search(site, seed=7)
    training = (winner := Winner(stored(site))).training(None)
    assert (training.hyperparameters, training.trial.seed) == ({"x": 2}, 7)
    assert "for trial 2, now the best" in winner.describe()
