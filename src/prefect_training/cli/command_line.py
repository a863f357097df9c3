"""What commands share: short errors, patience with a temporary server, and tables."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import cyclopts
import httpx
from prefect.exceptions import ParameterTypeError
from prefect.settings import get_current_settings, temporary_settings

from prefect_training.errors import InvalidInput, TrainingError, explained_exit

# Prefect's own 20 s is too short for a cold or busy machine.
_SERVER_START_SECONDS = 300


def _without_repeats(record: logging.LogRecord) -> bool:
    """Our errors explain themselves once, at the end; Prefect would add a traceback at every level."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, TrainingError | KeyboardInterrupt)


@contextmanager
def explained_server_errors(otherwise: str) -> Iterator[None]:
    url = get_current_settings().api.url
    try:
        yield
    except httpx.TransportError as error:
        raise TrainingError(f"Cannot reach Prefect at {url} ({error}). Start it, or {otherwise}.") from None
    except httpx.HTTPStatusError as error:
        advice = (
            "It is busy or out of order. Wait a little, and run this again."
            if error.response.is_server_error
            else "Check PREFECT_API_URL, which ends in /api, and your credentials."
        )
        raise TrainingError(
            f"Prefect at {url} answered {error.response.status_code}: {error.response.text[:300]}\n{advice}"
        ) from None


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


def table(rows: Sequence[Mapping[str, object]], columns: Sequence[str] = ()) -> str:
    """One line for each row, however narrow the terminal. `columns` are the first row's keys if unset."""
    columns = columns or list(rows[0])
    cells = [[column.upper() for column in columns]]
    cells += [[" ".join(str(row[column]).split()) for column in columns] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
