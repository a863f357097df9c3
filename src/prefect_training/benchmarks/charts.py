"""Values against message size, changes against a baseline, and the copy format's breakdown."""

import math
import textwrap
from pathlib import Path

import pandas as pd
import seaborn
from matplotlib.axes import Axes

from prefect_training.benchmarks.baseline import IMPROVED, REGRESSED, STEADY
from prefect_training.benchmarks.table import groups, natural_order, separate_runs
from prefect_training.benchmarks.units import SECONDS, axis_label, readable, size_label
from prefect_training.benchmarks.verdict import place
from prefect_training.reporting.figures import figure

MOST_BARS = 30
MOST_IN_LEGEND = 16
STATUS_COLOURS = {REGRESSED: "#c62828", STEADY: "#9aa5b1", IMPROVED: "#2166ac"}
_ZERO_BYTES = 0.5  # Where a message of no bytes sits on a log axis.


def size_curves(rows: pd.DataFrame, path: Path) -> None:
    """One benchmark in one unit. Runs and metrics get their own lines; many pairs share a line and a band."""
    benchmark, unit = rows["benchmark"].iloc[0], rows["unit"].iloc[0]
    runs = separate_runs(rows, "metric", "size_bytes", "source", "destination")
    points = pd.concat([part.assign(run=name) for name, part in runs])
    metrics = points["metric"].unique()
    quantity = (
        metrics[0]
        if len(metrics) == 1
        else "time"
        if unit in SECONDS
        else "bandwidth"
        if "B/s" in unit
        else "value"
    )
    with figure(path, (8.5, 4.6)) as drawn:
        axes = drawn.subplots()
        banded = _lines(axes, points, "value", "run" if points["run"].nunique() > 1 else "metric")
        positive = points.loc[points["value"] > 0, "value"]
        if unit in SECONDS and positive.max() > 20 * positive.min():
            axes.set_yscale("log", nonpositive="mask")
            axes.yaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
        else:
            axes.set_ylim(bottom=0)
        axes.set_ylabel(axis_label(quantity, unit))
        axes.set_title(
            "The line is the median pair; the band reaches the worst and the best." * banded, size=9
        )
        drawn.suptitle(textwrap.fill(f"{benchmark}: {quantity} by message size", 76), weight="bold", size=12)


def change_curves(rows: pd.DataFrame, path: Path, baseline: str, threshold: float) -> None:
    points = rows.assign(percent=rows["change"] * 100)
    with figure(path, (8.5, 4.6)) as drawn:
        axes = drawn.subplots()
        axes.axhspan(-threshold * 100, threshold * 100, color="0.5", alpha=0.12, linewidth=0)
        _lines(axes, points, "percent", "metric")
        worse = points[points["status"] == REGRESSED]
        sizes, red = worse["size_bytes"].astype(float).clip(lower=_ZERO_BYTES), STATUS_COLOURS[REGRESSED]
        axes.scatter(sizes, worse["percent"], s=110, facecolors="none", edgecolors=red, zorder=3)
        axes.set_ylabel("Change (%)")
        remark = f"Against {baseline}. The band is the threshold." + " Ringed: regressed." * bool(len(worse))
        axes.set_title(textwrap.fill(remark, 100), size=9, color="0.35")
        drawn.suptitle(textwrap.fill(f"Change in {rows['benchmark'].iloc[0]}", 76), weight="bold", size=12)


def change_bars(rows: pd.DataFrame, path: Path, baseline: str) -> None:
    """Single values. Regressions come first, then the largest changes."""
    ranked = rows.assign(fine=rows["status"] != REGRESSED, size=-rows["change"].abs())
    shown = ranked.sort_values(["fine", "size"]).head(MOST_BARS)
    names = [f"{row['benchmark']}: {row['metric']} {place(row)}".strip() for _, row in shown.iterrows()]
    with figure(path, (10, 1.5 + 0.34 * len(shown))) as drawn:
        axes = drawn.subplots()
        bars = axes.barh(range(len(shown)), shown["change"] * 100, color=shown["status"].map(STATUS_COLOURS))
        axes.bar_label(bars, fmt="{:+.1f}%", padding=3, size=8)
        axes.set_yticks(range(len(shown)), [textwrap.fill(name, 70) for name in names], size=8)
        reach = max(10.0, 125 * shown["change"].abs().max())
        axes.set(xlabel="Change (%)", xlim=(-reach, reach), ylim=(len(shown) - 0.4, -0.6))
        axes.set_title("Red regressed, blue improved.", size=9, color="0.35")
        drawn.suptitle(textwrap.fill(f"Change against {baseline}", 90), weight="bold", size=12)


def breakdown_bars(rows: pd.DataFrame, path: Path) -> None:
    """Submission and completion time at one size, stacked, as the mean for each source."""
    times = rows.pivot_table(values="value", index="source", columns="metric", sort=False)
    unit, factor = readable(rows["unit"].iloc[0], rows["value"].median())
    times = times.reindex(natural_order(times.index)) * factor
    title = (
        f"{rows['benchmark'].iloc[0]}: submission and completion, {size_label(rows['size_bytes'].iloc[0])}"
    )
    with figure(path, (min(14, max(7, len(times) * 0.3)), 4.2)) as drawn:
        axes, bottom = drawn.subplots(), pd.Series(0.0, times.index)
        for metric, heights in times.fillna(0).items():
            axes.bar(times.index, heights, bottom=bottom, label=str(metric))
            bottom = bottom + heights
        step = math.ceil(len(times) / 32)
        axes.set_xticks(
            range(0, len(times), step), times.index[::step], rotation=90 * (max(map(len, times.index)) > 3)
        )
        axes.set(xlabel="Source Node", ylabel=axis_label("mean time", unit))
        axes.grid(False, axis="x")
        drawn.legend(loc="outside lower center", ncols=2, frameon=False)
        drawn.suptitle(title, weight="bold", size=12)


def _lines(axes: Axes, points: pd.DataFrame, y: str, hue: str) -> bool:
    """Draw lines over a base-2 size axis, and say whether any of them stands for several pairs."""
    sizes = sorted(points["size_bytes"].unique())
    points = points.assign(x=points["size_bytes"].astype(float).clip(lower=_ZERO_BYTES))
    banded = any(part["x"].duplicated().any() for part in groups(points, hue, "metric"))
    few = points[hue].nunique() <= MOST_IN_LEGEND and points["metric"].nunique() <= MOST_IN_LEGEND
    legend = few and (hue != "metric" or points["metric"].nunique() > 1)
    seaborn.lineplot(
        points,
        x="x",
        y=y,
        hue=hue,
        style="metric",
        markers=True,
        markersize=5,
        estimator="median",
        errorbar=("pi", 100) if banded else None,
        legend=legend,
        ax=axes,
    )
    if legend:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
    axes.set_xscale("log", base=2)
    ticks = sizes[:: -math.ceil(len(sizes) / 9)]
    axes.set_xticks([size or _ZERO_BYTES for size in ticks], [size_label(size) for size in ticks], size=8.5)
    axes.minorticks_off()
    axes.set_xlabel("Message size")
    return banded
