"""What a flow's command prints. The run's page has the whole log all the same."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from prefect.logging.handlers import PrefectConsoleHandler
from prefect.settings import get_current_settings
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

# As a log call's `extra`: a command leaves this line to the run's page.
DETAIL = {"detail": True}

_terminal: ContextVar[Console | None] = ContextVar("terminal", default=None)


class _Plain(logging.Formatter):
    """The time and the message, and the level only if it is a warning or worse."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.capitalize()}: " if record.levelno > logging.INFO else ""
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{record.message}"


def _is_news(record: logging.LogRecord) -> bool:
    """A failed state only repeats the error with which the command ends."""
    routine = str(record.msg).startswith(("Beginning flow run", "Finished in state"))
    return not (routine or getattr(record, "detail", False))


def _user_has_set_up_logging() -> bool:
    settings = get_current_settings()
    names = [*os.environ, *settings.to_environment_variables(exclude_unset=True)]
    return (
        any(name.startswith("PREFECT_LOGGING_") and "_TO_API_" not in name for name in names)
        or settings.debug_mode
        or bool(settings.logging.config_path and settings.logging.config_path.exists())
    )


@contextmanager
def quiet_console() -> Iterator[None]:
    handler = next((h for h in logging.getLogger().handlers if isinstance(h, PrefectConsoleHandler)), None)
    if handler is None or _user_has_set_up_logging():
        yield
        return
    formatter = handler.formatter
    handler.setFormatter(_Plain())
    handler.addFilter(_is_news)
    is_terminal = handler.console.file.isatty() and handler.console.is_interactive
    token = _terminal.set(handler.console if is_terminal else None)
    try:
        yield
    finally:
        _terminal.reset(token)
        handler.removeFilter(_is_news)
        handler.setFormatter(formatter)


@contextmanager
def terminal_bar(words: str) -> Iterator[Callable[[float, str], None] | None]:
    """Yields a function of the share that is done and the words beside it, or None if no bar can be drawn."""
    if (console := _terminal.get()) is None:
        yield None
        return
    # Prefect's console has none of rich's own styles.
    colours = BarColumn(20, style="grey23", complete_style="cyan", finished_style="green", pulse_style="cyan")
    columns = colours, TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=False)
    with bar:
        # A command that is killed could not show it again.
        console.show_cursor()
        task = bar.add_task(words, total=None)
        yield lambda share, words: bar.update(task, total=1, completed=share, description=words, refresh=True)
