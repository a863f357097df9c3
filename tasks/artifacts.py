"""Showing things on the run's page. A server that cannot be reached never fails the work itself."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast
from uuid import UUID

from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact
from prefect.context import FlowRunContext, TaskRunContext

from prefect_training.jobs.identity import slug
from prefect_training.tasks.runs import current_run

if TYPE_CHECKING:
    from prefect_training.reporting.report import Report


def _in_a_run() -> bool:
    return bool(FlowRunContext.get() or TaskRunContext.get())


@contextmanager
def _best_effort() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        current_run().log.warning(f"Could not update the run's page: {error}")


def show_report(report: Report, key: str) -> None:
    if _in_a_run():
        with _best_effort():
            markdown = report.markdown()
            title = markdown.partition("\n")[0].removeprefix("# ")
            create_markdown_artifact(markdown, key=slug(key), description=title)


class ProgressBar:
    """A progress artifact. `description` is markdown."""

    def __init__(self) -> None:
        self._artifact_id: UUID | None = None

    def show(self, fraction: float, description: str) -> None:
        if not _in_a_run():
            return
        percent = min(100.0, 100 * fraction)
        with _best_effort():
            if self._artifact_id:
                update_progress_artifact(self._artifact_id, percent, description=description)
            else:
                self._artifact_id = cast(UUID, create_progress_artifact(percent, description=description))
