"""The tidy table that every reader gives: one row for each value."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from prefect_training.benchmarks.units import direction, size_label
from prefect_training.errors import InvalidInput
from prefect_training.reporting.tables import write_csv

FORMAT_VERSION = 1
NODE = "Node"
COLUMNS = {
    "benchmark": "str",
    "metric": "str",
    "unit": "str",
    "source": "object",
    "destination": "object",
    "size_bytes": "Int64",
    "run": "int64",
    "value": "float64",
    "file": "str",
    "noise": "float64",
    "source_kind": "str",
    "destination_kind": "str",
}
_DEFAULTS = {"run": 1, "file": "", "source_kind": NODE, "destination_kind": NODE, "unit": ""}


def tidy(frame: pd.DataFrame) -> pd.DataFrame:
    """Give a table, perhaps one that the user built or filtered, every column with its usual type."""
    if lacking := [name for name in ("benchmark", "metric", "value") if name not in frame]:
        raise InvalidInput(f"The table has no {' or '.join(lacking)} column. Load it with benchmarks.read.")
    table = frame.reindex(columns=list(COLUMNS)).reset_index(drop=True)
    table.attrs = {}
    for name, default in _DEFAULTS.items():
        if table[name].hasnans:
            table[name] = table[name].astype(object).where(table[name].notna(), default)
    for end in ("source", "destination"):
        table[end] = table[end].map({label: _label(label) for label in table[end].dropna().unique()})
        table[f"{end}_kind"] = table[f"{end}_kind"].where(table[end].notna(), "")
    return table.astype(COLUMNS)


def _label(end: object) -> str:
    return str(int(end)) if isinstance(end, float) and end.is_integer() else str(end)


def save(table: pd.DataFrame, path: Path) -> Path:
    return write_csv(table.assign(format_version=FORMAT_VERSION), path)


def natural_order(labels: Iterable[str]) -> list[str]:
    """Sort `n2` before `n10`."""
    return sorted(
        set(labels),
        key=lambda text: ([int(p) if p.isdecimal() else p for p in re.split(r"(\d+)", text)], text),
    )


def groups(frame: pd.DataFrame, *columns: str) -> Iterator[pd.DataFrame]:
    """The rows that agree in `columns`, in order of appearance. Missing values agree with each other."""
    return (rows for _, rows in frame.groupby(list(columns), dropna=False, sort=False))


def separate_runs(rows: pd.DataFrame, *place: str) -> Iterator[tuple[str, pd.DataFrame]]:
    """Split rows no further than it takes to have one value in each `place`, and name the parts."""
    if not rows.duplicated(list(place)).any():
        yield "", rows
        return
    names = {file: Path(file) for file in rows["file"].unique()}
    run = "run " + rows["run"].astype(str)
    for depth in (slice(0, 0), slice(-2, -1), slice(-1, None), slice(-2, None), slice(None)):
        origin = rows["file"].map({file: str(Path(*path.parts[depth])) for file, path in names.items()})
        if not rows.assign(origin=origin).duplicated([*place, "origin", "run"]).any():
            break
    if origin.nunique() == 1:
        origin = run
    elif run.nunique() > 1:
        origin = origin + ", " + run
    for name, part in rows.groupby(origin, sort=False):
        yield str(name), part


@dataclass(frozen=True, eq=False)
class Matrix:
    """One metric at one size, from every source to every destination."""

    rows: pd.DataFrame
    run_name: str = ""

    def __getitem__(self, column: str) -> Any:
        """What all rows have in `column`."""
        return self.rows[column].iloc[0]

    @property
    def among_peers(self) -> bool:
        """Whether both ends are of one kind, so that 0 to 0 is a copy to itself."""
        return bool(self["source_kind"] == self["destination_kind"])

    @property
    def direction(self) -> int:
        return direction(self["unit"], self["metric"])

    @property
    def title(self) -> str:
        size = "" if pd.isna(self["size_bytes"]) else size_label(int(self["size_bytes"]))
        return f"{self['benchmark']}: " + ", ".join(filter(None, [self["metric"], size, self.run_name]))

    def grid(self, column: str = "value") -> pd.DataFrame:
        sources, destinations = set(self.rows["source"].dropna()), set(self.rows["destination"].dropna())
        if self.among_peers:
            sources = destinations = sources | destinations
        cells = self.rows.groupby(["source", "destination"])[column].median().astype(float).unstack()
        return cells.reindex(index=natural_order(sources), columns=natural_order(destinations))


def matrices(table: pd.DataFrame, *, runs_apart: bool = True) -> Iterator[Matrix]:
    """Every matrix of more than one cell. Sizes, variants and units are never mixed."""
    links = table.dropna(subset=["source", "destination"])
    for rows in groups(links, "benchmark", "metric", "unit", "size_bytes", "source_kind", "destination_kind"):
        for name, part in separate_runs(rows, "source", "destination") if runs_apart else [("", rows)]:
            if len(part.drop_duplicates(["source", "destination"])) > 1 and part["value"].notna().any():
                yield Matrix(part, name)
