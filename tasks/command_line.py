"""Running a function that uses Prefect as a command: short errors, and a patient temporary server."""

import logging
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

import cyclopts
from prefect.context import FlowRunContext
from prefect.exceptions import ParameterTypeError
from prefect.settings import get_current_settings, temporary_settings

from prefect_training.errors import InvalidInput, TrainingError, explained_exit
from prefect_training.tasks.console import quiet_console
from prefect_training.tasks.runs import current_run
from prefect_training.tasks.temporary_server import needs_temporary_server, temporary_server

# Prefect's own 20 s is too short for a cold or busy machine.
_SERVER_START_SECONDS = 300
# Letters that spell no word, and that no YAML or JSON reader takes for a number.
_KEY_LETTERS = "bcdfghjkmnpqrstvwxz"


def _without_repeats(record: logging.LogRecord) -> bool:
    """Our errors explain themselves once, at the end; Prefect would add a traceback at every level."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, TrainingError | KeyboardInterrupt)


@contextmanager
def flow_session(key: str | None, check: Callable[[], object], preload: Sequence[str] = ()) -> Iterator[str]:
    """For a command to call its flow in: a quiet console and a server. Yields `key`, or else a short new one.

    `check` raises what the flow would refuse, so that nobody waits for a server to learn of a typing mistake.
    `preload` names slow modules of ours that the flow will need, to import while that server starts.
    """
    if key is None and not FlowRunContext.get():
        key = "".join(secrets.choice(_KEY_LETTERS) for _ in range(8))
    key = current_run(key).scope
    with quiet_console():
        if needs_temporary_server():
            check()
            print("Starting a temporary Prefect server, as PREFECT_API_URL is not set.", file=sys.stderr)
        with temporary_server(lambda: [import_module(f"prefect_training.{name}") for name in preload]):
            yield key


def run_command(name: str, command: Callable[..., object] | cyclopts.App, argv: list[str] | None) -> None:
    """`command`'s parameters are the flags, and its docstring is the help."""
    app = command
    if not isinstance(app, cyclopts.App):
        app = cyclopts.App(name=f"prefect-training {name}", default_command=command, version_flags=[])
    for logger in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(logger).addFilter(_without_repeats)
    patience = max(_SERVER_START_SECONDS, get_current_settings().server.ephemeral.startup_timeout_seconds)
    with explained_exit(), temporary_settings({"server.ephemeral.startup_timeout_seconds": patience}):
        function, arguments, _ = app.parse_args(argv, exit_on_error=True, print_error=True)
        try:
            function(*arguments.args, **arguments.kwargs)
        except ParameterTypeError as error:
            raise InvalidInput(str(error)) from None
        except RuntimeError as error:
            if "Failed to reach API" not in str(error):
                raise
            raise TrainingError(
                f"{error}. Start that server, or unset PREFECT_API_URL to run without one."
            ) from None
