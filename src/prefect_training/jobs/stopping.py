"""Stopping jobs, and the record from which a run's jobs are found without the run."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

from prefect_training.errors import TrainingError, TransientError
from prefect_training.jobs.backend import Backend
from prefect_training.jobs.files import Files, Unwritable, not_shown_yet
from prefect_training.jobs.identity import digest
from prefect_training.jobs.narrator import first_few
from prefect_training.jobs.records import Attempt, Record, WriteOff, latest_attempts, write_off
from prefect_training.jobs.run import Run
from prefect_training.jobs.states import JobState

_STOP_WAIT_SECONDS = 12.0


class _RunJobs(Record):
    """Jobs that a run has come to: the number of the attempt that it met, by the job's folder."""

    attempts: dict[str, int]


def record_jobs(files: Files, run_ids: Sequence[str], attempts: Sequence[Attempt]) -> None:
    """Call before they are submitted, so that no job of the run is ever missing from its record."""
    numbers = {attempt.folder: attempt.number for attempt in attempts}
    places = [f"{files.root}/runs/{run_id}/{digest(numbers)[:16]}.json" for run_id in run_ids if numbers]
    _RunJobs.publish(files, dict.fromkeys(places, _RunJobs(attempts=numbers)))


def recorded_jobs(files: Files, run_id: str) -> dict[str, int]:
    """The folders of a run's jobs, each with the last attempt that the run met."""
    folder, met = f"{files.root}/runs/{run_id}", dict[str, int]()
    names = [name for name in files.names(folder) if name.endswith(".json")]
    for record in filter(None, _RunJobs.read(files, [f"{folder}/{name}" for name in names])):
        met |= {job: max(number, met.get(job, 0)) for job, number in record.attempts.items()}
    return met


def living_jobs(backend: Backend, run_id: str, sparing: Collection[str] = ()) -> list[Attempt]:
    """The run's jobs that have not ended, other than those whose folders are in `sparing`."""
    files, met = backend.files, recorded_jobs(backend.files, run_id)
    folders = [job for job in met if job not in sparing]
    # A network file system may deny a record for a minute. Listing its folder mostly puts an end to that.
    for _ in range(2):
        latest = latest_attempts(files, folders)
        # An attempt that continues none of ours was begun by another run with the same key.
        own = [at for job, at in latest.items() if at.number - len(at.retried) <= met[job]]
        polled = zip(own, backend.poll(own) if own else [], strict=True)
        states = {at.folder: status.state if status else JobState.PENDING for at, status in polled}
        if not (hidden := next(_hidden_attempts(files, folders, latest, states), "")):
            return [attempt for attempt in own if not states[attempt.folder].ended]
    raise not_shown_yet(hidden)


def _hidden_attempts(
    files: Files, folders: Sequence[str], latest: Mapping[str, Attempt], states: Mapping[str, JobState]
) -> Iterator[str]:
    """Records that are listed, and come after the latest that could be read."""
    for folder in folders:
        if (state := states.get(folder)) is None or (state.ended and state is not JobState.COMPLETED):
            name = f"{latest[folder].number + 1 if folder in latest else 1}.attempt.json"
            if name in files.names(folder):
                yield f"{folder}/{name}"


def stop_run(backend: Backend, run: Run, run_id: str, sparing: Collection[str] = ()) -> list[str]:
    """Stop a run's living jobs and clear up after its ended ones. Returns the names of the living."""
    alive = living_jobs(backend, run_id, sparing)
    if names := [attempt.job_name for attempt in alive]:
        stop(backend, run, alive, first_few(names))
        # A cache may have shown an attempt as alive whose job had gone on to the next.
        numbers = {attempt.folder: attempt.number for attempt in alive}
        again = living_jobs(backend, run_id, sparing)
        if later := [at for at in again if at.number > numbers.get(at.folder, at.number)]:
            stop(backend, run, later, first_few([attempt.job_name for attempt in later]))
    if recorded_jobs(backend.files, run_id):
        backend.release()
    return names


def cancel(backend: Backend, run: Run, attempts: Sequence[Attempt]) -> None:
    """Ask the jobs to stop, and let the next execution start them again."""
    if attempts:
        verdict = WriteOff(execution=run.execution, reason="cancelled")
        # These jobs may be what fills the disk, so they stop all the same.
        with suppress(Unwritable):
            write_off(backend.files, dict.fromkeys(attempts, verdict))
        backend.cancel(attempts)


def stop(backend: Backend, run: Run, attempts: Sequence[Attempt], names: str) -> None:
    """Cancel the jobs, and stay a little to see them stop. Works while the run itself is stopping."""
    # Ctrl-C also ends a `| tee`, and Prefect's console handler exits on a broken pipe.
    with suppress(SystemExit):
        run.log.warning(f"Cancelling {names}.")
    deadline = run.clock.seconds() + _STOP_WAIT_SECONDS
    cancelled = False
    while run.clock.seconds() < deadline:
        with suppress(TransientError):
            if not cancelled:
                cancel(backend, run, attempts)
                cancelled = True
            if all(status is None or status.state.ended for status in backend.poll(attempts)):
                return
        run.clock.nap(backend.poll_interval)
    if not cancelled:
        raise TrainingError(f"Could not cancel {names}. Use `prefect-training jobs cancel`.")
