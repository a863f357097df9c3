"""Steps, conditions, first trials and several objectives, with every strategy."""

import json
import random

import numpy as np
import optuna
import pytest

from prefect_training import InvalidInput, Trial, Tuning
from prefect_training.jobs.config import validated
from prefect_training.tuning.cube import Cube
from prefect_training.tuning.search import Search
from prefect_training.tuning.space import Space, point_key
from prefect_training.tuning.study import Study
from tests.support.memory import HOUR, Course, Site

SPACE = {
    "optimizer": ["adam", "sgd", "rms"],
    "momentum": {"low": 0, "high": 0.95, "step": 0.3, "when": {"optimizer": ["sgd", "rms"]}},
    "dampen": {"values": [True, False], "when": {"momentum": 0.9, "optimizer": "sgd"}},
    "batch": {"low": 16, "high": 70, "step": 16},
}
POINTS = 4 * (1 + 4 + 5)


def described(**fields):
    usual = {
        "training": {"command": "fit"},
        "space": SPACE,
        "objective": "loss",
        "direction": "min",
        "seed": 0,
    }
    return validated(Tuning, usual | fields, "search.yaml")


def run(lines=lambda params: ["loss=1"], **fields):
    site = Site(lambda submission: Course(HOUR, lines(submission.work.hyperparameters)), 300)
    return Study(described(**fields), site.backend(), site.run()).drive(lambda result: None)


@pytest.mark.parametrize("strategy", ["asha", "bayesian", "random", "grid", "hyperband"])
def test_steps_and_conditions_hold_and_first_comes_first(strategy):
    first = [{"optimizer": "sgd", "momentum": 0.9}, {"batch": "64", "optimizer": "adam"}]
    points = [trial.params for trial in run(strategy=strategy, first=first, max_trials=30).trials]
    assert points[0].keys() == SPACE.keys()
    assert first[0].items() <= points[0].items()
    assert json.dumps(points[1]) == '{"batch": 64, "optimizer": "adam"}'
    for point in points:
        assert ("momentum" in point) == (point["optimizer"] != "adam")
        assert ("dampen" in point) == ((point["optimizer"], point.get("momentum")) == ("sgd", 0.9))
        assert point.get("momentum", 0) in (0, 0.3, 0.6, 0.9)
        assert point["batch"] in (16, 32, 48, 64)


def test_a_grid_tries_each_point_once_whatever_comes_first():
    trials = run(strategy="grid", first=[{"batch": 48}, {"batch": 48, "optimizer": "adam"}]).trials
    assert len({point_key(trial.params) for trial in trials}) == len(trials) == POINTS


def test_a_huge_grid_begins_at_once_with_a_warning(caplog):
    huge = {"low": 0, "high": 2**63 - 1}
    space = {"a": huge, "b": huge | {"when": {"a": 0}}}
    assert described(strategy="grid", space=space).trial_budget == 2**64 - 1
    assert run(strategy="grid", space=space, max_trials=2).trials[1].params == {"a": 0, "b": 1}
    assert not caplog.text
    assert run(strategy="grid", space=space, max_time="3h").best
    assert "The grid has 18,446,744,073,709,551,615 points" in caplog.text


def random_space(rng):
    ranges = {}
    for name in rng.sample("abcde", rng.randint(1, 5)):
        parents = rng.sample(sorted(ranges), rng.randint(0, min(2, len(ranges))))
        ranges[name] = rng.choice(
            [
                {"values": [1, 2, "x", None, [1, 2]][: rng.randint(2, 5)]},
                {"low": 1, "high": rng.randint(2, 4), "log": rng.random() < 0.5},
                {"low": 0.5, "high": 2.2, "step": 0.5},
            ]
        ) | {"when": {parent: rng.choice([1, 2, [2, 1]]) for parent in parents}}
    return Space(described(space=ranges).space)


