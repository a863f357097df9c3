"""The OSU micro-benchmarks: a title, a header that names each column's unit, and a row for each size."""

import re
from collections.abc import Iterator

from prefect_training.benchmarks.document import CELL, Document, Reading, printed
from prefect_training.benchmarks.units import spelled

NAME = "OSU"

_TITLE = re.compile(r"#\s*(OSU .*?)(?: Test)?(?: v[\d.]+\S*)?")
_HEADER = re.compile(r"#?\s*(?:Size|Avg Latency|Overall\().*(?:\([num]?s\)|/s\b).*")
_COLUMN = re.compile(r"\s*(?:(Size|Iterations|Validation|\w+/s)\b|([^()]+?)\s*\(([^()]*)\))")
_SETTING = re.compile(r"#\s*(?:Datatype: (\w+)|\[ (pairs: \d+) \]|Send Buffer on (\w+).* Buffer on (\w+))")
_RATES = {"MB/s": "bandwidth", "Messages/s": "message rate"}

# The benchmark's name, the header and the rows.
_Table = tuple[str, str, list[list[str]]]


def read(document: Document) -> Iterator[list[Reading]]:
    title = header = ""
    settings: dict[int | None, str] = {}
    tables: list[_Table] = []
    rows: list[list[str]] | None = None
    interrupted = False
    for line in document.lines:
        if match := _TITLE.fullmatch(line):
            title, settings, rows = match[1], {}, None
        elif match := _SETTING.match(line):
            settings[match.lastindex] = " to ".join(filter(None, match.groups()))
            # Some versions name the datatype below the header, and print no header for the next one.
            if rows is not None:
                rows = _begin(tables, title, settings, header, replacing=not rows)
        elif _HEADER.fullmatch(line) and (title or line.startswith("# Size")):
            header = line.lstrip("# ")
            rows = _begin(tables, title, settings, header, replacing=rows == [])
        elif rows is not None and all(CELL.fullmatch(c) or c in ("Pass", "Fail") for c in line.split()):
            # After a stray message the table goes on only if the row fits; else this is another tool's.
            if interrupted and rows and len(line.split()) != len(rows[-1]):
                rows = None
            else:
                rows.append(line.split())
            interrupted = False
        else:
            interrupted = True
    for name, header, rows in tables:
        if not rows:
            document.problems.append(f"{name} printed its header and no results")
        columns = _COLUMN.findall(header)
        yield [reading for row in rows for reading in _row(document, name, columns, row)]


def _begin(
    tables: list[_Table], title: str, settings: dict[int | None, str], header: str, replacing: bool
) -> list[list[str]]:
    """Start a table and return its rows. It replaces one whose heading turned out to have more lines."""
    if replacing:
        tables.pop()
    name = (title or "OSU") + (f" ({', '.join(settings.values())})" if settings else "")
    tables.append((name, header, []))
    return tables[-1][2]


def across_versions(benchmark: str, metric: str) -> tuple[str, str]:
    """One name for a series. Later versions name the default datatype, and call latency "Avg Latency"."""
    if not benchmark.startswith(NAME):
        return benchmark, metric
    return _without("MPI_CHAR", benchmark), metric.removeprefix("avg ")


def without_buffers(benchmark: str, metric: str) -> tuple[str, str]:
    """Later versions on GPUs no longer say where the buffers are."""
    return _without(r"\w+ to \w+", benchmark) if benchmark.startswith(NAME) else benchmark, metric


def _without(setting: str, benchmark: str) -> str:
    return re.sub(rf" \({setting}\)|, {setting}\b|(?<=\(){setting}, ", "", benchmark)


def _row(
    document: Document, name: str, columns: list[tuple[str, str, str]], row: list[str]
) -> Iterator[Reading]:
    sized = bool(columns) and columns[0][0] == "Size"
    if len(row) != len(columns) or (sized and not row[0].isdecimal()):
        document.problems.append(f"the {name} row {' '.join(row)!r} does not have {len(columns)} columns")
        return
    if "Fail" in row:
        document.problems.append(f"{name} failed its validation in the row {' '.join(row)!r}")
    for (word, metric, unit), cell in zip(columns, row, strict=True):
        if word.endswith("/s"):
            metric, unit = _RATES.get(word, "rate"), word
        if metric:
            yield Reading(name, metric.lower(), spelled(unit), *printed(cell), int(row[0]) if sized else None)
