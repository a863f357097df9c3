"""Results of searches, for tests of what is made of them."""

import math
import random

from prefect_training import Training, Tuning
from prefect_training.tuning.result import Trial, TuningResult
from prefect_training.tuning.study import Study
from tests.support.memory import HOUR, Course, Site

SPACE = {
    "lr": {"low": 1e-5, "high": 1.0, "log": True},
    "optimizer": ["adam", "sgd", "rmsprop"],
    "momentum": {"low": 0.0, "high": 0.99, "when": {"optimizer": "sgd"}},
    "width": {"low": 16, "high": 256, "step": 16},
    "dropout": {"low": 0.0, "high": 0.5},
}
ODD_VALUES = [
    "$x^$",
    "<img src=x onerror=alert(1)>",
    "a\r=1+1\n|",
    None,
    True,
    1,
    1.0,
    [3, 32],
    {"a": "b" * 90},
]


def learning(submission):
    """The loss hangs on `lr` most of all, and diverges where that is high."""
    given = submission.work.hyperparameters
    noise = random.Random(given["lr"])
    floor = 0.2 + 0.12 * (math.log10(given["lr"]) + 2.5) ** 2 + 4 / given["width"]
    losses = [floor + 2 / step + noise.gauss(0, 0.01) for step in range(1, 17)]
    losses[2:] = [math.nan] * 14 if given["lr"] > 0.4 else losses[2:]
    return Course(HOUR, [f"loss={loss} latency={given['width'] / 10 + noise.random()}" for loss in losses])


def searched(on_progress=lambda result: None, **fields):
    """A real search on the site in memory."""
    defaults = {"space": SPACE, "objective": "loss", "direction": "minimize", "seed": 1, "max_parallel": 4}
    site, tuning = (
        Site(learning, poll_interval=200),
        Tuning(training=Training(command="fit"), **defaults | fields),
    )
    return Study(tuning, site.backend(), site.run()).drive(on_progress)


def made_up(trials, space=None, **fields):
    """Each trial is given by its fields, and is completed unless they say otherwise."""
    defaults = {
        "name": "tune",
        "id": "tune-1",
        "objective": "loss",
        "direction": "minimize",
        "strategy": "random",
    }
    trials = [Trial(**{"number": n, "state": "completed", "params": {}} | at) for n, at in enumerate(trials)]
    return TuningResult(**defaults | fields, space=space or {}, trials=trials)


def odd(count, parameters):
    """Every kind of parameter, with names and values that mean something to mathtext, HTML or markdown."""
    draw = random.Random(0)
    kinds = [
        (ODD_VALUES, lambda: draw.choice(ODD_VALUES)),
        ({"low": 1e-8, "high": 3e-2, "log": True}, lambda: 10 ** draw.uniform(-8, -2)),
        ({"low": 1, "high": 100_000}, lambda: draw.randint(1, 100_000)),
        (list(range(40)), lambda: draw.randrange(40)),
        (["only"], lambda: "only"),
    ]
    named = {f"<b>$x^$ a_long_name_of_a_parameter_{n}": kinds[n % len(kinds)] for n in range(parameters)}
    trials = []
    for number in range(count):
        state, value = ["completed", "pruned", "pruned", "failed", "stopped"][number % 5], draw.random()
        curve = {
            step: value + 9 / step for step in range(1, 31 if state == "completed" else draw.randint(2, 9))
        }
        trials.append(
            {
                "state": state,
                "params": {name: value() for name, (_, value) in named.items() if draw.random() < 0.9},
                "value": None if state == "failed" else curve[len(curve)],
                "curve": curve,
                "steps": len(curve),
            }
        )
    return made_up(trials, {name: values for name, (values, _) in named.items()}, objective="$\\loss^$")
