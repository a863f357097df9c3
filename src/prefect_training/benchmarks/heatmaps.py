"""Source-by-destination heatmaps, of values and of their change."""

import math
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
import seaborn
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.colors import Colormap, ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from prefect_training.benchmarks.peers import Slow
from prefect_training.benchmarks.table import Matrix
from prefect_training.benchmarks.units import axis_label, number_label, readable
from prefect_training.errors import InvalidInput
from prefect_training.reporting.figures import figure

MOST_ANNOTATED = 32
MOST_LABELS = 128
# As a share of the values. On a narrower scale, healthy links would look very different.
NARROWEST_SCALE = 0.1
ALARM, OFF_SCALE = "#c62828", "#d9dde1"


def colours(name: str) -> Colormap:
    """The named scale without its palest end, which would look like a blank."""
    if name not in matplotlib.colormaps:
        raise InvalidInput(
            f"There is no colour map {name!r}. Try Greens, Blues, viridis or another of matplotlib's."
        )
    shades = matplotlib.colormaps[name](np.linspace(0, 1, 256))
    return ListedColormap(shades[shades[:, :3].min(axis=1) < 0.83])


def value_heatmap(
    matrix: Matrix, path: Path, scale: Colormap, slow: Sequence[Slow] = (), title: str = ""
) -> None:
    unit, factor = readable(matrix["unit"], matrix.rows["value"].median())
    grid = matrix.grid() * factor
    values = grid.to_numpy()
    diagonal = np.eye(*values.shape, dtype=bool) & matrix.among_peers
    off_scale = _off_scale(values, diagonal)
    low, high = np.nanmin(values[~off_scale]), np.nanmax(values[~off_scale])
    if high - low <= NARROWEST_SCALE * high:
        middle = (low + high) / 2
        low, high = middle * (1 - NARROWEST_SCALE / 2), middle * (1 + NARROWEST_SCALE / 2) or 1.0

    # A tool that measures no copies to self has not missed them.
    expected = ~diagonal | np.isfinite(values[diagonal]).any()
    missing = int((expected & np.isnan(values)).sum())
    remarks = [
        {1: "Higher is better.", -1: "Lower is better.", 0: ""}[matrix.direction],
        f"Blank: {missing} of {expected.sum()} pairs not measured." if missing else "",
        "Grey: off the scale." if off_scale.any() else "",
        "Red: slower than peers." if slow else "",
    ]
    label = _value_labels(values[~off_scale], digits=4 if max(values.shape) <= 10 else 3)
    with figure(path, _size(grid, label)) as drawn:
        bar = axis_label(matrix["metric"], unit)
        axes = _draw(drawn, matrix, grid, label, scale, Normalize(low, high), bar, off_scale)
        _caption(drawn, axes, title or matrix.title, remarks)
        _mark(axes, grid, slow)


def change_heatmap(
    matrix: Matrix, path: Path, regressed: pd.DataFrame, baseline: str, threshold: float
) -> None:
    grid = matrix.grid("change") * 100
    reach = min(100.0, max(200 * threshold, float(np.nanmax(np.abs(grid.to_numpy()))), 1.0))
    scale = matplotlib.colormaps["RdBu" if matrix.direction >= 0 else "RdBu_r"]

    def label(percent: float) -> str:
        return f"{percent:+.0f}" if round(percent) else "0"

    with figure(path, _size(grid, label)) as drawn:
        # Grey behind the cells, since on this scale white means no change.
        axes = _draw(drawn, matrix, grid, label, scale, Normalize(-reach, reach), "Change (%)", None)
        axes.set_facecolor(OFF_SCALE)
        remarks = [
            f"Against {baseline}.",
            "Red is worse." * bool(matrix.direction),
            "Boxed: regressed." * bool(len(regressed)),
        ]
        _caption(drawn, axes, f"Change in {matrix.title}", remarks)
        _box(axes, grid, list(zip(regressed["source"], regressed["destination"], strict=True)), "black")


