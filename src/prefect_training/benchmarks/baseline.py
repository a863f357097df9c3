"""Compares a run with a baseline, value by value."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from prefect_training.benchmarks.formats.osu import across_versions, without_buffers
from prefect_training.benchmarks.noise import deviations, spread
from prefect_training.benchmarks.peers import can_judge, find_slow
from prefect_training.benchmarks.table import Matrix, groups
from prefect_training.benchmarks.units import conversion, direction

KEY = ["benchmark", "metric", "source", "destination", "size_bytes", "source_kind", "destination_kind"]
REGRESSED, IMPROVED, STEADY, MISSING = "regressed", "improved", "steady", "missing"
FEWEST_LINKS, FEWEST_SIZES = 5, 10


def changes(
    table: pd.DataFrame, baseline: pd.DataFrame, threshold: float, earlier: Sequence[pd.DataFrame] = ()
) -> pd.DataFrame:
    """A row for each value of the baseline, with `value`, `baseline`, `change` and `status`.

    `change` is a share of the baseline. `earlier` runs show how much each value moves from run to run.
    """
    baseline, *earlier = (_named_as_in(table, old) for old in (baseline, *earlier))
    now, before = _summarised(table), _summarised(baseline)
    both = before.merge(now, on=KEY, how="left", suffixes=("_before", ""))
    both["unit"] = both["unit"].fillna(both["unit_before"])
    scale = np.array([conversion(*pair) for pair in zip(both["unit_before"], both["unit"], strict=True)])
    both["baseline"] = both["value_before"] * scale
    both["noise"] = np.hypot(both["noise"], both["noise_before"] * scale)
    if len(earlier) >= 3:
        usual = both[[*KEY, "unit"]].merge(_run_to_run(earlier), on=[*KEY, "unit"], how="left")["noise"]
        both["noise"] = np.fmax(both["noise"], usual)
    both = both[both["baseline"] > 0].reset_index(drop=True)
    both["change"] = both["value"] / both["baseline"] - 1
    both["status"] = STEADY
    for series in groups(both, "benchmark", "metric", "unit"):
        is_matrix = series["source"].nunique() > 1 or series["destination"].nunique() > 1
        # The links of one size are alike, and so are the sizes of one sweep.
        for alike in groups(series, "size_bytes") if is_matrix else [series]:
            both.loc[alike.index, "status"] = _statuses(alike, threshold, len(both))
    return both[[*KEY[:5], "unit", "baseline", "value", "change", "noise", "status", *KEY[5:]]]


def _named_as_in(table: pd.DataFrame, old: pd.DataFrame) -> pd.DataFrame:
    """Give the series that another version of a tool measured the names that they have in `table`."""
    series = ["benchmark", "metric"]
    now, before = (set(t[series].drop_duplicates().itertuples(index=False, name=None)) for t in (table, old))
    names = {across_versions(*pair): pair for pair in sorted(now - before)}
    gone = {across_versions(*pair) for pair in before - now}
    # A series that does not name its buffers goes with one that does, if there is no other like either.
    for new in names.keys() - gone:
        bare = without_buffers(*new)
        alike = [pair for pair in (*names, *gone) if without_buffers(*pair) == bare]
        if len(alike) == 2 and alike[1] in gone and bare in alike:
            names[alike[1]] = names[new]
    old = old.copy()
    for benchmark, metric in before - now:
        if name := names.get(across_versions(benchmark, metric)):
            old.loc[(old["benchmark"] == benchmark) & (old["metric"] == metric), series] = name
    return old


def _summarised(table: pd.DataFrame) -> pd.DataFrame:
    """One row for each thing measured. Repeated runs give their median, and their scatter as noise."""
    repeats = table.dropna(subset="value").groupby([*KEY, "unit"], dropna=False, sort=False)
    rows = repeats.agg(value=("value", "median"), noise=("noise", "median"), scatter=("value", "sem"))
    rows["noise"] = np.nan_to_num(np.fmax(rows["noise"], rows.pop("scatter")))
    return rows.reset_index().astype({"source": object, "destination": object})


def _run_to_run(earlier: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """The usual step from one run to the next. Being a median, it ignores one bad night."""
    runs = pd.concat([_summarised(table) for table in earlier], ignore_index=True)
    runs["noise"] = 1.48 * runs.groupby([*KEY, "unit"], dropna=False)["value"].diff().abs()
    steps = runs.groupby([*KEY, "unit"], dropna=False)["noise"].agg(["median", "count"])
    noise = steps["median"].where(steps["count"] >= 3).rename("noise").reset_index()
    return noise.astype({"source": object, "destination": object})


def _statuses(alike: pd.DataFrame, threshold: float, comparisons: int) -> np.ndarray:
    change = alike["change"].to_numpy()
    beyond_own_noise = (alike["value"] - alike["baseline"]).abs() > deviations(comparisons) * alike["noise"]
    real = beyond_own_noise & (
        _beyond_scatter(alike, threshold, comparisons) | _singled_out(alike, threshold)
    )
    gain = change * direction(alike["unit"].iloc[0], alike["metric"].iloc[0])
    conditions = [np.isnan(change), real & (gain < -threshold), real & (gain > threshold)]
    return np.select(conditions, [MISSING, REGRESSED, IMPROVED], STEADY)


def _beyond_scatter(alike: pd.DataFrame, threshold: float, comparisons: int) -> np.ndarray:
    """How differently like values moved is noise too, unless they all moved together."""
    moved = np.log(np.maximum(1 + alike["change"].to_numpy(), 1e-3))
    known = moved[np.isfinite(moved)]
    is_sweep = alike["size_bytes"].nunique() > 1
    if len(known) < (FEWEST_SIZES if is_sweep else FEWEST_LINKS):
        return np.ones(len(moved), dtype=bool)
    if is_sweep:  # A real change often grows with the size, so only neighbours are alike.
        scatter = 1.05 * float(np.median(np.abs(np.diff(known))))
    elif len(known) <= 20 and can_judge(Matrix(alike)):  # Outliers are left to `_singled_out`.
        scatter = float(np.std(known, ddof=1))
    else:
        scatter = spread(known)
    margin = scatter * deviations(comparisons, len(known) * 2 // 3)
    together = float(np.median(known))
    shifted = abs(math.expm1(together)) > threshold and abs(together) > 1.25 * margin / math.sqrt(len(known))
    return np.asarray((np.abs(moved) > margin) | (shifted & (moved * together > 0)))


def _singled_out(alike: pd.DataFrame, threshold: float) -> np.ndarray:
    """A node's links that all fell together are evidence, even where each alone could be chance."""
    ratios = Matrix(alike.assign(value=1 + alike["change"], noise=np.nan))
    found = np.zeros(len(alike), dtype=bool)
    for slow in find_slow(ratios, threshold) if can_judge(ratios) else ():
        sends, receives = (
            alike["source"] == slow.name,
            alike["destination"] == (slow.destination or slow.name),
        )
        found |= (sends & receives if slow.destination else sends | receives).to_numpy()
    return found
