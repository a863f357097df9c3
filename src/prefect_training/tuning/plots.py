"""A search's history, learning curves and Pareto front, and its parameters' effects."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import seaborn
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from prefect_training.reporting.figures import figure
from prefect_training.tuning.plot_style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    WIDTH,
    Scale,
    choice_labels,
    label,
)
from prefect_training.tuning.result import Trial, TuningResult
from prefect_training.tuning.space import Categorical, Integer
from prefect_training.tuning.standing import best_first, evenly, positions

_HEIGHT = 3.9
_LOOKS = {"pruned": (GREY, "v"), "stopped": (GREY, "s"), "completed": (BLUE, "o")}
_BEST: dict[str, Any] = {"color": ORANGE, "marker": "*", "s": 220, "edgecolor": "0.2", "label": "best"}
# From back to front: colour, opacity and width.
_LINES = {
    "pruned": (GREY, 0.45, 0.8),
    "stopped": (GREY, 0.8, 0.8),
    "failed": (RED, 0.4, 0.8),
    "completed": (BLUE, 0.55, 1.1),
    "running": (GREEN, 0.9, 1.5),
    "best": (ORANGE, 1, 2.6),
}
# For each state. More would be a blot, and slow to draw while the search runs.
_MOST_CURVES = 100
_MARGIN = 0.16


def plot_history(result: TuningResult, path: Path) -> Path:
    with figure(path, (WIDTH, _HEIGHT)) as drawn:
        axes, points = drawn.subplots(), _Points(result)
        scored = {
            at.number: at.value for at in result.trials if at.state == "completed" and at.value is not None
        }
        better = min if result.direction == "minimize" else max
        if so_far := list(map(points.scale.clamp, itertools.accumulate(scored.values(), better))):
            numbers = [*scored, result.trials[-1].number]
            axes.step(
                numbers, [*so_far, so_far[-1]], where="post", color=ORANGE, label="best so far", zorder=4
            )
        if carried := [trial.number for trial in result.trials if trial.learned_from]:
            axes.axvspan(
                min(carried) - 0.5, max(carried) + 0.5, color=GREEN, alpha=0.12, label="carried over"
            )
        points.draw(axes, {trial.number: trial.number for trial in result.trials})
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.set(xlabel="Trial", ylabel=label(result.objective), title=f"Search history ({result.direction})")
        _legend(drawn)
    return path


def plot_parameters(result: TuningResult, path: Path) -> Path:
    columns = min(2, len(result.space))
    rows = -(-len(result.space) // columns)
    with figure(path, (WIDTH, max(_HEIGHT, 2.2 * rows + 1))) as drawn:
        grid, points = drawn.subplots(rows, columns, sharey=True, squeeze=False), _Points(result)
        for axes, name in itertools.zip_longest(grid.flat, result.space):
            if name is None:
                axes.set_visible(False)
            else:
                _plot_parameter(axes, result, name, points)
        drawn.suptitle(f"{label(result.objective, 22)} against each parameter")
        _legend(drawn)
    return path


def _plot_parameter(axes: Axes, result: TuningResult, name: str, points: "_Points") -> None:
    values, (xs, choices) = result.space[name], positions(result, name)
    if isinstance(values, Categorical):
        # Spread sideways by trial number, so that equal scores do not hide each other.
        points.draw(axes, {number: x + (number * 0.618 % 1 - 0.5) * 0.4 for number, x in xs.items()})
        labels = choice_labels(choices, 9, 12)
        crowded = max(map(len, labels.values())) * len(labels) > 21
        axes.set_xticks(list(labels), list(labels.values()), rotation=90 * crowded)
        axes.set_xlim(-0.5, len(choices) - 0.5)
    else:
        points.draw(axes, xs)
        span = Scale(min([values.low, *xs.values()]), max([values.high, *xs.values()]), values.log)
        axes.set(xscale="log" if values.log else "linear", xlim=(span.at(-0.08), span.at(1.08)))
        axes.xaxis.set_minor_formatter(NullFormatter())
        if values.log:
            axes.set_xticks(list(ticks := span.ticks(isinstance(values, Integer))), list(ticks.values()))
        else:
            axes.xaxis.set_major_locator(MaxNLocator(3, integer=isinstance(values, Integer), min_n_ticks=2))
    axes.set_xlabel(label(name, 20))


class _Points:
    """Trials' values on the scale of the completed ones, which pruned ones' early values would flatten."""

    def __init__(self, result: TuningResult) -> None:
        self._trials, self._best = result.trials, result.ranked[:1]
        values = [(trial.state, trial.value) for trial in result.trials if trial.value is not None]
        self.scale = Scale.around(
            [at for state, at in values if state == "completed"], [at for _, at in values]
        )

    def draw(self, axes: Axes, xs: Mapping[int, float]) -> None:
        scale, size = self.scale, 40 if len(self._trials) < 100 else 16 if len(self._trials) < 1000 else 6
        scored = [(at, at.value) for at in self._trials if at.value is not None and at.number in xs]

        def scatter(shown: list[tuple[Trial, float]], zorder: int = 3, **look: Any) -> None:
            if shown:
                x, y = [xs[trial.number] for trial, _ in shown], [value for _, value in shown]
                seaborn.scatterplot(x=x, y=y, ax=axes, legend=False, zorder=zorder, **look)

        for state, (colour, marker) in _LOOKS.items():
            within = [
                (at, value) for at, value in scored if at.state == state and scale.clamp(value) == value
            ]
            scatter(within, color=colour, marker=marker, s=size, label=state)
        beyond = [(at, scale.at(1.1 if y > scale.high else -0.07)) for at, y in scored if scale.clamp(y) != y]
        scatter(beyond, color=GREY, marker="|", s=30, linewidth=1, label="off the scale")
        failed = [(at, scale.at(-0.12)) for at in self._trials if at.state == "failed" and at.number in xs]
        scatter(failed, color=RED, marker="x", s=size * 0.6, linewidth=1, label="failed")
        scatter([(at, scale.clamp(at.value or 0)) for at in self._best if at.number in xs], zorder=5, **_BEST)
        scale.set_y(axes, _MARGIN)


def plot_curves(result: TuningResult, path: Path) -> Path:
    whole = result.model_copy(update={"trials": [at for at in (*result.trials, *result.running) if at.curve]})
    groups = {state: evenly(best_first(whole, state), _MOST_CURVES) for state in _LINES}
    left_out = len(whole.trials) - sum(map(len, groups.values()))
    groups["best"] = [trial for trial in result.ranked[:1] if trial.curve]
    values = {state: [y for at in trials for y in at.curve.values()] for state, trials in groups.items()}
    scale = Scale.around(values["completed"] or values["running"], list(itertools.chain(*values.values())))
    reach = Scale(scale.at(-1), scale.at(2), scale.log)
    with figure(path, (WIDTH, _HEIGHT)) as drawn:
        axes = drawn.subplots()
        for state, (colour, alpha, width) in _LINES.items():
            if lines := [[(x, reach.clamp(y)) for x, y in sorted(at.curve.items())] for at in groups[state]]:
                name = f"best (trial {groups[state][0].number})" if state == "best" else state
                # Many lines would cover each other and those behind them.
                alpha *= min(1, 20 / len(lines)) ** 0.5
                axes.add_collection(LineCollection(lines, color=colour, alpha=alpha, lw=width, label=name))
                # A trial that was pruned at its first step has no line.
                ends = [line[-1] for line in lines]
                axes.plot(*zip(*ends, strict=True), "o", color=colour, alpha=alpha, ms=2 + width)
        scale.set_y(axes, 0.05)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        some = f" ({len(whole.trials) - left_out} of {len(whole.trials):,})" if left_out else ""
        axes.set(xlabel="Step", ylabel=label(result.objective), title=f"Learning curves{some}")
        _legend(drawn)
    return path


def plot_pareto(result: TuningResult, path: Path) -> Path:
    """Each further objective against the first."""
    ranked, front, others = result.ranked, result.pareto_front, result.other_objectives
    with figure(path, (WIDTH, 1 + (_HEIGHT - 1) * len(others))) as drawn:
        for axes, name in zip(drawn.subplots(len(others), squeeze=False).flat, others, strict=True):
            across = Scale.around([trial.metrics[name] for trial in ranked])
            up = Scale.around([trial.value or 0 for trial in ranked])
            for trials, look in (
                (ranked, {"color": GREY, "s": 18, "label": "completed"}),
                (front, {"color": BLUE, "s": 45, "label": "on the front"}),
                (front[:1], _BEST),
            ):
                x, y = (
                    [across.clamp(at.metrics[name]) for at in trials],
                    [up.clamp(at.value or 0) for at in trials],
                )
                seaborn.scatterplot(x=x, y=y, ax=axes, legend=False, **look)
            up.set_y(axes, 0.08)
            axes.set_xscale("log" if across.log else "linear")
            axes.set_xlabel(f"{label(name, 28)} ({others[name]})")
            axes.set_ylabel(f"{label(result.objective, 18)} ({result.direction})")
        drawn.suptitle("Pareto front")
        _legend(drawn)
    return path


def plot_importance(shares: Mapping[str, float], path: Path) -> Path:
    with figure(path, (WIDTH, 0.7 + 0.3 * len(shares))) as drawn:
        axes = drawn.subplots()
        bars = axes.barh(range(len(shares)), list(shares.values()), color=BLUE)
        axes.bar_label(bars, [f"{share:.0%}" for share in shares.values()], padding=3)
        axes.set_yticks(range(len(shares)), [label(name, 20) for name in shares])
        axes.set(xticks=[], xlim=(0, 1.25 * max(shares.values())), ylim=(len(shares) - 0.4, -0.6))
        axes.grid(False)
        drawn.suptitle("Parameter importance")
    return path


def _legend(drawn: Figure) -> None:
    """Each name once, from whichever panel has it."""
    named = {
        name: handle
        for axes in drawn.axes
        for handle, name in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if named:
        look: dict[str, Any] = {
            "frameon": False,
            "columnspacing": 1,
            "handletextpad": 0.4,
            "handlelength": 1.4,
        }
        drawn.legend(named.values(), named, loc="outside lower center", ncols=3, **look)
