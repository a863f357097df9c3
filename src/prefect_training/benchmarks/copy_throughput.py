"""Files like `copy-n0ton4-1gib-4e.json`: times from a copy benchmark, one file for each pair of nodes."""

import math
import os
import re
from statistics import fmean

import msgspec

from prefect_training.benchmarks.document import Document, Reading
from prefect_training.benchmarks.table import NODE
from prefect_training.benchmarks.units import parse_size

_NAME = re.compile(r"(?i)copy-n(\d+)to-?n(\d+)-([\d.]+[kmgt]?i?b)(?:-(.+))?\.json")
_CONTENT = re.compile(rb'(?s)(?=.*?"list"\s*:).*?"(task|report)"\s*:')
_PHASES = ("combined", "submission", "completion")


class _Times(msgspec.Struct):
    """A thread's time in all, and for each iteration."""

    total: float
    combined: list[float] = []
    submission: list[float] = []
    completion: list[float] = []


class _Task(msgspec.Struct):
    """What a thread was asked to do."""

    iterations: int


class _Report(msgspec.Struct):
    """What a thread measured."""

    time: _Times


class _Thread(msgspec.Struct):
    """One copying thread."""

    task: _Task
    report: _Report


class _Result(msgspec.Struct):
    """The whole file."""

    count: int
    threads: list[_Thread] = msgspec.field(name="list")


_decode = msgspec.json.Decoder(_Result, strict=False).decode


def read(document: Document, batch_size: int, breakdown: bool) -> list[Reading] | None:
    """None for a file in another format."""
    name = _NAME.fullmatch(document.path.rpartition(os.sep)[2])
    if not (name or _CONTENT.match(document.content, 0, 4096)):
        return None
    size = parse_size(name[3]) if name else None
    if not name or not size:
        document.problems.append("its name gives no nodes and size; name it like copy-n0ton4-1gib-4e.json")
        return []
    benchmark = f"copy {name[4]}" if name[4] else "copy"
    place = (size, str(int(name[1])), str(int(name[2])), NODE, NODE, 1, document.path)
    try:
        threads = _threads(document)
    except ValueError as error:
        document.problems.append(str(error))
        return [Reading(benchmark, "throughput", "GiB/s", math.nan, math.nan, *place)]

    share = batch_size * len(threads)
    nanoseconds = sum(thread.report.time.total / (thread.task.iterations * share) for thread in threads)
    throughput = size / 2**30 / (nanoseconds / 1e9)
    noise = throughput * _relative_noise(threads[0].report.time.combined)
    readings = [Reading(benchmark, "throughput", "GiB/s", throughput, noise, *place)]
    for phase in _PHASES if breakdown else ():
        if times := [time for thread in threads for time in getattr(thread.report.time, phase)]:
            readings.append(Reading(benchmark, f"{phase} time", "ns", fmean(times) / share, math.nan, *place))
    return readings


def _threads(document: Document) -> list[_Thread]:
    try:
        result = _decode(document.content if document.content.startswith(b'{"') else document.text)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ValueError(f"is corrupt ({error})") from None
    if not result.threads or result.count != len(result.threads):
        raise ValueError(f"has a count of {result.count} but lists {len(result.threads)} threads")
    for number, thread in enumerate(result.threads):
        if not 0 < thread.report.time.total < math.inf:
            raise ValueError(f"thread {number} has a total time of {thread.report.time.total:g}")
        if thread.task.iterations <= 0:
            raise ValueError(f"thread {number} has {thread.task.iterations} iterations")
    return result.threads


def _relative_noise(times: list[float]) -> float:
    """The standard error of the mean iteration, as a share of it. Threads run together, so one will do."""
    total, count = sum(times), len(times)
    if count < 2 or total <= 0:
        return math.nan
    return math.sqrt(max(0.0, count * (math.hypot(*times) / total) ** 2 - 1) / (count - 1))
