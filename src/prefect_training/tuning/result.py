"""What a search found, in the same form on every back end."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, computed_field

from prefect_training.errors import TrainingError
from prefect_training.jobs.records import Record
from prefect_training.tuning.description import Direction
from prefect_training.tuning.space import Range


class Trial(BaseModel):
    """`pruned`: ended early for doing badly. `stopped`: ended by the time budget or by a person."""

    model_config = ConfigDict(frozen=True)

    number: int
    state: Literal["completed", "failed", "pruned", "stopped", "running"]
    params: dict[str, JsonValue]
    # The objective: its last value, or the one that its metric's `take` names. Always finite.
    value: float | None = None
    # The same for each metric that has a finite one.
    metrics: dict[str, float] = Field(default_factory=dict)
    job_id: str = ""
    started: datetime | None = None
    seconds: float | None = None
    # Locations on the compute.
    log: str = ""
    model: str = ""
    # Why it failed: how the job ended, the next step and the last lines of its log.
    error: str = ""
    # The script's own last error, in one line.
    cause: str = ""

    @property
    def fault(self) -> str:
        """Why it failed, in one line."""
        return f"{self.error.partition(chr(10))[0]} {self.cause}".strip()


class TuningResult(Record):
    name: str
    # What `download_best_model` and the compute know this search by.
    id: str
    objective: str
    direction: Direction
    strategy: str
    space: dict[str, Range]
    trials: list[Trial]
    # The back end's own figures, such as billable hours, by the name shown in the report.
    usage: dict[str, float] = Field(default_factory=dict)

    @property
    def ranked(self) -> list[Trial]:
        """The completed trials, best first. The earlier wins a tie."""
        sign = 1 if self.direction == "minimize" else -1
        scored = [trial for trial in self.trials if trial.state == "completed" and trial.value is not None]
        return sorted(scored, key=lambda trial: (sign * (trial.value or 0), trial.number))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def best(self) -> Trial | None:
        return next(iter(self.ranked), None)

    def __repr__(self) -> str:
        return f"TuningResult(id={self.id!r}, trials={len(self.trials)}, best={self.best!r})"


class TuningFailed(TrainingError):
    """The search did not finish, or found no best trial. `result` holds the trials that there were."""

    def __init__(self, message: str, result: TuningResult) -> None:
        super().__init__(message, result)
        self.result = result

    def __str__(self) -> str:
        return str(self.args[0])

    def __repr__(self) -> str:
        return f"TuningFailed({str(self).splitlines()[0]!r})"
