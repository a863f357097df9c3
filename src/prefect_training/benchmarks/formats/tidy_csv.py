"""A CSV with a row for each value: ours, or one that a person keeps in a spreadsheet."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator

from prefect_training.benchmarks import spreadsheet
from prefect_training.benchmarks.document import Document, Reading
from prefect_training.benchmarks.table import COLUMNS, FORMAT_VERSION
from prefect_training.benchmarks.units import BYTES_PER_SECOND, SECONDS, spelled
from prefect_training.reporting.tables import original_text

NAME = "a CSV with a value column"

_ALIASES = {
    **dict.fromkeys(["src", "from", "sourcenode"], "source"),
    **dict.fromkeys(["dst", "dest", "to", "destinationnode"], "destination"),
    "bytes": "size_bytes",
    "units": "unit",
    "test": "benchmark",
    **{name.replace("_", ""): name for name in [*COLUMNS, "format_version"]},
}
_WITH_UNIT = re.compile(r"(?=.*[)\]]$)(.+?)\s*[(\[](.+)[)\]]")
_SIZE = re.compile(r"(?:message|msg)?size(?:in)?(?:([kmgt]i?b)|b|bytes)?")
_TITLE_ROWS = 50
_SUMMARY_ROWS = ("total", "grand total", "sum", "average", "mean")


def read(document: Document) -> Iterator[list[Reading]]:
    if not (found := _find_header(document.text)):
        return
    delimiter, header_line, header = found
    names = [_column(cell) for cell in header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        document.problems.append(f"has more than one {repeated[0]} column; keep one")
        return
    text = unicodedata.normalize("NFC", document.text)  # Else a name typed on a Mac is another name.
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        numbered = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        document.problems.append(f"line {reader.line_num}: {error}")
        return
    rows = {line: row for line, row in numbered if line > header_line and any(row) and row != header}
    values = _value_columns(header)
    size_unit = next((size[1] for cell in header if (size := _SIZE.fullmatch(_plain(cell)))), None)
    if rows and (units := _units_row(names, rows[min(rows)], values)) is not None:
        document.notes.append(f"line {min(rows)} is read as the columns' units")
        del rows[min(rows)]
        values = {i: (metric, unit or units.get(i, "")) for i, (metric, unit) in values.items()}
        size_unit = size_unit or next((unit for i, unit in units.items() if names[i] == "size_bytes"), None)
    numeric = [*values, *(position for position, name in enumerate(names) if name == "noise")]
    mark = spreadsheet.decimal_mark((r[i] for r in rows.values() for i in numeric if i < len(r)), delimiter)

    readings: list[Reading] = []
    runs: dict[str, int] = {}
    for line, row in rows.items():
        if row[0].startswith("#") and len(row) != len(header):
            continue
        if row[0].lower() in _SUMMARY_ROWS and not all(row):
            document.notes.append(f"line {line} is left out, as a summary of the others")
            continue
        cells = {name: original_text(cell) for name, cell in zip(names, row, strict=False) if cell}
        if cells.get("format_version", str(FORMAT_VERSION)) != str(FORMAT_VERSION):
            document.problems.append(f"has format {cells['format_version']}; upgrade prefect-training")
            return
        try:
            if len(row) <= max(values) or any(row[len(header) :]):
                raise ValueError(f"{len(row)} cells where the header has {len(header)}")
            if size_unit and cells.get("size_bytes", "")[-1:].isdecimal():
                cells["size_bytes"] = f"{spreadsheet.number(cells['size_bytes'], mark):.12f}{size_unit}"
            readings += [_reading(cells, row[i], *named, mark, runs) for i, named in values.items()]
        except ValueError as error:
            document.problems.append(f"line {line}: {error}")
    if not rows:
        document.problems.append("has a header and no rows")
    yield list(_repeats_numbered(readings))


def _find_header(text: str) -> tuple[str, int, list[str]] | None:
    for number, line in enumerate(re.split(r"\r\n?|\n", text, maxsplit=_TITLE_ROWS)[:_TITLE_ROWS], start=1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip() for cell in cells]
            if _value_columns(header) and {_column(cell) for cell in header} - {"", "value"}:
                return delimiter, number, header
    return None


def _column(heading: str) -> str:
    return "size_bytes" if _SIZE.fullmatch(_plain(heading)) else _ALIASES.get(_plain(heading), "")


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _value_columns(header: list[str]) -> dict[int, tuple[str, str]]:
    """The position, metric and unit of `value`, or else of each column like `Bandwidth (GB/s)`."""
    columns = {}
    for position, heading in enumerate(header):
        if _column(heading) == "value":
            return {position: ("value", "")}
        if (match := _WITH_UNIT.fullmatch(heading)) and spelled(match[2]) in SECONDS | BYTES_PER_SECOND:
            columns[position] = (match[1].lower(), match[2])
    return columns


def _units_row(names: list[str], row: list[str], values: Collection[int]) -> dict[int, str] | None:
    """The units by position, if the row holds only units, dashes and blanks and so measures nothing."""
    cells = {i: cell.strip("()[] ") for i, cell in enumerate(row[: len(names)]) if names[i] or i in values}
    units = {
        i: cell
        for i, cell in cells.items()
        if cell.strip(f"{spreadsheet.DASHES}:= ") and cell.lower() not in spreadsheet.MISSING
    }
    for i, unit in units.items():
        if names[i] == "size_bytes":
            known = bool(size := _SIZE.fullmatch(f"size{unit.lower()}"))
            units[i] = (size and size[1]) or ""
        else:
            has_place = i in values or names[i] in ("noise", "unit")
            known = has_place and (spelled(unit) in SECONDS | BYTES_PER_SECOND or unit.endswith(("/s", "%")))
        if not known:
            return None
    return units


def _reading(
    cells: dict[str, str], cell: str, metric: str, unit: str, mark: str | None, runs: dict[str, int]
) -> Reading:
    value, unit = (
        spreadsheet.number(cell, mark),
        spelled(unit or cells.get("unit", "")),
    )
    run = _end(cells.get("run")) or ""
    return Reading(
        benchmark=cells.get("benchmark", "results"),
        metric=cells.get("metric", metric) if metric == "value" else metric,
        unit=unit,
        value=value,
        noise=spreadsheet.number(cells.get("noise", ""), mark),
        size_bytes=spreadsheet.byte_count(cells.get("size_bytes", "")),
        source=_end(cells.get("source")),
        destination=_end(cells.get("destination")),
        source_kind=cells.get("source_kind"),
        destination_kind=cells.get("destination_kind"),
        run=int(run) if re.fullmatch(r"\d{1,18}", run) else runs.setdefault(run, len(runs) + 1),
        file=cells.get("file"),
    )


def _end(cell: str | None) -> str | None:
    """A node number may have been saved as `3.0`."""
    if cell is None or cell.lower() in spreadsheet.MISSING:
        return None
    return re.sub(r"^(\d+)[.,]0+$", r"\1", unicodedata.normalize("NFKC", cell) if cell.isdecimal() else cell)


def _repeats_numbered(readings: list[Reading]) -> Iterator[Reading]:
    """A row that measures the same thing again, under the same run number, belongs to the next run."""
    taken: dict[Reading, set[int]] = {}
    for reading in readings:
        runs = taken.setdefault(reading._replace(value=0, noise=0, run=None), set())
        run = reading.run if reading.run is not None and reading.run not in runs else max(runs) + 1
        runs.add(run)
        yield reading._replace(run=run)
