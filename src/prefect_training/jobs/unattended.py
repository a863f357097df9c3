"""The jobs that a run has started and is not waiting for, so that cancelling the run can still stop them."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from prefect_training.jobs.backend import Backend
from prefect_training.jobs.records import Verdict, all_latest_attempts, write_off
from prefect_training.jobs.run import Run
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.jobs.tracked import Tracked


class Unattended:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # One back end for each place, as each may hold a source snapshot.
        self._backends: dict[str, Backend] = {}
        self._jobs: dict[str, tuple[Tracked, str, Run, Any]] = {}
        # The places where earlier executions may have left jobs, and the jobs that this one has come to.
        self._inherited: dict[str, tuple[Run, Any]] = {}
        self._met: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._jobs or self._inherited)

    def inherit(self, backend: Backend, run: Run, owner: Any) -> None:
        place = backend.place
        with self._lock:
            self._backends.setdefault(place, backend)
            self._inherited.setdefault(place, (run, owner))

    def add(self, jobs: Iterable[Tracked], backend: Backend, run: Run, owner: Any) -> None:
        for job in jobs:
            place = backend.place
            with self._lock:
                self._backends.setdefault(place, backend)
                self._jobs[job.attempt.identity] = (job, place, run, owner)

    def discard(self, jobs: Iterable[Tracked]) -> None:
        with self._lock:
            for job in jobs:
                self._jobs.pop(job.attempt.identity, None)
                self._met.add(job.attempt.identity)

    def take(self, wanted: Callable[[Any], bool]) -> list[Callable[[], None]]:
        """Forget the jobs whose owner is wanted. Returns the calls that stop them."""
        places: dict[str, tuple[Run, list[Tracked]]] = {}
        with self._lock:
            for identity, (job, place, run, owner) in list(self._jobs.items()):
                if wanted(owner):
                    places.setdefault(place, (run, []))[1].append(job)
                    del self._jobs[identity]
            stops: list[Callable[[], None]] = [
                partial(_reporting, run, partial(_stop, self._backends[place], run, jobs))
                for place, (run, jobs) in places.items()
            ]
            for place, (run, owner) in list(self._inherited.items()):
                if wanted(owner):
                    stop = partial(_stop_inherited, self._backends[place], run, frozenset(self._met))
                    stops.append(partial(_reporting, run, stop))
                    del self._inherited[place]
        return stops


def _stop(backend: Backend, run: Run, jobs: list[Tracked]) -> None:
    Supervisor(backend, run).stop(jobs)


def _stop_inherited(backend: Backend, run: Run, met: frozenset[str]) -> None:
    attempts = all_latest_attempts(backend.files)
    unmet = [attempt for attempt in attempts if attempt.scope == run.scope and attempt.identity not in met]
    statuses = zip(unmet, backend.poll(unmet) if unmet else [], strict=True)
    if alive := [attempt for attempt, status in statuses if not (status and status.state.ended)]:
        write_off(backend.files, dict.fromkeys(alive, Verdict(execution=run.execution, reason="cancelled")))
        backend.cancel(alive)
        run.log.warning(f"Cancelled from before the retry: {', '.join(a.job_name for a in alive)}.")


def _reporting(run: Run, stop: Callable[[], None]) -> None:
    try:
        stop()
    except Exception as error:
        # This runs beside the flow, where nobody could catch it.
        run.log.error(f"{error} Some jobs may still be running: see `prefect-training jobs list`.")
