"""Reading a job's log as it grows."""

import re
import time
from collections import deque
from collections.abc import Iterator, Mapping

from prefect_training.jobs.backend import Backend
from prefect_training.jobs.records import Attempt
from prefect_training.jobs.run import Run
from prefect_training.jobs.secrets import redact

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\0")
# srun says this once for each node, which would push the cause out of a quote.
_ECHO = re.compile(r"srun: error: .*: Exited with exit code \d+$")
_LONGEST_LINE = 1 << 20
_SHOWN_LINE_LENGTH = 500
_QUOTED_LINES = 20
_STREAMED_LINES = 40
_STREAM_SECONDS = 2.0


def _decode(content: bytes) -> list[str]:
    """Lines without colour codes. A progress bar's carriage return ends a line too."""
    return [_COLOUR_CODE.sub("", line.decode(errors="replace")) for line in content.splitlines() if line]


def _shown(lines: list[str], env: Mapping[str, str]) -> str:
    return "\n".join(line[:_SHOWN_LINE_LENGTH] for line in redact("\n".join(lines), env).split("\n"))


def quote_log(backend: Backend, attempt: Attempt, env: Mapping[str, str]) -> str:
    lines = [line for line in _decode(backend.log_tail(attempt)) if not _ECHO.match(line)][-_QUOTED_LINES:]
    location = backend.log_location(attempt)
    return f"Last lines of {location}:\n{_shown(lines, env)}" if lines else f"Nothing is in {location}."


class LogReader:
    def __init__(self, backend: Backend, attempt: Attempt) -> None:
        self.attempt = attempt
        self._backend = backend
        self._cursor: str | None = None
        self._unfinished = b""

    def new_lines(self, *, ended: bool) -> Iterator[str]:
        """Whole lines not yet seen: one piece of them while the job runs, and all once it has ended."""
        while True:
            piece, self._cursor = self._backend.read_log(self.attempt, self._cursor)
            content = self._unfinished + piece
            cut = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1
            if (ended and not piece) or len(content) - cut > _LONGEST_LINE:
                cut = len(content)
            self._unfinished = content[cut:]
            yield from _decode(content[:cut])
            if not (ended and piece):
                return


class LogStream(LogReader):
    """Passes a job's log on to the run's, at a rate that a Prefect server can bear."""

    _last_shown = 0.0

    def show(self, run: Run, env: Mapping[str, str], *, ended: bool) -> None:
        if not ended and time.monotonic() - self._last_shown < _STREAM_SECONDS:
            return
        self._last_shown = time.monotonic()
        count = 0
        last: deque[str] = deque(maxlen=_STREAMED_LINES)
        for line in self.new_lines(ended=ended):
            count += 1
            last.append(line)
        if count > len(last):
            location = self._backend.log_location(self.attempt)
            run.log.info(f"{self.attempt.name}: {count - len(last)} lines are only in {location}")
        if last:
            run.log.info(f"{self.attempt.name} printed:\n{_shown(list(last), env)}")
