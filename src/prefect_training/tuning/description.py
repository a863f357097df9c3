"""The description of a hyperparameter search."""

import math
import os
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from prefect_training.jobs.description import Text
from prefect_training.jobs.units import Duration
from prefect_training.jobs.work import Work
from prefect_training.training.description import Located, ParameterName, Training, TrialFacts
from prefect_training.training.metric import Metric
from prefect_training.training.metrics import written_default
from prefect_training.tuning.space import Float, Range

DEFAULT_TRIALS = 10
_SPELLINGS = {"minimise": "minimize", "min": "minimize", "maximise": "maximize", "max": "maximize"}


def _word(given: object) -> object:
    return _SPELLINGS.get(word := given.strip().lower(), word) if isinstance(given, str) else given


def _listed(given: object) -> object:
    """One word is a list of one, and labels may be written under names: `{data: coco, folds: 5}`."""
    return [given] if isinstance(given, str) else list(given.values()) if isinstance(given, dict) else given


Words = Annotated[tuple[Text, ...], BeforeValidator(_listed)]
Direction = Annotated[Literal["minimize", "maximize"], BeforeValidator(_word)]
Strategy = Annotated[Literal["bayesian", "random", "grid", "hyperband"], BeforeValidator(_word)]


class Tuning(Work):
    """A search for the hyperparameters with which a training does best."""

    # So that a larger budget continues the same search.
    outside_identity: ClassVar[frozenset[str]] = frozenset({"max_trials", "max_time", "max_parallel"})
    first_in_form = ("name", "space", "objective", "direction", "max_trials", "max_parallel", "max_time")

    name: Text = Field("tune", min_length=1, title="Name", description="Shown in logs and in the scheduler.")
    training: Training = Field(title="Training", description="What each trial runs.")
    space: dict[ParameterName, Range] = Field(
        min_length=1,
        title="Search space",
        description='Such as {"lr": {"low": 0.001, "high": 0.1, "log": true}, "optimizer": ["adam", "sgd"]}',
    )
    objective: str = Field(
        min_length=1, title="Objective", description="The metric that ranks trials, printed as NAME=0.5."
    )
    direction: Direction = Field(title="Direction", description="Whether lower or higher is better.")
    strategy: Strategy = Field("bayesian", title="Strategy")
    max_trials: int | None = Field(
        None, ge=1, title="Trials", description=f"{DEFAULT_TRIALS} if unset, or the whole grid."
    )
    max_time: Duration | None = Field(
        None,
        title="Time budget",
        description="Such as 2h or 11:00:00. Trials still running then are stopped.",
    )
    max_parallel: int | None = Field(
        None,
        ge=1,
        validate_default=True,
        title="Parallel trials",
        description="One if unset, but trials that ask for a share of a GPU fill a local machine's GPUs.",
    )
    seed: int | None = Field(
        None, ge=0, lt=2**31, title="Seed", description="Makes the suggestions repeatable."
    )
    early_stopping: bool = Field(
        False, title="Early stopping", description="Stop trials that fall behind the median of earlier ones."
    )
    min_steps: int | None = Field(
        None, ge=1, title="Fewest steps", description="Hyperband lets each trial print this many values."
    )
    max_steps: int | None = Field(
        None, ge=1, title="Most steps", description="For hyperband: how many values a whole trial prints."
    )
    warm_start: Words = Field(
        (), max_length=5, title="Warm start", description="Finished SageMaker tuning jobs to learn from."
    )
    labels: Words = Field(
        (), title="Labels", description="Words for the job's name, such as the data and the algorithm."
    )

    @field_validator("max_parallel")
    @classmethod
    def _one_unless_gpus_are_shared(cls, given: int | None, info: ValidationInfo) -> int | None:
        training = info.data.get("training")
        return given or (None if training and training.resources.gpu_share else 1)

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.training.metrics and self.objective not in self.training.metrics:
            raise ValueError(
                f"objective {self.objective!r} is not among training.metrics "
                f"({', '.join(self.training.metrics)}); name one of those, or add its pattern"
            )
        self.training.check_names("space", self.space)
        if both := sorted(self.space.keys() & self.training.hyperparameters.keys()):
            raise ValueError(f"{both[0]} is in both space and training.hyperparameters; remove it from one")
        floats = [name for name, values in self.space.items() if isinstance(values, Float)]
        if self.strategy == "grid" and floats:
            raise ValueError(f"space.{floats[0]} is a float range, which has no grid; list its values")
        if self.strategy == "hyperband" and self.early_stopping:
            raise ValueError("hyperband stops trials by itself; remove early_stopping")
        if self.strategy != "hyperband" and (self.min_steps or self.max_steps):
            raise ValueError("min_steps and max_steps are for the hyperband strategy; remove them")
        if self.max_steps and self.max_steps <= (self.min_steps or 1):
            raise ValueError(f"max_steps must be above min_steps ({self.min_steps or 1})")
        return self

    @property
    def program(self) -> Training:
        return self.trial(0)

    def trial(self, number: int) -> Training:
        """What this trial runs, but for the values that the search chooses."""
        objective = Metric() if self.training.command else written_default(self.objective)
        measured = self.training.model_copy(
            update={"metrics": self.training.metrics or {self.objective: objective}}
        )
        return measured.as_trial(TrialFacts(number, self.seed or 0, tuple(self.space)))

    @property
    def title(self) -> str:
        """What the search's name on the compute starts with."""
        return "-".join(self.labels if self.labels and self.name == "tune" else (self.name, *self.labels))

    @property
    def label(self) -> str:
        return f"for {self.objective}" if self.title == "tune" else self.title

    @property
    def metric_patterns(self) -> dict[str, str]:
        return self.program.metric_patterns

    @property
    def trial_budget(self) -> int:
        if self.strategy != "grid":
            return self.max_trials or DEFAULT_TRIALS
        grid = math.prod(
            len(values.values) for values in self.space.values() if not isinstance(values, Float)
        )
        return min(grid, self.max_trials or grid)

    def on(self, dataset: Located | str | os.PathLike[str]) -> Self:
        """This search with `dataset` in its training's main channel."""
        return self.model_copy(update={"training": self.training.on(dataset)})
