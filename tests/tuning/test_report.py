"""The tables and plots that are made of a search."""

import csv
import subprocess
import sys

import pytest

from prefect_training.flows.hpo import outcome
from prefect_training.tuning.importance import importance
from prefect_training.tuning.leaderboard import live_report, progress_of
from prefect_training.tuning.plot_style import Scale
from prefect_training.tuning.report import leaderboard, trials_table, write_report
from tests.support.results import made_up, odd, searched

# Matplotlib only warns of a layout that has collapsed or of limits that make no sense.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

TWO = {"x": {"low": 0.0, "high": 100.0}, "y": {"low": 0.0, "high": 100.0}}


def plots(folder):
    return {path.stem for path in folder.glob("*.png")}


def rows(folder):
    with open(folder / "trials.csv", newline="") as file:
        return list(csv.DictReader(file))


def test_a_search_with_pruning_gets_every_plot_and_its_steps(tmp_path):
    result = searched(strategy="hyperband", max_trials=40)
    write_report(result, None, tmp_path)
    assert plots(tmp_path) == {"history", "parameters", "curves", "parallel", "importance"}
    assert [int(row["steps"]) for row in rows(tmp_path)] == [trial.steps for trial in result.trials]
    assert next(iter(importance(result)[0])) == "lr"


@pytest.mark.parametrize(
    ("count", "parameters", "expected"),
    [
        (0, 2, set()),
        (1, 1, {"history", "parameters", "curves"}),
        (3, 2, {"history", "parameters", "curves", "parallel"}),
        (1500, 30, {"history", "parameters", "curves", "parallel", "importance"}),
    ],
)
def test_odd_names_and_values_stay_text_at_any_size(tmp_path, count, parameters, expected):
    write_report(odd(count, parameters), None, tmp_path)
    assert (plots(tmp_path), len(rows(tmp_path))) == (expected, count)
    page = (tmp_path / "report.html").read_text()
    assert "<b>" not in page
    assert "<img src=x" not in page


@pytest.mark.parametrize("values", [[0, 0], [-3, -3], [1e-300, 1.7e308], [-1.7e308, 1.7e308], [1, 1 + 1e-15]])
def test_equal_and_extreme_values_are_drawn(tmp_path, values):
    trials = [
        {"value": at, "params": {"x": 1, "y": 200}, "curve": {1: at, 2: at}, "metrics": {"size": at}}
        for at in values
    ]
    write_report(made_up(trials, TWO, other_objectives={"size": "maximize"}), None, tmp_path)
    assert plots(tmp_path) == {"history", "parameters", "curves", "parallel", "pareto"}


def test_early_values_do_not_flatten_the_completed_ones():
    assert Scale.around([1, 2], [0.9, 2.4, 50, 9000]) == Scale(0.9, 2.4, log=False)
    assert Scale.around([], [3, 50]) == Scale(3, 50, log=False)


def test_importance_goes_by_how_far_pruned_trials_got_before_their_values():
    trials = [
        {"state": "pruned", "params": {"x": x, "y": y}, "steps": 8 if x < 10 else 1, "value": y}
        for x in range(100)
        for y in [x * 37 % 100]
    ]
    shares, _ = importance(made_up(trials, TWO))
    assert shares["x"] > 0.9
    assert sum(shares.values()) == pytest.approx(1)


@pytest.mark.parametrize(("direction", "matters"), [("minimize", "x"), ("maximize", "y")])
def test_importance_is_about_the_good_end(direction, matters):
    points = [(x, x * 37 % 100) for x in range(100)]
    trials = [{"params": {"x": x, "y": y}, "value": -1 if x < 10 else y} for x, y in points]
    assert next(iter(importance(made_up(trials, TWO, direction=direction))[0])) == matters


@pytest.mark.parametrize(("values", "why"), [(range(19), "Too few trials"), ([1] * 30, "scored the same")])
def test_importance_is_not_made_up(values, why):
    trials = [{"value": value, "params": {"x": n, "y": n}} for n, value in enumerate(values)]
    shares, words = importance(made_up(trials, TWO))
    assert (shares, why in words) == ({}, True)


def test_the_front_is_in_the_tables_the_report_and_the_summary(tmp_path):
    trials = [{"value": loss, "metrics": {"seconds": time}} for loss, time in [(3, 1), (2, 9), (1, 5)]]
    result = made_up(trials, other_objectives={"seconds": "minimize"})
    assert "## Pareto front" in write_report(result, None, tmp_path).markdown()
    assert [row["pareto"] for row in rows(tmp_path)] == ["True", "False", "True"]
    board = leaderboard(result)[["trial", "metric_seconds", "pareto"]]
    assert board.values.tolist() == [[2, 5, "yes"], [1, 9, ""], [0, 1, "yes"]]
    assert outcome(result, None, tmp_path)["Pareto front"] == "trials 2 and 0 (loss 1 to 3, seconds 1 to 5)"


def test_new_columns_come_last_and_take_no_name_from_a_parameter():
    trials = [
        {"state": "failed", "params": {"steps": 100}},
        {"value": 1, "params": {"steps": 200}, "metrics": {"top1": 2}, "steps": 7, "learned_from": "old-1"},
    ]
    result = made_up(trials, {"steps": [100, 200]})
    released = ["trial", "state", "value", "steps", "seconds", "job_id", "log", "error", "metric_top1"]
    assert list(trials_table(result)) == [*released, "trial_steps", "learned_from"]
    assert trials_table(result)[["steps", "trial_steps", "learned_from"]].values[1].tolist() == [
        200,
        7,
        "old-1",
    ]
    assert leaderboard(result)[["steps", "learned_from"]].values.tolist() == [[200, "old-1"]]


def test_progress_counts_neither_carried_nor_running_trials():
    trials = [{"value": 1, "learned_from": "old-1"}, {"value": 2}, {"state": "running"}]
    result = made_up(trials, budget=5)
    assert progress_of(result, 0) == (0.25, "1 of 4 trials, best 1")
    page = live_report(result, "", []).markdown()
    assert "(1 carried over from another search)" in page
    assert "| 2 |" in page.partition("## Running")[2]


def test_the_live_leaderboard_needs_no_slow_import():
    code = "import sys, prefect_training.tasks.live_page; print({'pandas', 'matplotlib'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
