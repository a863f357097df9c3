"""Reading a job's log as it grows."""

import re
from collections import deque
from collections.abc import Iterator, Mapping

from prefect_training.jobs.backend import Backend
from prefect_training.jobs.records import Attempt
from prefect_training.jobs.run import Run
from prefect_training.jobs.secrets import redact

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\0")
# srun says its line once for each node, and a job may repeat many metrics: both would push the cause out.
_ECHO = re.compile(r"srun: error: .*: Exited with exit code \d+$|prefect-training: (metric|earlier|missing) ")
_LONGEST_LINE = 1 << 20
_KEPT_OF_LONG_LINE = 4096
# Where a line can be cut with no name parted from its number.
_GAP = re.compile(rb"""(?<![:=|\s])[\s,;]+(?=[A-Za-z_"'{])""")
_CUT = "\u2026".encode()
_SHOWN_LINE_LENGTH = 500
_QUOTED_LINES = 20
_STREAMED_LINES = 40
_STREAM_SECONDS = 2.0


def _decode(content: bytes) -> list[str]:
    """Lines without colour codes. A progress bar's carriage return ends a line too."""
    return [_COLOUR_CODE.sub("", line.decode(errors="replace")) for line in content.splitlines() if line]


def _shown(lines: list[str], env: Mapping[str, str]) -> str:
    return "\n".join(line[:_SHOWN_LINE_LENGTH] for line in redact("\n".join(lines), env).split("\n"))


def last_lines(tail: bytes) -> list[str]:
    return [line for line in _decode(tail) if not _ECHO.match(line)]


def quote_log(backend: Backend, attempt: Attempt, env: Mapping[str, str]) -> str:
    lines = last_lines(backend.log_tail(attempt))[-_QUOTED_LINES:]
    location = backend.log_location(attempt)
    return f"Last lines of {location}:\n{_shown(lines, env)}" if lines else f"Nothing is in {location}."


def _split(content: bytes) -> tuple[bytes, bytes]:
    """What can be read now, and what must wait for more. A last carriage return may be half a line end."""
    cut = max(content.rfind(b"\n"), content.rstrip(b"\r").rfind(b"\r")) + 1
    if len(content) - cut <= _LONGEST_LINE:
        return content[:cut], content[cut:]
    cut = len(content) - _KEPT_OF_LONG_LINE
    if gap := _GAP.search(content, cut - _KEPT_OF_LONG_LINE, cut):
        return content[: gap.start()], content[gap.start() :]
    # The marks keep half a number or half a name from being taken for a whole one.
    return content[:cut] + _CUT, _CUT + b"_" + content[cut:]


class LogReader:
    """Hands out each part of one attempt's log once."""

    def __init__(self, backend: Backend, attempt: Attempt) -> None:
        self.attempt = attempt
        self._backend = backend
        self._cursor: str | None = None
        self._unfinished = b""

    def new_lines(self, *, ended: bool) -> Iterator[str]:
        """Whole lines not yet seen: one piece of them while the job runs, and all once it has ended."""
        for piece in self.new_pieces(ended=ended):
            yield from _decode(piece)

    def new_pieces(self, *, ended: bool, cut_short: bool = False) -> Iterator[bytes]:
        """The same with their line ends. A job that was `cut_short` may have stopped within a number."""
        while True:
            piece, self._cursor = self._backend.read_log(self.attempt, self._cursor)
            whole, self._unfinished = _split(self._unfinished + piece)
            yield whole
            if not (ended and piece):
                break
        if ended and self._unfinished:
            rest, self._unfinished = self._unfinished, b""
            yield rest + _CUT * cut_short


class LogStream(LogReader):
    """Passes a job's log on to the run's, at a rate that a Prefect server can bear."""

    _last_shown = 0.0

    def show(self, run: Run, env: Mapping[str, str], *, ended: bool) -> None:
        if not ended and run.clock.seconds() - self._last_shown < _STREAM_SECONDS:
            return
        self._last_shown = run.clock.seconds()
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
