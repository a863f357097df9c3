"""A search on its run's page while it goes on, written from a thread so that no trial waits for it."""

import re
import threading
import time
from contextvars import copy_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from prefect_training.jobs.run import Run
from prefect_training.tasks.artifacts import SoleArtifact, in_a_run
from prefect_training.tuning.leaderboard import has_curves, live_report, progress_of
from prefect_training.tuning.result import TuningFailed, TuningResult

_SECONDS_BETWEEN_WRITES = 5.0
# Also before the first: a search that is over sooner never imports matplotlib for it.
_SECONDS_BETWEEN_PLOTS = 20.0
# How long the last write is waited for: after a search, and when the run is being stopped.
_SECONDS_TO_FINISH, _SECONDS_TO_LEAVE = 30.0, 2.0


def leaderboard_key(result: TuningResult) -> str:
    return f"{result.name}-leaderboard"


def search_of(result: TuningResult) -> str:
    """On SageMaker, a tuning job that continues another has that one's name and a number."""
    return re.sub(r"(-[0-9a-f]{10})-\d{1,4}$", r"\1", result.id)


class LivePage:
    """Keeps a progress bar and a leaderboard up with the latest result. Earlier ones are dropped."""

    def __init__(self, budget: int, run: Run) -> None:
        self._budget, self._log = budget, run.log
        self._latest: TuningResult | None = None
        self._written: TuningResult | None = None
        self._plotted: TuningResult | None = None
        self._next_plot = time.monotonic() + _SECONDS_BETWEEN_PLOTS
        self._artifacts: tuple[SoleArtifact, SoleArtifact] | None = None
        self._has_begun, self._is_over = threading.Event(), threading.Event()
        self._is_given_up = self._is_failing = False
        self._thread = threading.Thread(target=copy_context().run, args=(self._follow,), daemon=True)

    def __enter__(self) -> Self:
        if in_a_run():
            self._thread.start()
        return self

    def show(self, result: TuningResult) -> None:
        self._latest = result
        self._has_begun.set()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, TuningFailed):
            self.show(error.result)
        self._is_over.set()
        self._has_begun.set()
        if self._thread.is_alive():
            self._thread.join(
                _SECONDS_TO_FINISH if isinstance(error, TuningFailed | None) else _SECONDS_TO_LEAVE
            )
        self._is_given_up = True

    def _follow(self) -> None:
        self._has_begun.wait()
        with TemporaryDirectory() as folder:
            curves = Path(folder, "curves.png")
            while not self._is_over.is_set():
                self._update(curves, plots=time.monotonic() >= self._next_plot)
                self._is_over.wait(_SECONDS_BETWEEN_WRITES)
            self._update(curves, plots=curves.exists())

    def _update(self, curves: Path, plots: bool) -> None:
        if (result := self._latest) is None:
            return
        try:
            if plots and result is not self._plotted and has_curves(result):
                from prefect_training.tuning.plots import plot_curves

                self._plotted, self._written = result, None
                self._next_plot = time.monotonic() + _SECONDS_BETWEEN_PLOTS
                plot_curves(result, curves)
            if result is not self._written:
                self._write(result, [curves] if curves.exists() else [])
                self._written, self._is_failing = result, False
        except Exception as error:
            if not (self._is_failing or self._is_given_up):
                self._log.warning(f"Could not update the run's page: {error}")
            self._is_failing = True

    def _write(self, result: TuningResult, images: list[Path]) -> None:
        bar, board = self._artifacts = self._artifacts or (
            SoleArtifact("progress", search_of(result)),
            SoleArtifact("markdown", search_of(result), leaderboard_key(result)),
        )
        share, words = progress_of(result, self._budget)
        bar.write(100 * share, words)
        report = live_report(result, words, images)
        # By now the final report may be in its place.
        if not self._is_given_up:
            board.write_report(report)
