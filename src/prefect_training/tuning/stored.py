"""A search as its records show it, for those who look at it or stop it and do not drive it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Literal, Self

from prefect_training.errors import InvalidInput, TrainingError
from prefect_training.jobs import stopping
from prefect_training.jobs.backend import Backend
from prefect_training.jobs.files import Files
from prefect_training.jobs.records import Attempt, read_verdicts
from prefect_training.jobs.run import Run
from prefect_training.jobs.spending import Bill, Purse, Spending
from prefect_training.jobs.states import JobState, JobStatus
from prefect_training.training.description import Training
from prefect_training.training.metric_reader import MetricReader
from prefect_training.tuning.description import Tuning
from prefect_training.tuning.drivers import Drivers, Handover
from prefect_training.tuning.keys import find_search, keys_of, stored_tuning, trial_attempts
from prefect_training.tuning.ledger import STOPPING, Ledger, Opening, Told, TrialRecords
from prefect_training.tuning.result import Trial, TuningResult
from prefect_training.tuning.time_budget import Spent
from prefect_training.tuning.trials import State, curve_of

SearchState = Literal["running", "waiting with no driver", "finished", "stopped"]

# A driver looks for the stop mark every few seconds, and then stays a little to see its trials stop.
_STOP_WAIT_SECONDS = 60
# Earlier ones' warm pools have long been reused, and each look costs a call.
_LAST_TRIALS = 50
_ENDINGS: dict[JobState, State] = {JobState.COMPLETED: "completed", JobState.CANCELLED: "stopped"}


@dataclass(frozen=True)
class Standing:
    """Where a search is at one moment. Trials that ended while nobody drove it are among the result's."""

    state: SearchState
    result: TuningResult
    # Whether anything is running or driving it.
    is_active: bool
    # If it is detached: the job that drives it or is about to, and how that is. Or else why none is left.
    driver: tuple[Attempt, JobStatus] | None = None
    note: str = ""

    @property
    def last_active(self) -> datetime | None:
        trials = [trial for trial in (*self.result.trials, *self.result.running) if not trial.learned_from]
        ends = (at.started + timedelta(seconds=at.seconds or 0) for at in trials if at.started)
        return max(ends, default=None)


class _Reckoned(Spending):
    """For those who only look: it works out the bills that no driver has recorded, and writes none."""

    def settle(self, number: int, cost: float) -> None:
        self._close(number, Bill(cost=cost))


