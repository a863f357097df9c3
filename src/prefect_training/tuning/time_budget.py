"""How much of `max_time` a search has used, across crashes and the time between its runs."""

import math
from collections.abc import Iterable
from datetime import datetime, timedelta

from prefect_training.jobs.clock import Clock
from prefect_training.jobs.records import Record
from prefect_training.tuning.ledger import Ledger, Told

# Each note is a file. What lies between two is worked out from the trials.
_NOTES_IN_A_BUDGET = 50


class Spent(Record):
    """The time that a search had used at some moment."""

    seconds: float
    at: datetime


def spans_of(ended: Iterable[Told]) -> list[tuple[datetime, float]]:
    own = [told.trial for told in ended if not told.trial.learned_from]
    return [(trial.started, trial.seconds or 0) for trial in own if trial.started]


class TimeBudget:
    """Time counts while the search is driven, and while any of its trials is under way."""

    def __init__(self, limit: timedelta | None, ledger: Ledger, clock: Clock) -> None:
        self._limit = limit.total_seconds() if limit else math.inf
        self._ledger, self._clock = ledger, clock
        self._zero: float | None = None
        self._notes, self._noted = 0, 0.0

    @property
    def has_started(self) -> bool:
        return self._zero is not None

    @property
    def is_used_up(self) -> bool:
        return self._spent >= self._limit

    def start(self, trials: Iterable[tuple[datetime, float]]) -> None:
        """`trials` holds each one's start and its seconds."""
        self._notes, note = self._ledger.count(Spent), self._ledger.latest(Spent)
        spent, counted_until = (note.seconds, note.at.timestamp()) if note else (0.0, 0.0)
        for start, seconds in sorted((began.timestamp(), seconds) for began, seconds in trials):
            spent += max(0.0, start + seconds - max(start, counted_until))
            counted_until = max(counted_until, start + seconds)
        self._zero, self._noted = self._clock.seconds() - spent, note.seconds if note else 0.0

    def note(self) -> None:
        is_due = self._spent >= min(self._noted + self._limit / _NOTES_IN_A_BUDGET, self._limit)
        if is_due and self._noted < self._limit:
            self._write(self._spent)

    def give_back(self) -> None:
        """For a search that came to nothing, and will start over."""
        self._write(0.0)

    @property
    def _spent(self) -> float:
        return 0.0 if self._zero is None else self._clock.seconds() - self._zero

    def _write(self, seconds: float) -> None:
        self._ledger.append(Spent(seconds=seconds, at=self._clock.now()), self._notes + 1)
        self._notes, self._noted = self._notes + 1, seconds
