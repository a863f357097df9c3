"""The current Prefect run, as the supervisor needs it: scope, execution, log, and whether it is stopping."""

import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from uuid import UUID, uuid4

from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import StateType
from prefect.context import FlowRunContext, TaskRunContext
from prefect.exceptions import TerminationSignal
from prefect.logging import get_logger, get_run_logger
from prefect.runtime import flow_run as runtime

from prefect_training.errors import InvalidInput
from prefect_training.jobs.failures import RunCancelled
from prefect_training.jobs.run import Run

_SECONDS_BETWEEN_LOOKS = 2.0


class _ServerState:
    """One look at the server serves all the waiting tasks of a flow run."""

    def __init__(self, flow_run_ids: frozenset[UUID]) -> None:
        self._flow_run_ids = flow_run_ids
        self._looking = threading.Lock()
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        self.cancelling = False

    def look(self, *, now: bool = False) -> bool:
        if (now or time.monotonic() > self._next_look) and self._looking.acquire(blocking=now):
            try:
                # A state that cannot be read is no cancel.
                with (
                    suppress(Exception),
                    get_client(sync_client=True, httpx_settings={"timeout": 5}) as client,
                ):
                    states = [client.read_flow_run(run_id).state_type for run_id in self._flow_run_ids]
                    self.cancelling |= StateType.CANCELLING in states
            finally:
                self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
                self._looking.release()
        return self.cancelling


@lru_cache(maxsize=128)
def _server_state(flow_run_ids: frozenset[UUID], execution: str) -> _ServerState:
    return _ServerState(flow_run_ids)


def _main_thread_signal() -> BaseException | None:
    """Ctrl-C and SIGTERM reach only the main thread, which then waits for the threads of mapped tasks."""
    handled = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error = handled[1] if isinstance(handled, tuple) else handled
    return error if isinstance(error, KeyboardInterrupt | TerminationSignal) else None


@dataclass
class PrefectRun(Run):
    server_state: _ServerState | None = None
    deployed: bool = False

    def raise_if_stopping(self) -> None:
        if self.server_state and self.server_state.look():
            raise RunCancelled("The flow run was cancelled.")
        if threading.current_thread() is not threading.main_thread() and (error := _main_thread_signal()):
            raise (
                TerminationSignal(error.signal) if isinstance(error, TerminationSignal) else KeyboardInterrupt
            )

    def wants_jobs_stopped(self, error: BaseException) -> bool:
        # Ctrl-C on `serve` or on a worker is a restart, and Cancel arrives as the same SIGTERM as a restart.
        if isinstance(error, KeyboardInterrupt) and not self.deployed:
            return True
        return bool(self.server_state and self.server_state.look(now=True))

    def how_to_resume(self) -> str:
        return "Retry this run to re-attach" if self.deployed else super().how_to_resume()


def current_run(key: str | None = None) -> Run:
    """The scope is `key` if given, else the root flow run, so every kind of retry meets the same jobs."""
    if key is not None and not key.strip():
        raise InvalidInput("key is empty. Give a name that a later run can repeat, or leave it out.")
    flow_context, task_context = FlowRunContext.get(), TaskRunContext.get()
    if not (flow_context and flow_context.flow_run):
        execution = str(task_context.task_run.id if task_context else uuid4())
        return PrefectRun(key or execution, execution, get_logger("prefect_training"))
    flow_run = flow_context.flow_run
    root_id, deployed = flow_run.id, bool(flow_run.deployment_id)
    if flow_run.parent_task_run_id:
        root_id = UUID(str(runtime.root_flow_run_id))
        with get_client(sync_client=True) as client:
            deployed |= bool(client.read_flow_run(root_id).deployment_id)
    execution = f"{flow_run.id}/{flow_run.run_count}"
    server_state = _server_state(frozenset({flow_run.id, root_id}), execution)
    return PrefectRun(key or str(root_id), execution, get_run_logger(), server_state, deployed)
