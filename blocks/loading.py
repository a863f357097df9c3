"""Saying why a saved block did not load."""

import logging

from prefect.exceptions import ObjectNotFound, ParameterTypeError
from pydantic import ValidationError


def why_not_loaded(error: BaseException) -> str | None:
    """`error` is what one of Prefect's `load` methods raised."""
    if isinstance(error.__context__, ObjectNotFound):
        return (
            f"A saved block that this run names was deleted, or is on another server ({error}). "
            "A new block of the same name does not take its place: pick one again, "
            'with "Copy to new run" or in the deployment\'s parameters.'
        )
    if isinstance(error.__cause__, ValidationError):
        faults = (
            ": ".join([*map(str, fault["loc"][:1]), fault["msg"].removeprefix("Value error, ")])
            for fault in error.__cause__.errors()
        )
        which = str(error).partition(" due to ")[0]
        return f"{which}: {'; '.join(faults)}. Edit it on the UI's Blocks page."
    return None


def _add_cause(record: logging.LogRecord) -> bool:
    for error in record.args if isinstance(record.args, tuple) else ():
        if isinstance(error, ParameterTypeError) and error.__cause__:
            error.args = (why_not_loaded(error.__cause__) or str(error),)
    return True


def explain_picked_blocks() -> None:
    """Prefect loads a picked block before any of the flow's code runs, and leaves the cause out of its
    error. It logs that error before it makes the run's state from it, so a filter can mend both."""
    logging.getLogger("prefect.engine").addFilter(_add_cause)
