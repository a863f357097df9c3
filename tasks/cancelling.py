"""Stopping a flow run's jobs from its id alone.

The server has a note of each compute that the run used, and each compute has the record of its jobs.
"""

from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.exceptions import ObjectNotFound
from prefect.logging import get_logger

from prefect_training.blocks.compute import Compute, from_note
from prefect_training.errors import InvalidInput, TrainingError
from prefect_training.jobs.identity import digest
from prefect_training.jobs.run import Run
from prefect_training.jobs.stopping import stop_run

_NOTE_PREFIX = "training-compute-"
# The most that the server gives in one page.
_MOST_NOTES = 200


def note_of(compute: Compute) -> str:
    return compute.note()


def send_note(client: SyncPrefectClient, run_id: UUID, note: str) -> None:
    try:
        client.create_flow_run_input(run_id, _NOTE_PREFIX + digest(note)[:16], note)
    except httpx.HTTPStatusError as error:
        if error.response.status_code != httpx.codes.CONFLICT:
            raise


def has_used_a_compute(run_id: UUID) -> bool:
    with get_client(sync_client=True) as client:
        return bool(client.filter_flow_run_input(run_id, _NOTE_PREFIX, 1, set()))


def cancel_run(run_id: UUID | str, *computes: Compute) -> list[str]:
    """Stop every job that a flow run has started or attached to, and return their names.

    It needs no process of the run's, so a clean-up can call it. The run's state is left as it is. `computes`
    are looked at besides those that the server knows the run to have used.
    """
    try:
        run_id = UUID(str(run_id).strip())
        with get_client(sync_client=True) as client:
            client.read_flow_run(run_id)
    except (ValueError, ObjectNotFound):
        raise InvalidInput(
            f"There is no flow run with the id {str(run_id)!r}. See `prefect flow-run ls`, "
            "or find its jobs with `prefect-training jobs list`."
        ) from None
    return stop_jobs_of(run_id, Run(str(run_id), log=get_logger("prefect_training")), computes)


def stop_jobs_of(
    run_id: UUID, run: Run, known: Iterable[Compute], sparing: Collection[str] = ()
) -> list[str]:
    """A compute that is slow or cannot be reached holds up no other, and neither does the server."""

    def stop_on(compute: Compute | str) -> list[str]:
        backend = (compute if isinstance(compute, Compute) else from_note(compute)).routed()
        return stop_run(backend, run, str(run_id), sparing)

    def read_notes() -> set[str]:
        with get_client(sync_client=True) as client:
            notes = client.filter_flow_run_input(run_id, _NOTE_PREFIX, _MOST_NOTES, set())
        return {note.value for note in notes}

    computes = {note_of(compute): compute for compute in known}
    with ThreadPoolExecutor(_MOST_NOTES) as pool:
        stops = [pool.submit(copy_context().run, stop_on, compute) for compute in computes.values()]
        noted = pool.submit(copy_context().run, read_notes)
        for note in set() if noted.exception() else noted.result() - computes.keys():
            stops.append(pool.submit(copy_context().run, stop_on, note))
    failures = [noted.exception(), *(step.exception() for step in stops)]
    if errors := [str(error) for error in failures if error]:
        raise TrainingError(
            f"{' '.join(errors)} Some jobs may still be running: see `prefect-training jobs list`."
        )
    return sorted({name for step in stops for name in step.result()})
