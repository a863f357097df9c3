"""Waiting out trouble, and noticing when it has gone on so long that a person should hear of it."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from prefect_training.errors import TransientError
from prefect_training.jobs.records import Attempt
from prefect_training.jobs.run import Run
from prefect_training.jobs.states import JobState, JobStatus
from prefect_training.jobs.units import format_seconds

_LONGEST_BACKOFF_SECONDS = 30.0
_PENDING_SECONDS, _OUTAGE_SECONDS = 3600, 600
# How a status says that its scheduler does not answer, and that a chain is between two slots.
_UNANSWERED, _BETWEEN_SLOTS = ". Still waiting.", "after slot "

# Whoever sets this hears of each kind of trouble, and why.
stuck_listener = ContextVar[Callable[[str, str], None]]("stuck_listener")


class Stuck:
    """Says each kind of trouble once, when it has lasted."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._said: set[str] = set()
        self._since: dict[str, float] = {}
        self._has_seen_work = False

    def met(self, error: TransientError | None) -> None:
        """How a try ended."""
        self._judge(type(error).__name__, "trying", str(error or ""), _OUTAGE_SECONDS)

    def saw(self, jobs: Iterable[tuple[Attempt, JobStatus | None]]) -> None:
        """How the unfinished jobs are."""
        known = [(attempt, status) for attempt, status in jobs if status]
        unanswered = next((at.reason for _, at in known if at.reason.endswith(_UNANSWERED)), "")
        self._judge(TransientError.__name__, "polling", unanswered, _OUTAGE_SECONDS)
        words = ""
        if any(status.state is not JobState.PENDING for _, status in known):
            self._has_seen_work = True
        elif known and not unanswered:
            attempt, status = known[0]
            words = f"{attempt.name} is pending: {status.reason or 'no reason is given'}."
            if not (self._has_seen_work or status.reason.startswith(_BETWEEN_SLOTS)):
                # This process may be one of many that have waited.
                self._since.setdefault("pending", attempt.created.timestamp())
        self._judge("pending", "pending", words, _PENDING_SECONDS)

    def say(self, kind: str, words: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            self._run.log.warning(words)
            if listener := stuck_listener.get(None):
                listener(kind, words)

    def _judge(self, kind: str, timer: str, trouble: str, patience: float) -> None:
        now = self._run.clock.now().timestamp()
        if not trouble:
            self._since.pop(timer, None)
        elif (lasted := now - self._since.setdefault(timer, now)) >= patience:
            self.say(kind, f"Stuck for {format_seconds(lasted)}. {trouble}")


class Backoff:
    """Ever longer pauses between tries at something that is out of order, and one warning for each cause."""

    def __init__(self, run: Run) -> None:
        self._run, self._stuck = run, Stuck(run)
        self._pause, self._until, self._complaint = 0.0, -math.inf, ""

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._until - self._run.clock.seconds())

    def start_over(self) -> None:
        self._pause, self._until = 0.0, -math.inf

    @contextmanager
    def trying(self) -> Iterator[None]:
        try:
            yield
            self._pause, self._complaint = 0.0, ""
            self._stuck.met(None)
        except TransientError as error:
            self._stuck.met(error)
            self._pause = min(max(1.0, self._pause * 2), _LONGEST_BACKOFF_SECONDS)
            self._until = self._run.clock.seconds() + self._pause
            if str(error) != self._complaint:
                self._run.log.warning(f"{error} Still trying; the jobs are not affected.")
                self._complaint = str(error)
