"""One rank as a child process, whose output is passed on in whole lines."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from math import inf
from typing import NamedTuple

from prefect_training.world import endings
from prefect_training.world.endings import QUOTED_LINES as QUOTED_LINES  # Its released home.
from prefect_training.world.entry import starting
from prefect_training.world.log import Log
from prefect_training.world.log import write as write  # Its released home.
from prefect_training.world.model import World

KEPT_BYTES = 1 << 14
LONGEST_LINE = 1 << 20
# A bar starts each draw with \r, so nothing but silence says that the latest is whole.
SECONDS_TO_DRAW = 0.3
PR_SET_PDEATHSIG = 1

# The package may have been found through a path that the child would not search.
BOOTSTRAP = (
    "import sys; _, root, report, entry, *arguments = sys.argv; sys.path.insert(0, root); "
    "from prefect_training.world.entry import run; sys.path.append(sys.path.pop(0)); "
    "run(entry, arguments, int(report) or None)"
)


class Command(NamedTuple):
    """An entry point or a program, with its arguments."""

    words: list[str]
    is_program: bool
    # Its two streams stay apart, and it may trap SIGUSR1, which a shell cannot once that is ignored.
    is_plain_job: bool = False


class Stream:
    """A pipe from a rank. It keeps the latest bytes, and copies lines to the descriptor `target` of `log`."""

    def __init__(self, log: Log | None = None, target: int = 1) -> None:
        self.source, self.inlet = os.pipe()
        os.set_blocking(self.source, False)
        self._log, self._target = log, target
        self._kept = self._pending = b""
        self._in_bar = False
        self._show_at = inf

    def pump(self) -> bool | None:
        """True if there was something to read, False if not yet, and None if there never will be."""
        try:
            data = os.read(self.source, 1 << 16)
        except BlockingIOError:
            return False
        self._kept = (self._kept + data)[-KEPT_BYTES:]
        self._pending += data
        self._pass_on(max(self._pending.rfind(b"\n"), self._pending.rfind(b"\r")) + 1)
        if len(self._pending) > LONGEST_LINE:
            self._pass_on(self._pending.rfind(b" ") + 1 or len(self._pending))
        self._show_at = time.monotonic() + SECONDS_TO_DRAW
        return True if data else None

    def show_draw(self) -> None:
        if self._log and self._in_bar and self._pending and time.monotonic() > self._show_at:
            self._log.show(self, self._target, self._pending)
            self._show_at = inf

    def drain(self) -> str:
        """Pass on what an ended rank left, without waiting for children of its that hold the pipe open."""
        for _ in range(32):
            if not self.pump():
                break
        if self._pending:
            self._pending += b"\n"
            self._pass_on(len(self._pending))
        return self._kept.decode(errors="replace")

    def _pass_on(self, count: int) -> None:
        pieces, self._pending = self._pending[:count], self._pending[count:]
        if self._log and pieces:
            self._log.pass_on(self, self._target, pieces)
            self._in_bar = pieces.endswith(b"\r")


class Rank:
    """A rank that is alone gets the environment as it stands, and tells its own errors."""

    def __init__(self, world: World, command: Command, log: Log) -> None:
        self.world, self.command = world, command
        is_alone = world.size == 1
        self.streams = output, errors, report = Stream(log, log.output), Stream(log, log.errors), Stream()
        words, passed = command.words, [] if is_alone or command.is_program else [report.inlet]
        if not command.is_program:
            root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
            words = [sys.executable, "-c", BOOTSTRAP, root, str(report.inlet if passed else 0), *words]
        with starting(words[0]):
            self.process = subprocess.Popen(
                words,
                env={**os.environ, **({} if is_alone else world.variables()), "PYTHONUNBUFFERED": "1"},
                stdin=None if world.local_rank == 0 else subprocess.DEVNULL,
                stdout=output.inlet,
                # One pipe keeps their order.
                stderr=output.inlet if is_alone and not command.is_plain_job else errors.inlet,
                pass_fds=passed,
                preexec_fn=lambda: _prepare_child(command),
            )
        for stream in self.streams:
            os.close(stream.inlet)

    def ending(self, warned: bool, stopped: bool) -> endings.RankEnding:
        """Call once the process has ended. `stopped` says that the launcher asked it to."""
        status = self.process.returncode
        output, errors, traceback = (stream.drain() for stream in self.streams)
        text = traceback or endings.last_error(errors)
        if not text and (self.command.is_program or self.world.size == 1):
            text = endings.last_error(output, lines_otherwise=1)  # More might repeat its metrics.
        if status == 0:
            kind = endings.FINISHED
        elif status == endings.CONTINUE_STATUS and warned:
            kind = endings.PAUSED
        elif stopped and not traceback:
            kind = endings.STOPPED
        else:
            kind = endings.ECHO if endings.is_echo(text) else endings.FAILED
        if traceback and status < 0:
            status = 1  # It had failed already, and was killed or crashed on its way out.
        quoted = text if kind in (endings.FAILED, endings.ECHO) else ""
        return endings.RankEnding(self.world.rank, self.world.host, kind, status, time.time(), quoted)


def _prepare_child(command: Command) -> None:
    if not command.is_plain_job:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if sys.platform == "linux":  # Die with the launcher, even if it is killed outright.
        with suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))
