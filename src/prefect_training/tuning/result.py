"""What a search found, in the same form on every back end."""

import operator
from datetime import datetime
from typing import Literal

from pydantic import ConfigDict, Field, JsonValue, computed_field

from prefect_training.errors import TrainingError
from prefect_training.jobs.description import Lasting
from prefect_training.jobs.records import Record
from prefect_training.tuning.description import Direction
from prefect_training.tuning.space import Range


class Trial(Lasting):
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
    # How many values of the objective it printed. None where that is not known.
    steps: int | None = None
    # Those values by step, from 1: the finite ones, and of many only an even choice.
    curve: dict[int, float] = Field(default_factory=dict, repr=False)
    # The id of the search that ran it, if it was carried over.
    learned_from: str = ""
    # The block on which it ran, and what all of its attempts were billed.
    compute: str = ""
    cost: float = 0

    def __eq__(self, other: object) -> bool:
        """Without the steps, the curve and the compute, so that a trial equals what format 1 stored of it."""
        same: dict[str, object] = {"steps": None, "curve": {}, "compute": ""}
        return isinstance(other, Trial) and vars(self) | same == vars(other) | same

    @property
    def fault(self) -> str:
        """Why it failed, in one line."""
        return f"{self.error.partition(chr(10))[0]} {self.cause}".strip()


class TuningResult(Record):
    """A search as far as it has come: its trials, the best of them and what they cost."""

    name: str
    # What `download_best_model` and the compute know this search by.
    id: str
    # The first of the objectives.
    objective: str
    direction: Direction
    # The others' values are among each trial's metrics.
    other_objectives: dict[str, Direction] = Field(default_factory=dict)
    strategy: str
    space: dict[str, Range]
    trials: list[Trial]
    # While the search goes on: the trials under way.
    running: list[Trial] = Field(default_factory=list, exclude=True)
    # How many trials it is to have, those carried over included. None where that is not known.
    budget: int | None = None
    # What is billed so far, and the most that the jobs which are not can add to it.
    cost: float = 0
    reserved: float = 0
    max_cost: float | None = None
    # The back end's own figures, such as billable hours, by the name shown in the report.
    usage: dict[str, float] = Field(default_factory=dict)

    @property
    def objectives(self) -> dict[str, Direction]:
        return {self.objective: self.direction, **self.other_objectives}

    @property
    def ranked(self) -> list[Trial]:
        """The completed trials, best first. Other objectives break a tie, and then the earlier wins."""
        scored = [trial for trial in self.trials if trial.state == "completed" and trial.value is not None]
        return sorted(scored, key=lambda trial: (self._losses(trial), trial.number))

    @property
    def pareto_front(self) -> list[Trial]:
        """The completed trials that no other equals in every objective and beats in one, best first."""
        front: list[tuple[Trial, list[float]]] = []
        for trial in self.ranked:
            own = self._losses(trial)
            if not any(theirs != own and all(map(operator.le, theirs, own)) for _, theirs in reversed(front)):
                front.append((trial, own))
        return [trial for trial, _ in front]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def pareto(self) -> list[int]:
        """The front as trials' numbers, for result.json. Empty with one objective."""
        return [trial.number for trial in self.pareto_front] if self.other_objectives else []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def cost_by_compute(self) -> dict[str, float]:
        """Of the trials that have ended. Empty for a free search."""
        costs: dict[str, float] = {}
        for trial in self.trials if self.cost else ():
            costs[trial.compute] = costs.get(trial.compute, 0) + trial.cost
        return costs

    def _losses(self, trial: Trial) -> list[float]:
        first = trial.value or 0
        losses = [first if self.direction == "minimize" else -first]
        for name, direction in self.other_objectives.items():
            losses.append(trial.metrics[name] if direction == "minimize" else -trial.metrics[name])
        return losses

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
