"""What a training produced."""

from typing import Self

from pydantic import JsonValue

from prefect_training.jobs.backend import Backend
from prefect_training.jobs.logs import LogReader
from prefect_training.jobs.states import JobResult
from prefect_training.jobs.tracked import Tracked
from prefect_training.training.description import Training
from prefect_training.training.metrics import Metrics


class TrainingResult(JobResult):
    """`model` is a location on the compute; `download_model` brings it to the worker."""

    model: str
    hyperparameters: dict[str, JsonValue]
    # Every value that each metric took, in the order printed.
    history: dict[str, list[float]]

    @property
    def metrics(self) -> dict[str, float]:
        """The last value of each metric that was printed."""
        return {name: values[-1] for name, values in self.history.items() if values}

    @classmethod
    def of(cls, job: Tracked, backend: Backend) -> Self:
        assert job.result
        assert isinstance(job.work, Training)
        metrics = Metrics(job.work.metrics)
        for attempt in (*job.attempt.continued, job.attempt):
            metrics.read(LogReader(backend, attempt).new_lines(ended=True))
        return cls(
            **dict(job.result),
            model=backend.model_location(job.attempt),
            hyperparameters=job.work.hyperparameters,
            history=metrics.history,
        )
