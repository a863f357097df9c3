"""One back end over two computes: a job's records stay on the first, wherever its attempts run."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from prefect_training.jobs.backend import Backend, Groundwork, Submission
from prefect_training.jobs.fingerprint import Fingerprint
from prefect_training.jobs.records import Attempt, Elsewhere, Withdrawal, job_folder
from prefect_training.jobs.resources import Resources
from prefect_training.jobs.run import Run
from prefect_training.jobs.states import JobStatus
from prefect_training.jobs.work import Work

T = TypeVar("T")


@dataclass(frozen=True)
class Overflow:
    """The compute to which jobs may move."""

    backend: Backend
    # What an attempt's record says of it.
    elsewhere: Elsewhere
    # A job as it would be there, before anything has been sent. Writes nothing.
    planned: Callable[[Work], Work] = lambda work: work
    # The same with its data in place. Called only for a job that has moved.
    prepared: Callable[[Work], Work] = lambda work: work
    # For a planned job, where `backend` would miss its data.
    planner: Backend | None = None


class Routed(Backend):
    """Passes each verb on to the compute that holds the attempt.

    `reach` opens one that only an attempt's record names. Jobs there can be followed and stopped, but a
    record holds no secrets or set-up lines, so one that is yet to be submitted there comes back instead.
    """

    def __init__(
        self, first: Backend, reach: Callable[[Elsewhere], Backend], overflow: Overflow | None = None
    ) -> None:
        self.first, self.overflow, self._reach = first, overflow, reach
        self.label, self.name, self.files = first.label, first.name, first.files
        self.unpacks_in_job, self.keeps_its_nodes = first.unpacks_in_job, first.keeps_its_nodes
        self._others = {overflow.elsewhere.place: overflow.backend} if overflow else {}
        self._run: Run | None = None
        # Those that the last poll asked.
        self._asked: Collection[Backend] = [first]

    @property
    def poll_interval(self) -> float:  # type: ignore[override]
        return max(backend.poll_interval for backend in (self.first, *self._asked))

    @property
    def place(self) -> str:
        return self.first.place

    def holding(self, attempt: Attempt) -> tuple[Backend, Attempt]:
        if not (elsewhere := attempt.elsewhere):
            return self.first, attempt
        if elsewhere.place not in self._others:
            self._others[elsewhere.place] = self._reach(elsewhere)
        backend = self._others[elsewhere.place]
        folder = job_folder(backend.files.root, attempt.name, attempt.identity)
        return backend, attempt.model_copy(update={"folder": folder, "elsewhere": None, "avoids": ()})

    def check(self, work: Work) -> Fingerprint:
        return self.first.check(work)

    def default_parallel(self, resources: Resources) -> int:
        return self.first.default_parallel(resources)

    def can_avoid(self, work: Work, nodes: Collection[str]) -> bool:
        return self.first.can_avoid(work, nodes)

    def plan(self, submission: Submission) -> str:
        backend, there = self._planned(submission)
        return backend.plan(there)

    def arguments(self, submission: Submission) -> list[str]:
        backend, there = self._planned(submission)
        return backend.arguments(there)

    def hourly_price(self, submission: Submission) -> float | None:
        backend, there = self._planned(submission)
        return backend.hourly_price(there)

    def most_seconds(self, submission: Submission) -> float | None:
        backend, there = self._planned(submission)
        return backend.most_seconds(there)

    def groundwork(self, submission: Submission) -> Groundwork | None:
        if not (elsewhere := submission.attempt.elsewhere):
            return self.first.groundwork(submission)
        backend, there = self._planned(submission)
        if not (self._given(submission.attempt) and (found := backend.groundwork(there))):
            return None

        def moved(own: Submission) -> Submission:
            return Submission(own.attempt.model_copy(update={"elsewhere": elsewhere}), own.work)

        return Groundwork(moved(found.submission), lambda run, pay: found.do(run, lambda at: pay(moved(at))))

    def prepare(self, work: Work, run: Run) -> None:
        self._run = run
        self.first.prepare(work, run)

    def submit(self, submissions: Sequence[Submission], max_parallel: int | None = None) -> None:
        if here := [submission for submission in submissions if not submission.attempt.elsewhere]:
            self.first.submit(here, max_parallel)
        for submission in submissions:
            if submission.attempt.elsewhere:
                self._submit_elsewhere(submission)

    def poll(self, attempts: Sequence[Attempt]) -> list[JobStatus | None]:
        if not any(attempt.elsewhere for attempt in attempts):
            self._asked = [self.first]
            return self.first.poll(attempts)
        found: dict[Attempt, JobStatus | None] = {}
        self._asked = grouped = self._grouped(attempts)
        for backend, held in grouped.items():
            for attempt, status in zip(held, backend.poll(list(held.values())), strict=True):
                # Only the first compute's nodes are judged, and the other's may have the same names.
                found[attempt] = replace(status, node="") if status and attempt.elsewhere else status
        return [found[attempt] for attempt in attempts]

    def is_up_to_date(self) -> bool:
        return all(backend.is_up_to_date() for backend in self._asked)

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        # What moved costs money, so it goes first.
        grouped = self._grouped(attempts)
        for backend in sorted(grouped, key=lambda backend: backend is self.first):
            backend.cancel(list(grouped[backend].values()))

    def withdraw(self, attempt: Attempt) -> bool:
        return self._ask(attempt, lambda backend, at: backend.withdraw(at))

    def billed_seconds(self, attempt: Attempt, status: JobStatus) -> float | None:
        return self._ask(attempt, lambda backend, at: backend.billed_seconds(at, status))

    def release(self) -> bool:
        return sum(backend.release() for backend in (self.first, *self._others.values())) > 0

    def usage(self, attempts: Sequence[Attempt]) -> dict[str, float]:
        figures = (backend.usage(list(held.values())) for backend, held in self._grouped(attempts).items())
        return {name: value for own in figures for name, value in own.items()}

    def read_log(self, attempt: Attempt, cursor: str | None) -> tuple[bytes, str | None]:
        return self._ask(attempt, lambda backend, at: backend.read_log(at, cursor))

    def log_tail(self, attempt: Attempt) -> bytes:
        return self._ask(attempt, lambda backend, at: backend.log_tail(at))

    def metrics_beyond_log(self, attempt: Attempt) -> dict[str, float]:
        return self._ask(attempt, lambda backend, at: backend.metrics_beyond_log(at))

    def log_location(self, attempt: Attempt) -> str:
        return self._ask(attempt, lambda backend, at: backend.log_location(at))

    def output_location(self, attempt: Attempt) -> str:
        return self._ask(attempt, lambda backend, at: backend.output_location(at))

    def model_location(self, attempt: Attempt) -> str:
        return self._ask(attempt, lambda backend, at: backend.model_location(at))

    def repeat_script(self, job_id: str, model_location: str) -> str:
        return self.first.repeat_script(job_id, model_location)

    def fetch_model(self, location: str, destination: Path) -> None:
        self.first.fetch_model(location, destination)

    def _ask(self, attempt: Attempt, verb: Callable[[Backend, Attempt], T]) -> T:
        return verb(*self.holding(attempt))

    def _grouped(self, attempts: Sequence[Attempt]) -> dict[Backend, dict[Attempt, Attempt]]:
        grouped: dict[Backend, dict[Attempt, Attempt]] = defaultdict(dict)
        for attempt in attempts:
            backend, there = self.holding(attempt)
            grouped[backend][attempt] = there
        return grouped

    def _planned(self, submission: Submission) -> tuple[Backend, Submission]:
        backend, there = self.holding(submission.attempt)
        given = self._given(submission.attempt)
        if not given:
            return backend, Submission(there, submission.work)
        return given.planner or backend, Submission(there, given.planned(submission.work))

    def _given(self, attempt: Attempt) -> Overflow | None:
        """The overflow, if the attempt is on it."""
        given, elsewhere = self.overflow, attempt.elsewhere
        return given if given and elsewhere and given.elsewhere.place == elsewhere.place else None

    def _submit_elsewhere(self, submission: Submission) -> None:
        if not (given := self._given(attempt := submission.attempt)):
            Withdrawal.publish(self.files, {attempt.path("withdrawal.json"): Withdrawal(to=None)})
            self.withdraw(attempt)
            return
        assert self._run
        work = given.prepared(submission.work)
        backend, there = self.holding(attempt)
        backend.prepare(work, self._run)
        # So that `jobs list` and `jobs cancel` find it there too. They count attempts from the first.
        copies = [there.model_copy(update={"number": number}) for number in range(1, there.number + 1)]
        Attempt.publish(backend.files, {copy.path("attempt.json"): copy for copy in copies})
        backend.submit([Submission(there, work)])
