"""Progress reports, and a bar that draws them on a terminal."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TextIO


class Progress(NamedTuple):
    """`done` of `total` bytes (0 is unknown) of waiting, downloading, joining, verifying or unpacking."""

    stage: str
    done: int
    total: int

    def __str__(self) -> str:
        if self.stage == "waiting":
            return "Waiting for another process that is unpacking here"
        of_total = f" of {readable(self.total)}" if self.total else ""
        return f"{self.stage.capitalize()} {readable(self.done)}{of_total}"


Report = Callable[[Progress], None]


def readable(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def at_most_every(seconds: float, report: Report) -> Report:
    """Pass on the start and the end of each stage, and only some of the reports between."""
    due, stage = 0.0, ""

    def sometimes(progress: Progress) -> None:
        nonlocal due, stage
        if progress.stage != stage or 0 < progress.total == progress.done or time.monotonic() >= due:
            due, stage = time.monotonic() + seconds, progress.stage
            report(progress)

    return sometimes


@contextmanager
def shown_on(stream: TextIO) -> Iterator[Report]:
    """A bar on a terminal. In a log, a line for each stage and then one every half minute."""
    if not stream.isatty():
        yield at_most_every(30, lambda progress: print(progress, file=stream, flush=True))
        return

    def draw(progress: Progress) -> None:
        line = str(progress)
        if progress.total:
            share = min(1, progress.done / progress.total)
            line = f"{share:4.0%} [{'#' * int(share * 30):-<30}] {line}"
        width = os.get_terminal_size(stream.fileno()).columns or 80
        print(f"\r{line[: width - 1]}\x1b[K", end="", file=stream, flush=True)

    try:
        yield at_most_every(0.1, draw)
    finally:
        print("\r\x1b[K", end="", file=stream, flush=True)