def _off_scale(values: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
    """The diagonal, if it would take more than half of the colour scale from the links."""
    links = values[~diagonal & np.isfinite(values)]
    if len(links) and np.nanmax(values) - np.nanmin(values) > 2 * np.ptp(links):
        return np.asarray(diagonal & np.isfinite(values))
    return np.zeros_like(diagonal)


def _value_labels(values: np.ndarray, digits: int) -> Callable[[float], str]:
    """The same decimals throughout, and more for a value that would otherwise show fewer than two digits."""
    typical = number_label(float(np.nanmedian(values)), digits)
    decimals = len(typical.partition(".")[2])

    def label(value: float) -> str:
        if "e" in typical or 0 < value < 10 ** (1 - decimals):
            return number_label(value, digits if "e" in typical else 2)
        return f"{value:.{decimals}f}"

    return label


def _font_size(grid: pd.DataFrame) -> float:
    return float(np.interp(max(grid.shape), [4, 8, 16, 32, 64, 128], [11, 10, 8.5, 7, 7, 6]))


def _size(grid: pd.DataFrame, label: Callable[[float], str]) -> tuple[float, float]:
    rows, columns = grid.shape
    if max(rows, columns) > MOST_ANNOTATED:
        width = height = max(0.095, 9 / max(rows, columns))
    else:
        longest = max(len(label(value)) for value in grid.to_numpy().flat if not np.isnan(value))
        width = max((longest + 1.4) * 0.0085 * _font_size(grid), 3.2 / columns)
        height = min(width, max(0.3, 4.6 / rows), 1.1)
    names = 0.075 * max(len(name) for name in [*grid.index, *grid.columns])
    return max(6.2, columns * width + 1.9 + names), rows * height + 1.35 + names * (names > width)


def _draw(
    drawn: Figure,
    matrix: Matrix,
    grid: pd.DataFrame,
    label: Callable[[float], str],
    scale: Colormap,
    limits: Normalize,
    bar: str,
    off_scale: np.ndarray | None,
) -> Axes:
    axes, values, font = drawn.subplots(), grid.to_numpy(), _font_size(grid)
    annotated = max(grid.shape) <= MOST_ANNOTATED
    off_scale = np.zeros(grid.shape, dtype=bool) if off_scale is None else off_scale
    edges: dict[str, Any] = {"linewidths": 0.6 * annotated, "rasterized": not annotated}
    # Labels are added afterwards: seaborn would render the whole figure to see whether they overlap.
    seaborn.heatmap(
        grid,
        ax=axes,
        mask=off_scale,
        cmap=scale,
        norm=limits,
        xticklabels=False,
        yticklabels=False,
        cbar_kws={"label": bar, "aspect": max(16, min(40, 2.5 * len(grid))), "pad": 0.02},
        **edges,
    )
    if off_scale.any():
        grey = np.ma.masked_where(~off_scale, np.zeros(grid.shape))
        axes.pcolormesh(grey, cmap=ListedColormap([OFF_SCALE]), edgecolors="white", **edges)
    for row, column in np.argwhere(np.isfinite(values)) if annotated else ():
        value = values[row, column]
        dark = not off_scale[row, column] and seaborn.utils.relative_luminance(scale(limits(value))) < 0.3
        ink = "white" if dark else "#1c2530"
        axes.text(
            column + 0.5,
            row + 0.5,
            label(value),
            color=ink,
            size=font,
            ha="center",
            va="center",
            in_layout=False,
        )

    room = (drawn.get_figwidth() - 2) / len(grid.columns)
    upright = max(map(len, grid.columns)) * font * 0.009 < room
    for axis, names, rotation in (
        (axes.xaxis, grid.columns, 0 if upright else 90),
        (axes.yaxis, grid.index, 0),
    ):
        # Numbers can be skipped, since the reader can count. Names cannot.
        step = math.ceil(len(names) / (MOST_ANNOTATED if all(map(str.isdecimal, names)) else MOST_LABELS))
        size = font if step == 1 else 9
        axis.set_ticks(np.arange(0, len(names), step) + 0.5, names[::step], size=size, rotation=rotation)
    axes.set(xlabel=f"Destination {matrix['destination_kind']}", ylabel=f"Source {matrix['source_kind']}")
    axes.grid(False)
    return axes


def _caption(drawn: Figure, axes: Axes, title: str, remarks: list[str]) -> None:
    inches = drawn.get_figwidth()
    drawn.suptitle(textwrap.fill(title, int(inches * 9)), weight="bold", size=12)
    axes.set_title(textwrap.fill(" ".join(filter(None, remarks)), int(inches * 12)), size=9, color="0.35")


def _mark(axes: Axes, grid: pd.DataFrame, slow: Sequence[Slow]) -> None:
    _box(axes, grid, [(finding.name, finding.destination) for finding in slow if finding.destination], ALARM)
    nodes = {finding.name for finding in slow if finding.destination is None}
    if not nodes:
        return
    for axis, names in ((axes.xaxis, grid.columns), (axes.yaxis, grid.index)):
        labels = axis.get_ticklabels()
        ticks = {tick: text.get_text() for tick, text in zip(axis.get_ticklocs(), labels, strict=True)}
        alarms = {list(names).index(node) + 0.5: node for node in nodes}
        clearance = len(names) / len(ticks) * 0.9
        ticks = {t: name for t, name in ticks.items() if all(abs(t - a) > clearance for a in alarms)} | alarms
        axis.set_ticks(
            list(ticks),
            list(ticks.values()),
            size=labels[0].get_fontsize(),
            rotation=labels[0].get_rotation(),
        )
        for text in axis.get_ticklabels():
            if text.get_text() in nodes:
                text.set(color=ALARM, weight="bold")


def _box(axes: Axes, grid: pd.DataFrame, links: list[tuple[str, str]], colour: str) -> None:
    rows, columns = (
        {name: place for place, name in enumerate(names)} for names in (grid.index, grid.columns)
    )
    boxes = [Rectangle((columns[destination], rows[source]), 1, 1) for source, destination in links]
    width = 1.4 if max(grid.shape) <= MOST_ANNOTATED else 0.7
    outlines = PatchCollection(boxes, facecolor="none", edgecolor=colour, linewidth=width, clip_on=False)
    axes.add_collection(outlines, autolim=False).set_in_layout(False)
