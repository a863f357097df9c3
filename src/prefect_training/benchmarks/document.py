"""What a format's reader is given, and what it gives back."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
CELL = re.compile(rf"{NUMBER}|(?i:n/a|-?nan|-?inf)|-")

_TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|\(B)")
_DATE = r"(?:\d{4}-\d\d-\d\d[T ]|[A-Z][a-z]{2} [ \d]\d )?"
_TIME = rf"(?:\[?{_DATE}\d\d:\d\d:\d\d[.,\d]*(?:Z|[+-]\d\d:?\d\d)?\]?:? ?)?"
# Open MPI's `[1,0]<stdout>:`, Intel MPI's `[0] `, torchrun's `[rank0]:`, srun's `0: `, pdsh's `elm07: `.
_PREFIX = re.compile(rf"{_TIME}(?:(\[[^\]\s]+\])+(?:<std\w+>)?:?|\s*([\w.-]+):(?=\s))?\s?{_TIME}")


class Reading(NamedTuple):
    """One value, in the unit that the tool printed. `noise` is its standard error, in the same unit."""

    benchmark: str
    metric: str
    unit: str
    value: float
    noise: float = math.nan
    size_bytes: int | None = None
    source: str | None = None
    destination: str | None = None
    source_kind: str | None = None
    destination_kind: str | None = None
    run: int | None = None
    file: str | None = None


@dataclass
class Document:
    """One file. A reader adds to `problems` what it had to leave out, and to `notes` what is harmless."""

    path: str
    content: bytes
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @cached_property
    def text(self) -> str:
        try:
            text = self.content.decode(json.detect_encoding(self.content))
        except UnicodeDecodeError:
            text = self.content.decode("cp1252", errors="replace")
        return _TERMINAL_CODES.sub("", text).replace("\ufeff", "")

    @cached_property
    def lines(self) -> list[str]:
        """The lines that say something, without launchers' prefixes, and each process's lines together."""
        by_process = defaultdict(list)
        for line in self.text.replace("\xa0", " ").splitlines():
            prefix = _PREFIX.match(line)
            assert prefix  # Every part of it is optional.
            if rest := line[prefix.end() :].strip():
                by_process[prefix[1] or prefix[2]].append(rest)
        return [line for lines in by_process.values() for line in lines]

    def matrix(self, header: int, columns: list[str], title: str) -> Iterator[tuple[str, str, str]]:
        """The row, column and text of each cell in the rows that follow line number `header`."""
        rows = 0
        for line in self.lines[header + 1 :]:
            row, *cells = line.split()
            if not row.isdecimal():
                break
            rows += 1
            if len(cells) == len(columns) and all(map(CELL.fullmatch, cells)):
                yield from ((row, column, cell) for column, cell in zip(columns, cells, strict=True))
            else:
                self.problems.append(f"row {row} of {title} does not have {len(columns)} numbers: {line!r}")
        if not rows:
            self.problems.append(f"{title} has no rows")


def printed(cell: str) -> tuple[float, float]:
    """A printed number and the noise that rounding gave it: 0.01 may stand for 0.005. N/A is NaN."""
    if not re.fullmatch(NUMBER, cell) or not math.isfinite(value := float(cell)):
        return math.nan, math.nan
    return value, 0.0 if "e" in cell.lower() else 0.3 * 10.0 ** -len(cell.partition(".")[2])
