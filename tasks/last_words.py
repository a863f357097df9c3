"""A run's log that still works while the process exits, when Prefect's own sender has shut down."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import LogCreate
from prefect.settings import get_current_settings

from prefect_training.jobs.run import Run


class _KeptLines(logging.LoggerAdapter[Any]):
    """Prints each line, and keeps it for the server."""

    def __init__(self, run: Run, run_id: UUID) -> None:
        super().__init__(run.log)
        self._clock, self._run_id = run.clock, run_id
        self.lines: list[LogCreate] = []

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        now, words = self._clock.now(), str(msg)
        self.lines.append(
            LogCreate(name=self.name, level=level, message=words, timestamp=now, flow_run_id=self._run_id)
        )
        self.logger.log(level, words, extra={"send_to_api": False})


@contextmanager
def last_words(run: Run, run_id: UUID, client: SyncPrefectClient) -> Iterator[Run]:
    """The lines are printed at once and sent at the end, so that a slow server delays nothing."""
    log = _KeptLines(run, run_id)
    yield replace(run, log=log)
    if log.lines and get_current_settings().logging.to_api.enabled:
        with suppress(Exception):
            client.create_logs(log.lines)
