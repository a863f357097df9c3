"""Turns files and folders of results into the tidy table."""

import math
import os
import pkgutil
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module

import pandas as pd

from prefect_training.benchmarks import copy_throughput, formats
from prefect_training.benchmarks.document import Document, Reading
from prefect_training.benchmarks.table import NODE, natural_order, tidy
from prefect_training.benchmarks.units import SECONDS
from prefect_training.errors import InvalidInput

Location = str | os.PathLike[str]

TABLE_FILE, CHANGES_FILE, VERDICT_FILE = "benchmarks.csv", "changes.csv", "verdict.json"
LARGEST_FILE = 2**29

_FORMATS = [import_module(m.name) for m in pkgutil.iter_modules(formats.__path__, f"{formats.__name__}.")]
_KNOWN = ", ".join(["copy-n0ton4-1gib-4e.json files", *(module.NAME for module in _FORMATS)])
# A minimum, or a part like OSU's "compute", can round to zero.
_WHOLE_TIME = re.compile(r"(?i)(?!min).*(latency|time|overall|value)")
_NEVER_RESULTS = (".png", ".svg", ".jpg", ".pdf", ".html", ".py", ".sh", ".sbatch")


class BenchmarkWarning(UserWarning):
    """Part of the results could not be used."""


def read(
    path: Location | Iterable[Location],
    *,
    batch_size: int = 8,
    breakdown: bool = False,
    node_names: Sequence[str] = (),
    strict: bool = False,
) -> pd.DataFrame:
    """Read result files, or folders of them, into one table. Each file's format is known by its content.

    Whatever cannot be used is named in a `BenchmarkWarning` and in `table.attrs["problems"]`.

    Args:
        path: A file, a folder, or several of either.
        batch_size: Elements per iteration in the copy format.
        breakdown: Also give the copy format's submission, completion and combined times.
        node_names: The names of nodes 0, 1, 2 and so on, where the files only number them.
        strict: Raise `InvalidInput` in place of the warning.
    """
    table = load(path, batch_size=batch_size, breakdown=breakdown, node_names=node_names, strict=strict)
    if table.attrs["problems"]:
        warnings.warn(listed(table.attrs["problems"]), BenchmarkWarning, stacklevel=2)
    return table


def load(
    path: Location | Iterable[Location],
    *,
    batch_size: int = 8,
    breakdown: bool = False,
    node_names: Sequence[str] = (),
    strict: bool = False,
) -> pd.DataFrame:
    """`read` without the warning, for callers that show the problems themselves."""
    if batch_size < 1:
        raise InvalidInput(f"The batch size must be at least 1, not {batch_size}.")
    roots = [os.path.expanduser(root) for root in ([path] if isinstance(path, str | os.PathLike) else path)]
    readings: list[Reading] = []
    problems: list[str] = []
    notes: list[str] = []
    for file in dict.fromkeys(file for root in roots for file in _files(root, problems)):
        document = Document(file, b"")
        readings += _read_file(document, batch_size, breakdown)
        problems += (f"{file}: {problem}" for problem in document.problems)
        notes += (f"{file}: {note}" for note in document.notes)

    if all(math.isnan(reading.value) for reading in readings):
        reasons = listed(problems + notes) or "There are no files to read."
        place = ", ".join(roots) or "an empty list of paths"
        raise InvalidInput(f"No benchmark results in {place}.\n{reasons}\nThese can be read: {_KNOWN}.")
    if strict and problems:
        raise InvalidInput(f"Some results cannot be used. Repair or remove them.\n{listed(problems)}")
    table = _named(tidy(pd.DataFrame(readings)), node_names)
    table.attrs = {"problems": problems, "notes": notes}
    return table


def listed(lines: Sequence[str], most: int = 20) -> str:
    return "\n".join([*lines[:most], *([f"... and {len(lines) - most} more"] if len(lines) > most else [])])


def _files(root: str, problems: list[str]) -> list[str]:
    if not os.path.exists(root):
        raise InvalidInput(f"There is no file or folder {root}. Give the path of benchmark results.")
    if not os.path.isdir(root):
        return [os.path.normpath(root)]
    files, reported = [], []
    for folder, folders, names in os.walk(os.path.normpath(root), onerror=lambda e: problems.append(str(e))):
        folders[:] = natural_order(name for name in folders if not name.startswith((".", "__MACOSX")))
        # A report written among its own inputs must not count them twice the next time.
        ours = (TABLE_FILE, CHANGES_FILE, VERDICT_FILE) if {TABLE_FILE, VERDICT_FILE} <= set(names) else ()
        if ours:
            reported.append(os.path.join(folder, TABLE_FILE))
            folders[:] = [name for name in folders if not name.startswith("measured-")]
        files += [
            f"{folder}/{name}".removeprefix("./")
            for name in sorted(names)
            if not (name.startswith(".") or name.lower().endswith(_NEVER_RESULTS) or name in ours)
        ]
    return files or reported


def _read_file(document: Document, batch_size: int, breakdown: bool) -> list[Reading]:
    try:
        with open(document.path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > LARGEST_FILE:
                document.problems.append("is too large to be a benchmark's output")
                return []
            document.content = file.read()
    except OSError as error:
        document.problems.append(f"cannot be read ({error.strerror})")
        return []
    if (copies := copy_throughput.read(document, batch_size, breakdown)) is not None:
        return copies
    readings = list(_numbered_by_run(document))
    if not (readings or document.problems or document.notes):
        document.problems.append("is in no known format" if document.content.strip() else "is empty")
    return readings


def _numbered_by_run(document: Document) -> Iterator[Reading]:
    runs: Counter[tuple[str, str]] = Counter()
    for table in (table for module in _FORMATS for table in module.read(document)):
        runs.update({(reading.benchmark, reading.metric) for reading in table})
        for reading in table:
            if reading.value == 0 and reading.unit in SECONDS and _WHOLE_TIME.match(reading.metric):
                ends = f" from {reading.source} to {reading.destination}" if reading.source else ""
                document.problems.append(f"{reading.benchmark} has a {reading.metric} of zero{ends}")
                reading = reading._replace(value=math.nan)
            run = runs[reading.benchmark, reading.metric] if reading.run is None else reading.run
            yield reading._replace(run=run, file=reading.file or document.path)


def _named(table: pd.DataFrame, node_names: Sequence[str]) -> pd.DataFrame:
    names = {str(number): name for number, name in enumerate(node_names)}
    if len(set(node_names)) < len(names):
        raise InvalidInput("node_names holds a name twice. Give each node its own.")
    for end in ("source", "destination") if names else ():
        nodes = table.loc[table[f"{end}_kind"] == NODE, end]
        if unnamed := natural_order(node for node in nodes if node.isdecimal() and node not in names):
            raise InvalidInput(
                f"There is a node {unnamed[-1]} but only {len(names)} node names. Add its name."
            )
        table.loc[nodes.index, end] = [names.get(node, node) for node in nodes]
    return table
