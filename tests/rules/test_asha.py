"""What the asha strategy tries next, and what it stops."""

import math
from itertools import combinations, count

import numpy as np
import pytest
from pydantic import TypeAdapter

from prefect_training.tuning.asha import Asha
from prefect_training.tuning.cube import Cube
from prefect_training.tuning.space import Range, Space, point_key

NAN = math.nan
UNIT = {"low": 0.0, "high": 1.0}


def cube(**ranges):
    return Cube(Space(TypeAdapter(dict[str, Range]).validate_python(ranges or {"x": UNIT})))


def falling(to, steps=16):
    return [to + 1 / step for step in range(1, steps + 1)]


def knowing(*trials, min_steps=1):
    """Each trial is a curve, which is still running, or a curve and how it ended."""
    asha = Asha(cube(), min_steps)
    for number, trial in enumerate(trials):
        curve, state = trial if isinstance(trial, tuple) else (trial, None)
        asha.begin(number, {"x": number / len(trials)})
        asha.observe(number, curve)
        if state:
            asha.end(number, state, curve[-1] if state == "completed" else None)
    return asha


def search(space, curve_of, trials, seed=0, workers=1):
    """Each trial's parameters, state and curve. A curve of None is a crash."""
    asha, random, running, ended, numbers = Asha(space), np.random.default_rng(seed), {}, [], count()
    while len(ended) < trials:
        while len(running) < min(workers, trials - len(ended)):
            asha.begin(number := next(numbers), params := asha.choose(random))
            running[number] = params, curve_of(**params), []
        for number, (_, curve, seen) in running.items():
            seen += (curve or [])[len(seen) : len(seen) + 1]
            asha.observe(number, seen)
        for number, (params, curve, seen) in list(running.items()):
            if curve is None:
                state = "failed"
            elif len(seen) == len(curve):
                state = "completed" if math.isfinite(seen[-1]) else "diverged"
            elif asha.is_rung(len(seen)) and asha.is_behind(number, len(seen)):
                state = "pruned"
            else:
                continue
            asha.end(number, state, seen[-1] if state == "completed" else None)
            ended.append((params, state, running.pop(number)[2]))
    return ended


def best(ended):
    return min(curve[-1] for _, state, curve in ended if state == "completed")


def bowl(x, y, z):
    return (x - 0.8) ** 2 + (y - 0.25) ** 2


def test_rungs_double_from_the_fewest_steps():
    assert [step for step in range(1, 50) if Asha(cube(), 3).is_rung(step)] == [3, 6, 12, 24, 48]
    assert sum(map(Asha(cube()).is_rung, range(1, 100_001))) == 17


def test_the_worse_half_is_stopped():
    asha = knowing(*(falling(to) for to in (3, 0, 2, 1)))
    assert [asha.is_behind(number, 4) for number in range(4)] == [True, False, True, False]


def test_a_tie_goes_to_the_earlier_trial():
    asha = knowing([1.0] * 4, [1.0] * 4)
    assert [asha.is_behind(number, 2) for number in range(2)] == [False, True]


def test_a_curve_that_falls_beats_one_that_is_a_little_lower_and_has_turned():
    asha = knowing([9, 5, 4.2, 4.1], [9, 3.9, 3.9, 4], [9, 2, 1, 1], [9, 8, 7, 7])
    assert [asha.is_behind(number, 4) for number in range(2)] == [False, True]


def test_the_lowest_at_a_rung_goes_on_though_it_has_stalled():
    assert not knowing([2, 1.8, 1.5, 1.1], [1.0] * 4, [3, 2, 1.5, 1.2]).is_behind(1, 4)


def test_trials_that_led_and_stalled_keep_out_no_learner():
    stalled, slow = [([1.0, 1.0], "pruned")] * 6, [([3.0, 2.9], "pruned")] * 3
    assert not knowing(falling(0.5), *stalled, *slow, [1.6]).is_behind(10, 1)
    assert knowing(falling(0.5), *[([1.0, 0.9], "pruned")] * 6, *slow, [1.6]).is_behind(10, 1)


def test_trials_that_converge_at_once_are_not_taken_for_stalled():
    slow = [falling(to) for to in (2, 3, 4, 5)]
    assert not knowing(([0.1] * 16, "completed"), *slow, [0.102, 0.101, 0.1, 0.1001]).is_behind(5, 4)


@pytest.mark.parametrize("state", ["failed", "diverged"])
def test_a_lost_trial_holds_no_bar_nor_do_those_that_it_beat(state):
    assert not knowing((falling(0), state), (falling(5), "completed"), falling(1, 2)).is_behind(2, 2)
    assert not knowing((falling(0), state), (falling(1, 2), "pruned"), falling(2, 2)).is_behind(2, 2)


def test_nan_is_stopped_only_beside_a_number():
    assert not any(knowing(*[[NAN] * 4] * 3).is_behind(number, 2) for number in range(3))
    assert knowing([NAN] * 4, [NAN] * 4, [NAN] * 4, falling(0)).is_behind(0, 2)
    assert knowing([1, -math.inf], falling(0)).is_behind(0, 2)


