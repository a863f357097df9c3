"""How ranks end, and which ending explains the job's."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable
from typing import NamedTuple

CONTINUE_STATUS = 75
# Of a job that its launcher ended as hung. Neither shells nor sysexits.h give it a meaning.
HUNG_STATUS = 114
# A job's error shows only the last lines of its log, which may leave out the heading of a longer quote.
SHORT_QUOTE = 14

# In order of how well each explains the end of a job.
KINDS = FAILED, PAUSED, ECHO, STOPPED, FINISHED = "failed", "paused", "echo", "stopped", "finished"

_ECHO = re.compile(
    r"gloo.*(Connection (closed|reset|refused)|Timed out|Read error|Broken pipe|Socket closed)"
    r"|Dist(Network|Store)Error|PeerFailed|ncclRemoteError"
    r"|NCCL communicator was aborted|Watchdog caught collective operation timeout",
    re.IGNORECASE,
)
_BUSY_THREAD = "terminate called without an active exception"
_TRACEBACK = "Traceback (most recent call last):"
QUOTED_LINES = 15
_LONGEST_TRACEBACK = 100


def last_error(output: str, lines_otherwise: int = QUOTED_LINES) -> str:
    """The traceback near the end of a rank's output, or else its last lines. A bar counts as one."""
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in output.rstrip().split("\n")]
    lines = lines[-_LONGEST_TRACEBACK:]
    starts = [number for number, line in enumerate(lines) if line.endswith(_TRACEBACK)]
    return "\n".join(lines[starts[-1] if starts else -lines_otherwise :])


def is_echo(error: str) -> bool:
    """Whether this is what a rank says when another has gone."""
    return bool(_ECHO.search(error))


class RankEnding(NamedTuple):
    """How and when one rank ended."""

    rank: int
    host: str
    kind: str
    status: int
    """Negative for a signal, as in subprocess."""
    time: float
    text: str = ""

    @property
    def exit_status(self) -> int:
        return self.status if self.status >= 0 else 128 - self.status

    def explanation(self) -> str:
        how = f"failed with status {self.status}"
        if self.status < 0:
            how = f"was killed by signal {-self.status} ({signal.strsignal(-self.status)})"
        if self.status == -signal.SIGKILL:
            how += ", which often means that memory ran out"
        if self.status == -signal.SIGABRT and self.text.endswith(_BUSY_THREAD):
            how += (
                ", which often means that Python shut down while a thread of torch was busy. "
                "If the script had finished, add atexit.register(time.sleep, 0.05) to it"
            )
        if self.kind == ECHO:
            how = "lost contact with another rank, which may have hung or left early"
        who = f"{self.rank} on {self.host}"
        lines = [f"Rank {who} {how}. The other ranks were stopped.", *self.text.splitlines()]
        if len(lines) > SHORT_QUOTE:
            lines.append(f"(The above is from rank {who}.)")
        return "\n".join([*lines, ""])


def decisive(endings: Iterable[RankEnding]) -> RankEnding:
    return min(endings, key=lambda ending: (KINDS.index(ending.kind), ending.time, ending.rank))


Ending = RankEnding  # Its released name.