class StoredSearch:
    """One that our Study drives. A compute with a tuning service of its own has a subclass."""

    def __init__(self, backend: Backend, id: str, key: str, run: Run) -> None:
        self.backend, self.id, self.key, self.run = backend, id, key, run
        self.ledger = Ledger(backend.files, id)
        self.ledger.spending = _Reckoned(backend.files, self.ledger.folder)
        self.drivers = Drivers(backend, self.ledger, run)
        self._readers: dict[Attempt, MetricReader] = {}

    @classmethod
    def all(cls, backend: Backend, run: Run) -> list[Self]:
        return [cls(backend, id, key, run) for id, key in cls._keys(backend.files).items()]

    @classmethod
    def find(cls, backend: Backend, key: str, run: Run) -> Self:
        """By its key or its id."""
        keys = cls._keys(backend.files)
        id = find_search(backend.files, key, keys=keys).id
        return cls(backend, id, keys[id], run)

    @classmethod
    def _keys(cls, files: Files) -> dict[str, str]:
        return keys_of(files)

    @cached_property
    def tuning(self) -> Tuning | None:
        """Without its secrets. None if format 1 stored the search."""
        return stored_tuning(self.ledger)

    def look(self, *, reads_logs: bool = True) -> Standing:
        """A later look reads only what is new. Only completed trials have values unless it `reads_logs`."""
        # First, so that a driver that ends in between has left all its records.
        driver = next(iter(self.drivers.living().values()), None)
        is_driven = bool(driver) or self.is_locked()
        entries = self.ledger.entries()
        if not is_driven:
            self._settle(self.ledger.spending)
        result = self.ledger.result(entries)
        attempts = self._untold(entries)
        statuses = self._poll(list(attempts.values()))
        self._readers = {at: self._readers[at] for at in attempts.values() if at in self._readers}
        untold = [
            self._trial(number, entries[number], attempt, status, result, reads_logs)
            for (number, attempt), status in zip(attempts.items(), statuses, strict=True)
            if status
        ]
        running = [trial for trial in untold if trial.state == "running"]
        ended = [*result.trials, *(trial for trial in untold if trial.state != "running")]
        state = "running" if is_driven else self._state_at_rest(result, entries, list(attempts.values()))
        update = {"trials": sorted(ended, key=lambda trial: trial.number), "running": running}
        note = self.drivers.describe(*driver) if driver else ""
        note = note if is_driven or state == "finished" else self.why_unfinished()
        return Standing(state, result.model_copy(update=update), is_driven or bool(running), driver, note)

    def why_unfinished(self) -> str:
        """Once its drivers are gone: their last words, unless a caller has driven the search since."""
        is_theirs = not self.ledger.has_mark("resumed", self.ledger.count(Handover))
        return self.drivers.last_words() if is_theirs else ""

    def histories(self) -> Mapping[int, Sequence[float]]:
        """Every value of the objective, by trial, as far as `look` has seen."""
        return {number: told.history for number, told in self.ledger.told().items()}

    def ended(self) -> list[Told]:
        """The trials that are recorded, and those that completed while nobody drove the search."""
        entries, trials = self.ledger.entries(), self.look(reads_logs=False).result.trials
        attempts = self._untold(entries)
        return [
            entries[trial.number].told
            or Told(
                trial=trial, history=self._history(attempts[trial.number]), attempt=attempts[trial.number]
            )
            for trial in trials
            if entries[trial.number].told or (trial.state == "completed" and trial.value is not None)
        ]

    def _history(self, attempt: Attempt) -> list[float]:
        return self._readers[attempt].history[self.ledger.heading().objective]

    def living(self) -> list[Attempt]:
        """Also the job of a pruned trial, if the driver died before it had stopped it."""
        entries = self.ledger.entries()
        own = [entry.told for entry in entries if entry.told and not entry.told.trial.learned_from]
        attempts = [told.attempt for told in own if told.trial.state in ("pruned", "stopped")]
        # A record that was copied from another work folder speaks of that folder's job.
        attempts = [at for at in attempts if at.folder.startswith(f"{self.backend.files.root}/")]
        attempts += self._untold(entries).values()
        statuses = zip(attempts, self._poll(attempts), strict=True)
        return [attempt for attempt, status in statuses if status and not status.state.ended]

    def cancel(self) -> list[Attempt]:
        """Stop its driver and its trials. Returns the jobs that were alive."""
        if not self.key and not all(entry.told for entry in self.ledger.entries()):
            raise InvalidInput(
                f"The records of {self.id} do not say which jobs are its own. "
                "Stop them with `prefect-training jobs cancel --key KEY`."
            )
        clock, stopped = self.run.clock, dict[Attempt, None]()
        canceller = replace(self.run, execution=STOPPING)
        deadline = clock.seconds() + _STOP_WAIT_SECONDS
        while True:
            # Each time, since a driver that had only just begun did not take the last mark for its own.
            self.ledger.ask_drivers_to_stop()
            # In this order: until it has ended, the driver may start another trial.
            drivers = self.drivers.unended().values()
            is_driven, alive = self.is_locked(), [*drivers, *self.living()]
            stopping.cancel(self.backend, canceller, [attempt for attempt in alive if attempt not in stopped])
            stopped |= dict.fromkeys(alive)
            if not (is_driven or alive) or (clock.seconds() > deadline and not is_driven):
                self._release()
                return list(stopped)
            if clock.seconds() > deadline:
                raise TrainingError(
                    f"Cancelled {len(stopped)} trials of {self.id}, but the process that drives it goes on. "
                    "It may be suspended, or from an older release. End it, and cancel again."
                )
            self.run.sleep(max(self.backend.poll_interval, 0.5))

    def is_locked(self) -> bool:
        # Someone else who only looks holds the lock too, for an instant.
        for pause in (0.05, 0):
            with self.ledger.try_to_drive() as free:
                if free:
                    return False
            self.run.sleep(pause)
        return True

    def _release(self) -> None:
        """A driver that died has left its last trials' machines warm, and their bills open."""
        self._settle(spending := Spending(self.backend.files, self.ledger.folder))
        told = [at.attempt for at in self.ledger.told().values() if not at.trial.learned_from]
        self._poll([at for at in told if not self.backend.holding(at)[0].keeps_its_nodes][-_LAST_TRIALS:])
        if self.backend.release():
            self._settle(spending)

    def _settle(self, spending: Spending) -> None:
        spending.read()
        attempts = [charge.attempt for charge in spending.open.values()]
        statuses = {at.job_name: status for at, status in zip(attempts, self._poll(attempts), strict=True)}
        Purse(self.backend, spending, None).settle(statuses)

    def _untold(self, entries: Sequence[TrialRecords]) -> dict[int, Attempt]:
        return trial_attempts(self.ledger, [n for n, entry in enumerate(entries) if not entry.told], self.key)

    def _poll(self, attempts: Sequence[Attempt]) -> list[JobStatus | None]:
        return self.backend.poll_afresh(attempts, self.run.sleep)

    def _state_at_rest(
        self, result: TuningResult, entries: Sequence[TrialRecords], attempts: Sequence[Attempt]
    ) -> SearchState:
        if len(read_verdicts(self.backend.files, attempts)) < len(attempts):
            is_cancelled = self.ledger.has_mark("stop", self.ledger.count(Opening))
            return "stopped" if is_cancelled else "waiting with no driver"
        if len(result.trials) < len(entries) or not result.best:
            return "stopped"
        limit, spent = self.tuning and self.tuning.max_time, self.ledger.latest(Spent)
        at_home = [at.worst_case for at in self.ledger.spending.charges if not at.attempt.elsewhere]
        is_at_the_cap = result.max_cost and at_home and result.cost + at_home[-1] > result.max_cost
        is_out_of_time = limit and spent and spent.seconds >= limit.total_seconds()
        return (
            "finished"
            if len(entries) >= (result.budget or 0) or is_out_of_time or is_at_the_cap
            else "stopped"
        )

    def _trial(
        self,
        number: int,
        entry: TrialRecords,
        attempt: Attempt,
        status: JobStatus,
        of: TuningResult,
        reads: bool,
    ) -> Trial:
        state = _ENDINGS.get(status.state, "failed") if status.state.ended else "running"
        history, metrics = list[float](), dict[str, float]()
        if reads := reads or state == "completed":
            # Format 1 kept no patterns, so the usual NAME=VALUE is tried.
            usual = Training.model_validate({"command": "unknown", "metrics": list(of.objectives)})
            if attempt not in self._readers:
                program = self.tuning.program if self.tuning else usual
                self._readers[attempt] = MetricReader(program, self.backend, attempt)
            (reader := self._readers[attempt]).read(status.state)
            history = reader.history[of.objective]
            metrics = {name: value for name, value in reader.values.items() if math.isfinite(value)}
        is_whole = of.objectives.keys() <= metrics.keys()
        if state == "completed" and self.tuning and not is_whole:
            state = "failed"
        has_value = state != "failed" and (is_whole or state != "completed")
        ran_for = (
            status.seconds if status.state.ended else (self.run.clock.now() - attempt.created).total_seconds()
        )
        return Trial(
            number=number,
            state=state,
            params=entry.params,
            value=metrics.get(of.objective) if has_value else None,
            metrics=metrics,
            job_id=status.job_id,
            started=None if status.state is JobState.PENDING else attempt.created,
            seconds=ran_for,
            log=self.backend.log_location(attempt),
            model=self.backend.model_location(attempt),
            steps=len(history) if reads else None,
            curve=curve_of(history),
            compute=(attempt.elsewhere or self.backend).name,
            cost=self.ledger.spending.by_job.get(attempt.identity, 0),
        )
