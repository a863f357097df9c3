"""The values of a metric, from the CSV, JSON or JSON Lines files that a script keeps.

Runs inside jobs, on Python 3.9's standard library.
"""

from __future__ import annotations

import csv
import glob
import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any

from prefect_training.training.numbers import VALUE, number_in

# The date of every file in a snapshot. Zip, which pip builds packages with, cannot hold one before 1980.
SNAPSHOT_TIME = 946684800
_LARGEST_FILE = 256 << 20
_LISTED = 30
_NEXT_DOCUMENT = re.compile(r"^[{\[]", re.MULTILINE)

# Every number as it was written, by the name of its column or its dotted path.
Columns = dict[str, list[str]]


class _Json:
    """One document, or one a line. One that is half written is passed over."""

    def fits(self, text: str) -> bool:
        return text.lstrip().startswith(("{", "["))

    def cells(self, text: str, finished: bool) -> Iterator[tuple[str, str]]:
        documents = _documents(text.lstrip())
        return (leaf for document in documents for leaf in _leaves(document, "") if number_in(leaf[1]))


class _Table:
    """Rows under a header, or bare numbers such as from `echo 0.5 >> score.txt`."""

    def fits(self, text: str) -> bool:
        return True

    def cells(self, text: str, finished: bool) -> Iterator[tuple[str, str]]:
        return _csv_cells(text if finished else text[: text.rfind("\n") + 1])


# The first that fits a file reads it.
_FORMATS = (_Json(), _Table())


def columns_in(text: str, *, finished: bool) -> Columns:
    """Until the writer has `finished`, a last line without its end may be half a row."""
    columns: Columns = {}
    text = _without_comments(text)
    for name, cell in next(kind for kind in _FORMATS if kind.fits(text)).cells(text, finished):
        columns.setdefault(name, []).extend(filter(None, [number_in(cell)]))
    return columns


def _without_comments(text: str) -> str:
    """A comment right above the numbers is their header, as `numpy.savetxt` writes it."""
    comments = list(takewhile(lambda line: line.startswith("#"), io.StringIO(text)))
    rest = text[sum(map(len, comments)) :]
    if not comments or rest.startswith(("{", "[")) or re.fullmatch(VALUE, row := rest.partition("\n")[0]):
        return rest
    return comments[-1].lstrip("# ") + rest if any(map(number_in, re.split("[,;\t]", row))) else rest


def _csv_cells(text: str) -> Iterator[tuple[str, str]]:
    if all(re.fullmatch(VALUE, line.strip()) for line in text.splitlines() if line.strip()):
        yield from (("", number) for number in text.split())
        return
    first, _, rest = text.lstrip().partition("\n")
    delimiter = max(",;\t", key=first.count)
    if delimiter not in first and re.match(r"\S+ +[-+]?\d", rest):
        delimiter = " "
    rows = [row for row in csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True) if row]
    if rows[1:] and not text.endswith("\n") and len(rows[-1]) < len(rows[0]):
        rows.pop()
    header = [name.strip() for name in rows[0]] if rows else []
    for row in rows:
        yield from zip(header, (cell.strip() if row is not rows[0] else "" for cell in row))


def _documents(text: str) -> Iterator[Any]:
    decoder, position = json.JSONDecoder(), 0
    while start := _NEXT_DOCUMENT.search(text, position):
        # An error's line number is counted from the start, so each line is first tried by itself.
        end = text.find("\n", start.start()) + 1 or len(text)
        for stop in (end, len(text)) if position == 0 else (end,):
            with suppress(ValueError):
                document, length = decoder.raw_decode(text[start.start() : stop])
                yield document
                end = start.start() + length
                break
        position = end


def _leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and all(map(str.isdecimal, value)):
        # Keys that count epochs are a list by other means.
        value = [value[key] for key in sorted(value, key=int)]
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for item in value:
            if isinstance(item, list):
                # A row such as [step, value] has a column for each place.
                for place, cell in enumerate(item):
                    yield from _leaves(cell, f"{path}.{place}" if path else str(place))
            else:
                yield from _leaves(item, path)
    else:
        yield path, str(value)


def matching(columns: Columns, wanted: str) -> list[str]:
    """The columns that a name can mean: itself in any case, a dotted path's end, or a file's bare numbers."""
    folded = wanted.casefold()
    return (
        [name for name in columns if name == wanted]
        or [name for name in columns if name.casefold() == folded]
        or [name for name in columns if name.casefold().endswith(f".{folded}")]
        or [""] * (list(columns) == [""])
    )


class MetricFile:
    """Follows one column through the files that match a pattern, as they grow, are rewritten or appear."""

    def __init__(self, pattern: str, column: str) -> None:
        self._pattern = pattern
        self._column = column
        self._versions: dict[str, tuple[int, int, bool]] = {}
        self._read: dict[str, list[str]] = {}
        self._latest: list[str] = []
        self._fault = ""

    def new_values(self, *, finished: bool) -> list[float]:
        new: list[str] = []
        for path in self._changed(finished):
            # A checkpoint's file repeats the one before it, and a rewritten file repeats itself.
            numbers, before = self._numbers(path, finished), self._read.get(path, self._latest)
            if numbers != before[: len(numbers)]:
                new += numbers[len(before) :] if numbers[: len(before)] == before else numbers
                self._latest = before = numbers
            if numbers:
                self._read[path] = before
        return list(map(float, new))

    def why_nothing(self) -> str:
        if self._fault:
            return self._fault
        folder = os.path.dirname(re.split(r"\*|\?", self._pattern)[0])
        others = [
            os.path.relpath(path, folder or ".")
            for path in sorted(glob.glob(os.path.join(folder, "**", "*"), recursive=True))
            if path.endswith((".csv", ".tsv", ".json", ".jsonl", ".txt", ".log"))
        ]
        return f"No file matches {self._pattern}. Beside it: {', '.join(others[:_LISTED]) or 'none to read'}."

    def _changed(self, finished: bool) -> list[str]:
        versions = {}
        for path in glob.glob(self._pattern, recursive=True):
            # Old checkpoints are deleted as new ones come.
            with suppress(OSError):
                status = os.stat(path)
                if os.path.isfile(path) and status.st_mtime != SNAPSHOT_TIME:
                    versions[path] = (status.st_mtime_ns, status.st_size, finished)
        changed = [path for path, version in versions.items() if self._versions.get(path) != version]
        self._versions = versions
        return sorted(changed, key=lambda path: (versions[path][0], len(path), path))

    def _numbers(self, path: str, finished: bool) -> list[str]:
        try:
            if os.path.getsize(path) > _LARGEST_FILE:
                raise OSError(f"it is larger than {_LARGEST_FILE >> 20} MiB")
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                columns = columns_in(file.read(), finished=finished)
        except (OSError, csv.Error, RecursionError) as error:
            self._fault = f"{path} cannot be read: {error}."
            return []
        names = matching(columns, self._column)
        if len(names) > 1:
            self._fault = f"In {path}, {self._column} could be {' or '.join(names)}: set column to one."
        else:
            listed = ", ".join([name for name in columns if name and columns[name]][:_LISTED]) or "nothing"
            self._fault = f"{path} has no number under {self._column}, but has under {listed}."
        # As floats, so that 0.50 repeats 0.5 and one NaN another.
        return [repr(float(number)) for number in columns[names[0]]] if len(names) == 1 else []
