"""One rank as a child process, whose output is passed on in whole lines."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from prefect_training.world import endings
from prefect_training.world.model import World

KEPT_BYTES = 1 << 14
LONGEST_LINE = 1 << 20
QUOTED_LINES = 15
PR_SET_PDEATHSIG = 1

# The package may have been found through a path that the child would not search.
BOOTSTRAP = (
    "import sys; _, root, report, entry, *arguments = sys.argv; sys.path.insert(0, root); "
    "from prefect_training.world.entry import run; sys.path.append(sys.path.pop(0)); "
    "run(entry, arguments, int(report))"
)


def write(descriptor: int, data: bytes) -> None:
    with suppress(OSError):  # A closed or full log is no reason to abandon the ranks.
        while data:
            data = data[os.write(descriptor, data) :]


class Stream:
    """A pipe from a rank. It keeps the latest bytes, and copies lines to the descriptor `target`."""

    def __init__(self, target: int | None) -> None:
        self.source, self.inlet = os.pipe()
        os.set_blocking(self.source, False)
        self.target = target
        self._kept = self._pending = b""

    def pump(self) -> bool | None:
        """True if there was something to read, False if not yet, and None if there never will be."""
        try:
            data = os.read(self.source, 1 << 16)
        except BlockingIOError:
            return False
        self._kept = (self._kept + data)[-KEPT_BYTES:]
        self._pending += data
        whole = max(self._pending.rfind(b"\n"), self._pending.rfind(b"\r")) + 1
        self._pass_on(len(self._pending) if len(self._pending) > LONGEST_LINE else whole)
        return True if data else None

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
        if self.target is not None:
            write(self.target, self._pending[:count])
        self._pending = self._pending[count:]


class Rank:
    def __init__(self, world: World, entry: str, arguments: list[str]) -> None:
        self.world = world
        self.streams = output, errors, report = Stream(1), Stream(2), Stream(None)
        root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        self.process = subprocess.Popen(
            [sys.executable, "-c", BOOTSTRAP, root, str(report.inlet), entry, *arguments],
            env={**os.environ, **world.variables(), "PYTHONUNBUFFERED": "1"},
            stdin=None if world.local_rank == 0 else subprocess.DEVNULL,
            stdout=output.inlet,
            stderr=errors.inlet,
            pass_fds=[report.inlet],
            preexec_fn=_prepare_child,
        )
        for stream in self.streams:
            os.close(stream.inlet)

    def ending(self, warned: bool, stopped: bool) -> endings.Ending:
        """Call once the process has ended. `stopped` says that the launcher asked it to."""
        status = self.process.returncode
        _, errors, traceback = (stream.drain() for stream in self.streams)
        text = traceback or "\n".join(errors.splitlines()[-QUOTED_LINES:])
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
        return endings.Ending(self.world.rank, self.world.host, kind, status, time.time(), quoted)


def _prepare_child() -> None:
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if sys.platform == "linux":  # Die with the launcher, even if it is killed outright.
        with suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))
