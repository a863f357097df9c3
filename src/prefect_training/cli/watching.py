"""Following a search on a terminal or in a pipe. It changes nothing, so Ctrl-C leaves the search alone."""

from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.live import Live
from rich.text import Text

from prefect_training.cli.board import board, headlines, printable, trial_line
from prefect_training.errors import TransientError
from prefect_training.tuning.stored import Standing, StoredSearch

_SECONDS_BETWEEN_LOOKS = 2.0
_MOST_ROWS = 20
# The headlines, the table's heading, a legend and the prompt.
_OTHER_LINES = 7


def follow(search: StoredSearch, console: Console) -> Standing:
    """Until nothing is running or driving it."""
    show = _draw if console.is_terminal and not console.is_dumb_terminal else _tell
    return show(search.key, _looks(search, console), console)


def _looks(search: StoredSearch, console: Console) -> Iterator[Standing]:
    clock, complaint = search.run.clock, ""
    while True:
        began = clock.seconds()
        try:
            yield (standing := search.look())
            if not standing.is_active:
                return
            complaint = ""
        except TransientError as error:
            if complaint != (complaint := str(error)):
                console.out(printable(f"{error} Still trying."), highlight=False)
        # A login node is shared, so a slow look is made less often.
        search.run.sleep(max(_SECONDS_BETWEEN_LOOKS, search.backend.poll_interval, clock.seconds() - began))


def _draw(key: str, looks: Iterable[Standing], console: Console) -> Standing:
    with Live(console=console, auto_refresh=False) as live:
        for standing in looks:
            rows = max(2, min(_MOST_ROWS, console.height - _OTHER_LINES))
            lines = board(key, standing, rows, bars=console.encoding.startswith("utf"))
            live.update(Text("\n".join(lines), no_wrap=True, overflow="ellipsis"), refresh=True)
    return standing


def _tell(key: str, looks: Iterable[Standing], console: Console) -> Standing:
    """The whole board first and last, and between them a line for each thing that changes."""
    told: set[str] | None = None
    for standing in looks:
        result = standing.result
        now = [trial_line(trial, result.objective) for trial in (*result.trials, *result.running)]
        now += headlines(key, standing)
        if told is None or not standing.is_active:
            lines = board(key, standing, _MOST_ROWS, bars=console.encoding.startswith("utf"))
        else:
            lines = [line for line in now if line not in told]
        if lines:
            console.out("\n".join(lines), highlight=False)
        told = set(now)
    return standing
