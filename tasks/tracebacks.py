"""Our errors explain themselves, so a deployed run's page shows each once and without a traceback."""

import logging
import os
from weakref import WeakSet

from prefect.context import FlowRunContext
from prefect.exceptions import TerminationSignal

from prefect_training.errors import TrainingError
from prefect_training.tasks.watch import is_being_cancelled

_TERMINATED = "Crash detected! Execution was aborted by a termination signal"
_shown: WeakSet[TrainingError] = WeakSet()


def _is_deployed() -> bool:
    context = FlowRunContext.get()
    return "PREFECT__FLOW_RUN_ID" in os.environ or bool(
        context and context.flow_run and context.flow_run.deployment_id
    )


def _shorten(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if not isinstance(error, TrainingError | KeyboardInterrupt | TerminationSignal) or not _is_deployed():
        return True
    record.exc_info = record.exc_text = None
    if not isinstance(error, TrainingError):
        return True
    record.msg, record.args = "%s: %s", (type(error).__name__, str(error))
    first = error not in _shown
    _shown.add(error)
    return first


def _call_a_cancel_no_crash(record: logging.LogRecord) -> bool:
    """Cancel ends a deployed run with SIGTERM, which Prefect takes for a crash of the task under way."""
    context = FlowRunContext.get()
    run = context and context.flow_run
    if run and str(record.msg).startswith(_TERMINATED) and is_being_cancelled(run.id):
        record.levelno, record.levelname = logging.INFO, "INFO"
        record.msg = "Stopped, as the run was cancelled. Prefect marks such a task Crashed."
    return True


def shorten_our_errors() -> None:
    for name in ("prefect.flow_runs", "prefect.task_runs", "prefect.engine"):
        logging.getLogger(name).addFilter(_shorten)
        logging.getLogger(name).addFilter(_call_a_cancel_no_crash)
