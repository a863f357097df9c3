"""nccl-tests and rccl-tests: one row for each size, with out-of-place and in-place columns."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from prefect_training.benchmarks.document import CELL, Document, Reading, printed

NAME = "nccl-tests"

_HEADER = re.compile(r"#?\s*(?:size\s+count|bytes\s+N)\s.*\bbusbw\b")
_COLLECTIVE = re.compile(r"\b([a-z_]+)_perf(?:_mpi)?\b")
_RANK = re.compile(r"#\s*Rank\s+(\d+)\s.*\bPid\b")
_ROW = re.compile(r"(\d+)\s+\d+\s+([a-z]\w*)(?:\s+(sum|prod|min|max|avg|mulsum|none))?(.*)")
_DEBUG = re.compile(r"[A-Za-z][\w.-]*:\d+:\d+ \[\d+\] .*")
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[ T][\d:.]+$")
_ROOT = re.compile(r"-1|\d{1,4}")  # A time below 10,000 has decimals.
_TUNING = ("algo", "proto", "nchannels")
_METRICS = {"time": "time", "cputime": "CPU time", "algbw": "algorithm bandwidth", "busbw": "bus bandwidth"}


def read(document: Document) -> Iterator[list[Reading]]:
    lines = document.lines
    headers = [number for number, line in enumerate(lines) if _HEADER.match(line)]
    for start, header, end in zip([0, *headers], headers, [*headers[1:], len(lines)], strict=False):
        banner = lines[start:header]
        named = [
            match[1] for line in banner if "concluded" not in line and (match := _COLLECTIVE.search(line))
        ]
        ranks = {match[1] for line in banner if (match := _RANK.match(line))}
        name = f"nccl {named[-1]}" if named else "nccl"
        yield from _cycles(_table(document, name, f"{len(ranks)} ranks" if ranks else "", lines[header:end]))


def _cycles(readings: Iterator[Reading]) -> Iterable[list[Reading]]:
    """With `--run_cycles`, the sizes come again under the same header."""
    seen: Counter[object] = Counter()
    cycles = defaultdict(list)
    for reading in readings:
        seen[key := (reading.benchmark, reading.metric, reading.size_bytes)] += 1
        cycles[seen[key]].append(reading)
    return cycles.values()


def _table(document: Document, name: str, ranks: str, lines: list[str]) -> Iterator[Reading]:
    header = lines[0].split()
    first = next(position for position, word in enumerate(header) if word in _METRICS)
    columns = [word for word in header[first:] if word not in ("timestamp", *_TUNING)]
    usual = "ms" if "N" in header else "us"  # The oldest header has no line of units.
    time_unit = next((m[1] for line in lines[1:3] if (m := re.search(r"\(([num]?s)\)", line))), usual)
    rows = [row for line in _rejoined(lines[1:]) if (row := _ROW.fullmatch(line))]
    if not rows:
        document.problems.append(f"{name} printed its header and no results")
    if any(re.search(r"Out of bounds values\s*:.*FAILED", line) for line in lines):
        document.problems.append(f"{name} failed its own check of the results (out of bounds values)")
    for row in rows:
        size, cells = int(row[1]), _TIMESTAMP.sub("", row[4]).split()
        if "algo" in header:
            cells = cells[: -len(_TUNING)]
        if "root" in header and cells and (_ROOT.fullmatch(cells[0]) or len(cells) > len(columns)):
            cells = cells[1:]
        if len(cells) != len(columns) or not all(map(CELL.fullmatch, cells)):
            document.problems.append(f"the {name} row for {size} bytes is incomplete")
            continue
        if size == 0:  # Too few bytes to share among the ranks: nothing was sent.
            continue
        details = [row[2], row[3] if row[3] != "none" else "", ranks]
        benchmark = f"{name} ({', '.join(filter(None, details))})"
        for position, (column, cell) in enumerate(zip(columns, cells, strict=True)):
            place = "in-place" if column in columns[:position] else "out-of-place"
            if column in _METRICS:
                unit = "GB/s" if column.endswith("bw") else time_unit
                yield Reading(benchmark, f"{_METRICS[column]} {place}", unit, *printed(cell), size)
            elif column == "#wrong" and printed(cell)[0] > 0:
                document.problems.append(f"{name} got {cell} wrong values at {size} bytes, {place}")


def _rejoined(lines: list[str]) -> Iterator[str]:
    """NCCL's debug messages land in the middle of rows, which are printed piece by piece."""
    pending = ""
    for line in lines:
        piece, interrupted = _DEBUG.subn("", line)
        if pending and piece and not CELL.fullmatch(piece.split()[0]):
            continue
        if pending and _ROW.fullmatch(piece):
            yield pending
            pending = ""
        pending = f"{pending} {piece}".strip()
        if not (interrupted and _ROW.fullmatch(pending)):
            yield pending
            pending = ""
    yield pending
