"""Parallel coordinates, with the axes one below another, so that thirty fit as well as three."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import seaborn
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from prefect_training.reporting.figures import figure
from prefect_training.tuning.plot_style import GREY, ORANGE, WIDTH, Scale, choice_labels, label
from prefect_training.tuning.result import TuningResult
from prefect_training.tuning.space import Categorical, Integer
from prefect_training.tuning.standing import best_first, evenly, positions, share

_MOST_LINES = 120
# Left of an axis, which runs from 0 to 1: where a trial without a value crosses it.
_ASIDE = -0.22
_LETTERS_ALONG_AN_AXIS = 40


@dataclass
class _Axis:
    """One parameter's upright line, and where the trials cross it."""

    name: str
    # By trial.
    crossings: dict[int, float]
    ticks: dict[float, str]
    aside: str = "unset"


def _numeric(name: str, values: dict[int, float], scale: Scale, whole: bool = False) -> _Axis:
    def along(value: float) -> float:
        return share(value, scale.low, scale.high, scale.log)

    ticks = {along(value): text for value, text in scale.ticks(whole).items()}
    return _Axis(name + " (log)" * scale.log, {n: along(value) for n, value in values.items()}, ticks)


def _objective(result: TuningResult, name: str) -> _Axis:
    values = {trial.number: trial.metrics.get(name, trial.value or 0) for trial in result.ranked}
    axis = _numeric(label(name), values, Scale.around(list(values.values())))
    axis.aside = "pruned"
    return axis


def _parameter(result: TuningResult, name: str) -> _Axis:
    values, (given, choices) = result.space[name], positions(result, name)
    if not isinstance(values, Categorical):
        scale = Scale(min([values.low, *given.values()]), max([values.high, *given.values()]), values.log)
        return _numeric(label(name), given, scale, isinstance(values, Integer))
    count = len(choices)
    labels = choice_labels(choices, 6, _LETTERS_ALONG_AN_AXIS // min(count, 6) - 1)
    # Spread a little by trial number, so that a choice's lines can be told apart.
    crossings = {n: (place + 0.5 + (n * 0.618 % 1 - 0.5) * 0.2) / count for n, place in given.items()}
    return _Axis(label(name), crossings, {(place + 0.5) / count: text for place, text in labels.items()})


def plot_parallel(result: TuningResult, path: Path) -> Path:
    completed, pruned = evenly(result.ranked, _MOST_LINES), evenly(best_first(result, "pruned"), _MOST_LINES)
    # Worst first, so that the best lie on top.
    trials = [*completed, *pruned][::-1]
    shown = result.model_copy(update={"trials": trials})
    rows = [
        *(_objective(shown, at) for at in result.objectives),
        *(_parameter(shown, at) for at in result.space),
    ]
    shades = seaborn.color_palette("mako", as_cmap=True)
    looks = [(shades(0.25 + 0.65 * n / len(completed), 0.75), 1.1) for n in range(len(completed))]
    looks[:1] = [((*ORANGE, 1), 2.6)] if looks else []
    looks = [*looks, *[((*GREY, 0.25), 0.7)] * len(pruned)][::-1]
    with figure(path, (WIDTH, 1 + 0.85 * len(rows))) as drawn:
        axes = drawn.subplots()
        lines = [[(row.crossings.get(at.number, _ASIDE), y) for y, row in enumerate(rows)] for at in trials]
        axes.add_collection(LineCollection(lines, colors=[c for c, _ in looks], lw=[w for _, w in looks]))
        backing = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}
        has_aside = False
        for y, row in enumerate(rows):
            ticks = row.ticks | ({_ASIDE: row.aside} if len(row.crossings) < len(trials) else {})
            has_aside |= _ASIDE in ticks
            axes.plot([0, 1], [y, y], color="0.2", lw=1)
            axes.plot(list(ticks), [y] * len(ticks), "|", color="0.2", mew=1)
            axes.text(0, y - 0.1, row.name, weight="bold", size="small", va="bottom", bbox=backing)
            for x, text in ticks.items():
                axes.text(x, y + 0.1, text, size=9.5, ha="center", va="top", bbox=backing)
        axes.set(xlim=(_ASIDE * has_aside - 0.1, 1.1), ylim=(len(rows) - 0.6, -0.4))
        axes.set_axis_off()
        count = sum(trial.state in ("completed", "pruned") for trial in result.trials)
        drawn.suptitle("Parallel coordinates" + f" ({len(trials)} of {count:,})" * (len(trials) < count))
        key: dict[str, Any] = {"best": ORANGE, "better": shades(0.25), "worse": shades(0.9)} | (
            {"pruned": GREY} if pruned else {}
        )
        handles = [Line2D([], [], color=colour, lw=2) for colour in key.values()]
        drawn.legend(
            handles, key, loc="outside lower center", ncols=4, frameon=False, handlelength=1, columnspacing=1
        )
    return path