@pytest.mark.parametrize("step", [1, 4, 8])
def test_a_run_that_recovers_from_nan_is_judged_as_any_other(step):
    curve = falling(0.5)
    curve[step - 1] = NAN
    assert not knowing(*(falling(to) for to in (0, 1, 2)), curve).is_behind(3, 8)


def test_a_trial_at_the_usual_last_step_is_left_to_end():
    assert not knowing([1.0], [2.0]).is_behind(1, 1)
    assert not knowing(([1.0], "completed"), [2.0]).is_behind(1, 1)
    assert not knowing((falling(0, 8), "completed"), falling(1, 8)).is_behind(1, 8)


def test_the_first_iterations_of_a_long_run_decide_nothing():
    asha = knowing((falling(0, 10_000), "completed"), falling(1, 128))
    assert [asha.is_behind(1, step) for step in (64, 128)] == [False, True]
    asha = knowing(falling(0, 1000), falling(1, 256))
    assert [asha.is_behind(1, step) for step in (128, 256)] == [False, True]


@pytest.mark.parametrize("seed", range(3))
def test_answers_do_not_depend_on_the_order_of_the_news(seed):
    space, noise = cube(x=UNIT, y=UNIT, z=["a", "b"]), np.random.default_rng(seed)
    ended = search(space, lambda **at: list(falling(bowl(**at)) + noise.normal(0, 0.1, 16)), 30, seed, 3)
    in_steps, at_once = Asha(space), Asha(space)
    for asha, numbers in ((in_steps, range(30)), (at_once, range(29, -1, -1))):
        for number in numbers:
            params, state, curve = ended[number]
            asha.begin(number, params)
            for step in range(1 if asha is in_steps else len(curve), len(curve) + 1):
                asha.observe(number, curve[:step])
            if number < 27:
                asha.end(number, state, curve[-1] if state == "completed" else None)
            if asha is in_steps:
                asha.choose(noise)
                asha.is_behind(number, 1)
    assert in_steps.choose(np.random.default_rng(1)) == at_once.choose(np.random.default_rng(1))
    assert [in_steps.is_behind(n, 1) for n in range(30)] == [at_once.is_behind(n, 1) for n in range(30)]


def test_no_point_is_tried_twice_while_others_remain():
    space = cube(
        kind=["a", "b"],
        width={"low": 1, "high": 12, "log": True},
        rate={"low": 0.1, "high": 0.3, "step": 0.1, "when": {"kind": "b"}},
    )
    ended = search(space, lambda kind, width, rate=0: falling(width + rate, 4), 49)
    assert len({point_key(params) for params, _, _ in ended[:48]}) == 48


def test_trials_of_one_step_close_in_on_the_best():
    space = cube(x=UNIT, y=UNIT, z=UNIT)
    # At random, 30 trials come to about 0.007.
    assert max(best(search(space, lambda **at: [bowl(**at)], 30, seed)) for seed in range(4)) < 0.001


def test_a_small_budget_completes_several_trials():
    space = cube(x=UNIT, y=UNIT, z=UNIT)
    for seed in range(4):
        ended = search(space, lambda **at: falling(bowl(**at), 5), 20, seed, workers=2)
        assert 3 <= sum(state == "completed" for _, state, _ in ended) < 20
        assert best(ended) < 0.2 + 0.03


@pytest.mark.parametrize("loss", [[NAN] * 8, None])
def test_it_learns_where_trials_are_lost(loss):
    ended = search(cube(x=UNIT, y=UNIT), lambda x, y: loss if x > 0.5 else falling(y, 8), 50, workers=2)
    assert sum(params["x"] > 0.5 for params, _, _ in ended[20:]) < 8


def test_it_learns_from_trials_that_were_stopped():
    asha, random = Asha(space := cube(x=UNIT, y=UNIT, z=UNIT)), np.random.default_rng(0)
    # More than the model takes in whole.
    for number, params in enumerate(map(space.params, space.sample(random, 1000))):
        asha.begin(number, params)
        asha.observe(number, falling(bowl(**params), 2))
        asha.end(number, "pruned", None)
    assert max(bowl(**asha.choose(random)) for _ in range(5)) < 0.03


def test_trials_that_start_together_keep_apart():
    asha, random = Asha(space := cube(x=UNIT, y=UNIT, z=UNIT)), np.random.default_rng(0)
    for number, params in enumerate(map(space.params, space.sample(random, 20))):
        asha.begin(number, params)
        asha.observe(number, falling(bowl(**params), 2))
    chosen = []
    for number in range(20, 24):
        asha.begin(number, params := asha.choose(random))
        chosen.append(space.point(params))
    assert min(math.dist(*pair) for pair in combinations(chosen, 2)) > 0.2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("curve", [[NAN] * 4, [0.0] * 4, [1e308, -1e308, 1e308, -1e308], None])
def test_curves_that_tell_nothing_do_no_harm(curve):
    ended = search(
        cube(x=UNIT), lambda x: curve and [loss * (x > 0.5 or -1) for loss in curve], 15, workers=2
    )
    assert len({params["x"] for params, _, _ in ended}) == 15
