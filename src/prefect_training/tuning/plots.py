"""The search's history, and its objective against each parameter."""

import itertools
import json
from pathlib import Path
from typing import Any

import seaborn
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from prefect_training.reporting.figures import figure
from prefect_training.tuning.result import Trial, TuningResult
from prefect_training.tuning.space import Categorical, Float, Integer
from prefect_training.tuning.wording import describe_value

_BLUE, _ORANGE, _, _RED = seaborn.color_palette("colorblind", 4)
_LOOKS = {"completed": (_BLUE, "o"), "pruned": ("0.6", "v"), "stopped": ("0.6", "s")}
_COLUMNS = 3
_LABEL_LENGTH = 18
# Losses that differ by more than this factor would lie flat on a linear axis.
_LOG_SPREAD = 100


def plot_history(result: TuningResult, path: Path) -> Path:
    with figure(path, (8, 4.2)) as drawn:
        axes = drawn.subplots()
        scored = [trial for trial in result.trials if trial.state == "completed"]
        better = min if result.direction == "minimize" else max
        best_so_far = list(itertools.accumulate((trial.value or 0 for trial in scored), better))
        if scored:
            numbers = [*(trial.number for trial in scored), result.trials[-1].number]
            axes.step(
                numbers, [*best_so_far, best_so_far[-1]], where="post", color=_ORANGE, label="best so far"
            )
        _scatter(axes, result, {trial.number: trial.number for trial in result.trials})
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(xlabel="Trial", ylabel=result.objective, title=f"Search history ({result.direction})")
        drawn.legend(loc="outside lower center", ncols=6, frameon=False)
    return path


def plot_parameters(result: TuningResult, path: Path) -> Path:
    columns = min(_COLUMNS, len(result.space))
    rows = -(-len(result.space) // columns)
    with figure(path, (max(6, 3.3 * columns), 3 * rows + 0.8)) as drawn:
        grid = drawn.subplots(rows, columns, sharey=True, squeeze=False)
        for axes, name in itertools.zip_longest(grid.flat, result.space):
            if name is None:
                axes.set_visible(False)
            else:
                _plot_parameter(axes, result, name)
        for axes in grid[:, 0]:
            axes.set_ylabel(result.objective)
        drawn.suptitle(f"{result.objective} against each parameter")
        drawn.legend(
            *grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
        )
    return path


def _plot_parameter(axes: Axes, result: TuningResult, name: str) -> None:
    values = result.space[name]
    given = {trial.number: trial.params[name] for trial in result.trials if name in trial.params}
    if isinstance(values, Categorical):
        # A warm start's parents may have tried values that this search does not list.
        choices = list(dict.fromkeys(json.dumps(value) for value in (*values.values, *given.values())))
        # Spread sideways by trial number, so that equal scores do not hide each other.
        xs = {n: choices.index(json.dumps(value)) + (n * 0.618 % 1 - 0.5) * 0.3 for n, value in given.items()}
        labels = [describe_value(json.loads(choice))[:_LABEL_LENGTH] for choice in choices]
        crowded = sum(map(len, labels)) > 28
        axes.set_xticks(
            range(len(labels)), labels, rotation=45 * crowded, ha="right" if crowded else "center"
        )
        axes.set_xlim(-0.5, len(labels) - 0.5)
    else:
        xs = {number: float(value) for number, value in given.items() if isinstance(value, int | float)}
    _scatter(axes, result, xs)
    if isinstance(values, Integer | Float) and values.log:
        axes.set_xscale("log")
    elif isinstance(values, Integer):
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.set_xlabel(name)


def _scatter(axes: Axes, result: TuningResult, xs: dict[int, float]) -> None:
    def draw(trials: list[Trial], **look: Any) -> None:
        if shown := [trial for trial in trials if trial.value is not None and trial.number in xs]:
            x, y = [xs[trial.number] for trial in shown], [trial.value for trial in shown]
            seaborn.scatterplot(x=x, y=y, ax=axes, legend=False, zorder=3, **look)

    size = 55 if len(result.trials) < 100 else 18
    for state, (colour, marker) in _LOOKS.items():
        draw([t for t in result.trials if t.state == state], color=colour, marker=marker, s=size, label=state)
    draw(result.ranked[:1], color=_ORANGE, marker="*", s=260, edgecolor="0.2", label="best")
    if failed := [xs[t.number] for t in result.trials if t.state == "failed" and t.number in xs]:
        along_the_bottom = axes.get_xaxis_transform()
        axes.plot(failed, [0.03] * len(failed), "x", color=_RED, transform=along_the_bottom, label="failed")
    scores = [trial.value for trial in result.trials if trial.value is not None]
    if result.direction == "minimize" and scores and 0 < min(scores) * _LOG_SPREAD < max(scores):
        axes.set_yscale("log")
    axes.margins(y=0.12)
