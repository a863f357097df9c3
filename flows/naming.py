"""Names that tell runs apart in the UI's lists."""

from collections.abc import Callable
from pathlib import PurePath

from prefect.runtime import flow_run

from prefect_training.archive.sources import without_secrets
from prefect_training.blocks.choice import name_compute
from prefect_training.jobs.work import Work


def named_after(verb: str, *parameters: str, otherwise: str) -> Callable[[], str]:
    """A `flow_run_name` such as "tune boxes on lab: daring-fox", from the first of `parameters` that is set.

    It ends with the name that the run had, which a person may have typed.
    """

    def name() -> str:
        given = flow_run.get_parameters()
        subject = next((_subject(given[name]) for name in parameters if given.get(name)), otherwise)
        place = name_compute(given.get("compute"))
        purpose, earlier = f"{verb} {subject}{place and f' on {place}'}: ", flow_run.get_name() or ""
        # A retried run has been named already.
        return purpose + earlier.removeprefix(purpose)

    return name


def _subject(given: Work | list[str] | str) -> str:
    if isinstance(given, list):
        return _subject(given[0]) + (f" and {len(given) - 1} more" if given[1:] else "")
    if isinstance(given, str):
        return PurePath(without_secrets(given)).name
    return given.label
