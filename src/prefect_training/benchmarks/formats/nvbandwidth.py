"""nvbandwidth, as text or with `--json`: a matrix for each test, whose title says which way data flows."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from prefect_training.benchmarks.document import Document, Reading, printed
from prefect_training.benchmarks.units import spelled

NAME = "nvbandwidth"

_TITLE = re.compile(r".*\(column\).*\(([^()]+)\)")
_RUNNING = re.compile(r"(?i)Running (\w+_\w+)\.?")
_Cells = Iterable[tuple[str, str, str]]


def read(document: Document) -> Iterator[list[Reading]]:
    yield from _from_text(document)
    text = "\n".join(document.lines)
    for start in re.finditer(r'\{\s*"nvbandwidth"\s*:', text):
        try:
            report = json.JSONDecoder().raw_decode(text, start.start())[0]["nvbandwidth"]
            yield from _from_json(document, report)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            document.problems.append(f"its nvbandwidth JSON is corrupt ({error})")


def _from_text(document: Document) -> Iterator[list[Reading]]:
    lines, test, started, finished = document.lines, "", [], set()
    for number, line in enumerate(lines):
        if running := _RUNNING.fullmatch(line):
            started.append(test := running[1])
        elif _TITLE.fullmatch(line) and number + 1 < len(lines):
            finished.add(test)
            name = test or line.rpartition(" (")[0]
            yield _readings(name, line, document.matrix(number + 1, lines[number + 1].split(), name))
    if finished or "nvbandwidth Version" in document.text:
        document.problems += [
            f"{test} started and gave no result" for test in started if test not in finished
        ]
        if waived := len(re.findall(r"\bWaiv(?:ed:|ing )", document.text)):
            document.notes.append(f"{len(finished)} tests passed, {waived} waived")


def _from_json(document: Document, report: dict[str, Any]) -> Iterator[list[Reading]]:
    if "error" in report:
        document.problems.append(f"nvbandwidth failed: {report['error']}")
    tests = report.get("testcases") or []
    for test in tests:
        if test["status"] not in ("Passed", "Waived"):
            document.problems.append(
                f"{test['name']} ended as {test['status']} {test.get('error', '')}".strip()
            )
        elif "bandwidth_matrix" in test:
            cells = [
                (str(row), str(column), str(cell).strip())
                for row, values in enumerate(test["bandwidth_matrix"])
                for column, cell in enumerate(values)
            ]
            yield _readings(test["name"], test["bandwidth_description"].strip(), cells)
    statuses = [test["status"] for test in tests]
    if "Waived" in statuses:
        document.notes.append(f"{statuses.count('Passed')} tests passed, {statuses.count('Waived')} waived")


def _readings(test: str, title: str, cells: _Cells) -> list[Reading]:
    unit = spelled(title.rpartition("(")[2].rstrip(")"))
    part = re.search(r"(?i)\b(read\d|write\d|total) bandwidth", title)
    metric = part[0].lower() if part else "bandwidth" if unit.endswith("/s") else "latency"
    kinds = {side: kind for kind, side in re.findall(r"(\w+)\((row|column)\)", title)}
    arrow = re.search(r"<->|<-|->", title)
    column_first = arrow is not None and title.find("(column)") < arrow.start()
    from_column = arrow is not None and arrow[0] == ("->" if column_first else "<-")
    readings = []
    for row, column, cell in cells:
        value, noise = printed(cell)
        one = (column, kinds.get("column", "GPU"))
        # Without rows, a test is between one GPU and all others, or within one GPU.
        other = (row, kinds["row"]) if "row" in kinds else ("all", "GPUs") if arrow else (column, "Memory")
        (source, source_kind), (destination, destination_kind) = (one, other) if from_column else (other, one)
        ends = (source, destination, source_kind, destination_kind)
        # Older versions print 0.00 for a pair that they did not measure.
        readings.append(Reading(f"nvbandwidth {test}", metric, unit, value or math.nan, noise, None, *ends))
    return readings
