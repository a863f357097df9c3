"""Stopping a flow run's jobs from its id alone.

The server has a note of each compute that the run used, and each compute has the record of its jobs.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextvars import copy_context
from functools import partial
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.exceptions import ObjectNotFound
from prefect.logging import get_logger

from prefect_training.blocks.compute import Compute, from_note
from prefect_training.errors import InvalidInput, TrainingError
from prefect_training.jobs.identity import digest
from prefect_training.jobs.run import Run
from prefect_training.jobs.side_by_side import side_by_side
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

    computes = {note_of(compute): compute for compute in known}
    context, stopped, errors = copy_context(), set[str](), list[str]()

    def all_at_once(steps: Sequence[Callable[[], None]]) -> None:
        def take(step: Callable[[], None]) -> None:
            try:
                context.copy().run(step)
            except Exception as error:
                errors.append(str(error))

        side_by_side(take, steps, len(steps))

    def stop_on(compute: Compute | str) -> None:
        backend = (compute if isinstance(compute, Compute) else from_note(compute)).routed()
        stopped.update(stop_run(backend, run, str(run_id), sparing))

    def stop_on_the_others() -> None:
        with get_client(sync_client=True) as client:
            notes = client.filter_flow_run_input(run_id, _NOTE_PREFIX, _MOST_NOTES, set())
        all_at_once([partial(stop_on, note) for note in {note.value for note in notes} - computes.keys()])

    all_at_once([*(partial(stop_on, compute) for compute in computes.values()), stop_on_the_others])
    if errors:
        raise TrainingError(
            f"{' '.join(errors)} Some jobs may still be running: see `prefect-training jobs list`."
        )
    return sorted(stopped)
