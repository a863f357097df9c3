"""What comes before a search's first step: the checks, the right to drive it, and its records up to date."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from prefect_training.jobs.backend import Backend
from prefect_training.jobs.fingerprint import Fingerprint
from prefect_training.jobs.identity import identify, label
from prefect_training.jobs.records import latest_attempts
from prefect_training.jobs.run import Run
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.tuning.carrying import to_carry
from prefect_training.tuning.catching_up import require_current
from prefect_training.tuning.description import Tuning
from prefect_training.tuning.edits import refuse_edit, renewed_identity
from prefect_training.tuning.keys import record_opening
from prefect_training.tuning.ledger import Carried, Ledger, Told, TrialRecords
from prefect_training.tuning.reopening import reopen
from prefect_training.tuning.result import TuningFailed, TuningResult
from prefect_training.tuning.stored import StoredSearch

_LARGE_GRID = 100_000


class Opened(NamedTuple):
    """A search as this opening finds it."""

    number: int
    # With leave to reuse changed code, if failed trials are to run again after a fix.
    tuning: Tuning
    entries: list[TrialRecords]
    carried: Carried | None
    # Carried trials are in it.
    budget: int


class Opener:
    """Finds a search's records, and readies them for a driver."""

    def __init__(self, tuning: Tuning, backend: Backend, run: Run) -> None:
        self._tuning, self._backend, self._run = tuning, backend, run
        own = identify(tuning, run.scope, backend.place)
        self.identity = renewed_identity(tuning, label(tuning.title, own), backend.files, run) or own
        self.ledger = Ledger(backend.files, label(tuning.title, self.identity))

    def warn_of_the_budget(self) -> None:
        budget = self._tuning.trial_budget
        if len(self._tuning.first) > budget:
            self._run.log.warning(f"max_trials leaves room for only {budget} of the trials in `first`.")
        if budget > _LARGE_GRID and not self._tuning.max_trials:
            self._run.log.warning(
                f"The grid has {budget:,} points, and each is a job. "
                "List fewer values, or use strategy: asha with max_trials."
            )

    def refuse_edit(self) -> None:
        def holds_work(earlier: Ledger) -> bool:
            search = StoredSearch(self._backend, earlier.id, self._run.scope, self._run)
            return any(told.trial.state == "completed" for told in search.ended()) or bool(search.living())

        offer = f"With --learn-from {shlex.quote(self._run.scope)} it keeps the trials that still fit."
        refuse_edit(self._tuning, self.ledger, self._run, holds_work, offer)
        if self._run.searches is not None:
            self._run.searches.add(self.ledger.id)

    def to_carry(self) -> Carried | None:
        return to_carry(self.ledger, self._tuning, self._backend, self._run)

    @contextmanager
    def sole_driver(self) -> Iterator[None]:
        waiting, stops = False, self.ledger.marks("stop")
        while True:
            with self.ledger.try_to_drive() as free:
                # Or whoever waited would take a cancelled search straight up again.
                if free and waiting and self.ledger.marks("stop") != stops:
                    raise was_stopped(self.ledger, self.ledger.result())
                if free:
                    yield
                    return
            if not waiting:
                self._run.log.info(f"Another process is driving the study {self.ledger.id}. Waiting for it.")
            waiting = True
            self._run.sleep(1)

    def open(self, fingerprint: Fingerprint, offer: Carried | None, supervisor: Supervisor) -> Opened:
        ledger = self.ledger
        carried, entries = ledger.carried(offer), ledger.entries()
        ledger.spending.read()
        carried_count = len(carried.told) if carried else 0
        if carried and len(entries) < carried_count:
            ledger.enter(carried.told)
            entries = ledger.entries()
        own_budget = self._tuning.budget_after(carried_count)
        tuning = reopen(ledger, entries, self._tuning, fingerprint, self._run)
        # Recorded as it was given: leave to reuse changed code holds for this one fix.
        number = record_opening(ledger, self._tuning, self.identity, self._run, own_budget)
        supervisor.insist(lambda: require_current(ledger, tuning.name, self.identity, number))
        # The entries are read again, as a cache may have hidden some the first time.
        return Opened(number, tuning, ledger.entries(), carried, carried_count + own_budget)

    def cancel_leftovers(self, ended: Sequence[Told]) -> None:
        """A driver may have died before it stopped a trial, or after it gave an ended one a new attempt."""
        named = {told.attempt.folder: told.attempt.number for told in ended}
        latest = latest_attempts(self._backend.files, list(named)).values()
        cut_short = [told.attempt for told in ended if told.trial.state in ("pruned", "stopped")]
        if leftovers := [*cut_short, *(at for at in latest if at.number > named[at.folder])]:
            self._backend.cancel(leftovers)


def was_stopped(ledger: Ledger, result: TuningResult) -> TuningFailed:
    words = f"The search {ledger.id} was stopped by `searches cancel`. Run it again for the rest."
    return TuningFailed(words, result)