@pytest.mark.parametrize("seed", range(25))
def test_the_count_the_grid_and_the_cube_agree(seed):
    space = random_space(random.Random(seed))
    grid, cube = {point_key(point): point for point in space.grid({})}, Cube(space)
    assert len(grid) == space.count()
    assert all(cube.params(cube.point(point)) == point == space.own(point) for point in grid.values())
    assert {point_key(cube.params(at)) for at in cube.sample(np.random.default_rng(seed), 50)} <= grid.keys()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"space": {"a": {"values": [1], "when": {"optimiser": 1}}}}, "space.a.when names 'optimiser'"),
        ({"space": {"a": {"values": [1], "when": {"a": 1}}}}, r"circle \(a needs a\)"),
        (
            {"space": {"a": {"values": [1], "when": {"b": 1}}, "b": {"values": [1], "when": {"a": 1}}}},
            r"circle \(a needs b needs a\)",
        ),
        ({"space": SPACE | {"a": {"values": [1], "when": {"optimizer": "SGD"}}}}, 'optimizer is never "SGD"'),
        ({"space": {"lr": {"low": 0.1, "high": 1}, "a": {"values": [1], "when": {"lr": 1}}}}, "float range"),
        ({"space": {"a": {"low": 1, "high": 9, "step": 2, "log": True}}}, "both step and log"),
        ({"space": {"a": {"low": 1, "high": 9, "step": 10}}}, "larger than the range"),
        ({"training": {"command": "fit {params.momentum}"}}, "space.momentum has a `when`"),
        (
            {"first": [{"batch": 16}, {"batch": 20}]},
            "first, entry 2: batch is 20, which is outside the space",
        ),
        ({"first": {"lr": 1}}, "lr is not in the space"),
        ({"first": [{"momentum": 0.3, "optimizer": "adam"}]}, "momentum is given without its condition"),
        ({"objective": ["loss", "size"]}, "one direction for each objective"),
        (
            {"objective": ["loss", "size"], "direction": ["min", "up"]},
            "^search.yaml: direction: 'up' is neither",
        ),
        ({"objective": ["a", "b"], "direction": ["min", "max"], "strategy": "hyperband"}, "one objective"),
        ({"strategy": "asha", "max_steps": 9}, "remove max_steps"),
    ],
)
def test_what_cannot_work_is_refused_by_name(fields, words):
    with pytest.raises(InvalidInput, match=words):
        described(**fields)


def test_a_list_of_one_objective_is_the_same_search():
    assert described(objective=["loss"], direction=["MIN"]).as_written() == described().as_written()


@pytest.mark.parametrize("strategy", ["grid", "asha"])
def test_several_objectives_give_a_front_and_no_trial_on_it_is_stopped(strategy):
    def lines(params):
        top1 = params["width"] * 10 - params["waste"]
        return [f"size={params['width']}", *(f"top1={top1 - 1 / step}" for step in range(1, 13))]

    space = {"width": [1, 2, 3], "waste": [0, 1, 2, 3]}
    first = [{"width": width, "waste": waste} for waste in (0, 3, 2, 1) for width in (3, 2, 1)]
    goals = {"objective": ["top1", "size"], "direction": ["max", "min"]}
    result = run(lines, space=space, strategy=strategy, first=first, max_trials=12, **goals)
    assert [trial.params for trial in result.pareto_front] == first[:3]
    assert json.loads(result.encode())["pareto"] == [0, 1, 2]
    assert result.best == result.pareto_front[0]
    assert ("pruned" in {trial.state for trial in result.trials}) == (strategy == "asha")


def test_a_trial_that_lacks_one_objective_has_failed():
    result = run(
        lambda params: ["loss=1", "size=2"][: params["n"]],
        space={"n": [1, 2]},
        strategy="grid",
        objective=["loss", "size"],
        direction=["min"] * 2,
    )
    assert [trial.state for trial in result.trials] == ["failed", "completed"]
    assert "printed no size" in result.trials[0].error


@pytest.mark.parametrize(
    ("fields", "pruner"),
    [
        ({"strategy": "random", "early_stopping": True}, optuna.pruners.MedianPruner(n_startup_trials=1)),
        ({"strategy": "hyperband", "max_steps": 20}, optuna.pruners.HyperbandPruner(max_resource=20)),
    ],
)
def test_the_pruners_give_optunas_verdicts(fields, pruner):
    rng, search = random.Random(0), Search(described(**fields), "")
    study, stopped = optuna.create_study(study_name="0", pruner=pruner), 0
    for number in range(80):
        theirs, params, history, level = study.ask(), search.suggest(number), [], rng.random()
        for step in range(1, 21):
            history.append(level + rng.random() / step)
            theirs.report(history[-1], step)
            is_behind = search.should_prune(number, history)
            assert is_behind == theirs.should_prune()
            if is_behind:
                break
        state, stopped = "pruned" if is_behind else "completed", stopped + is_behind
        search.tell(Trial(number=number, state=state, params=params, value=history[-1]), history)
        study.tell(theirs, *((None, optuna.trial.TrialState.PRUNED) if is_behind else (history[-1],)))
    assert 30 < stopped < 78


@pytest.mark.parametrize("objective", [["loss"], ["loss", "size"]])
def test_asha_tries_each_point_once_with_any_objectives_and_first_trials(objective):
    def lines(params):
        return [f"size={params['batch']}", *(f"loss={len(params) + 1 / step}" for step in range(1, 13))]

    first = [{"optimizer": "adam", "batch": 16}, {"optimizer": "adam"}, {"batch": 16}]
    goals = {"objective": objective, "direction": ["min"] * len(objective)}
    trials = run(lines, strategy="asha", first=first, max_trials=99, **goals).trials
    assert len({point_key(trial.params) for trial in trials}) == len(trials) == POINTS
    assert "pruned" in {trial.state for trial in trials}
