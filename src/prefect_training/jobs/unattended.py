"""The jobs that a run has started and is not waiting for, so that cancelling the run can still stop them."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from prefect_training.jobs.backend import Backend
from prefect_training.jobs.run import Run
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.jobs.tracked import Tracked


class Unattended:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # One back end for each place, as each may hold a source snapshot.
        self._backends: dict[str, Backend] = {}
        self._jobs: dict[str, tuple[Tracked, str, Run, Any]] = {}

    def __bool__(self) -> bool:
        return bool(self._jobs)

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

    def take(self, wanted: Callable[[Any], bool]) -> list[Callable[[], None]]:
        """Forget the jobs whose owner is wanted. Returns, for each place, a call that stops them."""
        places: dict[str, tuple[Run, list[Tracked]]] = {}
        with self._lock:
            for identity, (job, place, run, owner) in list(self._jobs.items()):
                if wanted(owner):
                    places.setdefault(place, (run, []))[1].append(job)
                    del self._jobs[identity]
        return [partial(_stop, self._backends[place], run, jobs) for place, (run, jobs) in places.items()]


def _stop(backend: Backend, run: Run, jobs: list[Tracked]) -> None:
    try:
        Supervisor(backend, run).stop(jobs)
    except Exception as error:
        # This runs beside the flow, where nobody could catch it.
        run.log.error(f"{error} Some jobs may still be running: see `prefect-training jobs list`.")
