"""The description of a hyperparameter search."""

import os
from datetime import timedelta
from typing import Annotated, ClassVar, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from prefect_training.jobs.description import Text
from prefect_training.jobs.units import Duration
from prefect_training.jobs.work import SpendingCap, Work
from prefect_training.training.description import Located, ParameterName, Training, TrialFacts
from prefect_training.training.metric import Metric
from prefect_training.training.metrics import written_default
from prefect_training.training.placeholders import braced_in
from prefect_training.tuning.space import Params, Range, Space, point_key

DEFAULT_TRIALS = 10
_SPELLINGS = {"minimise": "minimize", "min": "minimize", "maximise": "maximize", "max": "maximize"}


def _word(given: object) -> object:
    return _SPELLINGS.get(word := given.strip().lower(), word) if isinstance(given, str) else given


def _listed(given: object) -> object:
    """One word is a list of one, and labels may be written under names: `{data: coco, folds: 5}`."""
    return [given] if isinstance(given, str) else list(given.values()) if isinstance(given, dict) else given


Words = Annotated[tuple[Text, ...], BeforeValidator(_listed)]
Direction = Annotated[Literal["minimize", "maximize"], BeforeValidator(_word)]
Strategy = Annotated[Literal["asha", "bayesian", "random", "grid", "hyperband"], BeforeValidator(_word)]
MetricName = Annotated[str, Field(min_length=1)]
Word = TypeVar("Word", bound=str)


def _each(given: Word | tuple[Word, ...]) -> tuple[Word, ...]:
    return given if isinstance(given, tuple) else (given,)


class Tuning(Work):
    """A search for the hyperparameters with which a training does best."""

    # So that a larger budget continues the same search.
    outside_identity: ClassVar[frozenset[str]] = frozenset(
        {"max_trials", "max_time", "max_parallel", "learn_from", "retry_failed", "max_cost", "overflow_after"}
    )
    first_in_form = ("name", "space", "objective", "direction", "max_trials", "max_parallel", "max_time")

    name: Text = Field("tune", min_length=1, title="Name", description="Shown in logs and in the scheduler.")
    training: Training = Field(title="Training", description="What each trial runs.")
    space: dict[ParameterName, Range] = Field(
        min_length=1,
        title="Search space",
        description='Such as {"lr": {"low": 0.001, "high": 0.1, "log": true}, "optimizer": ["adam", "sgd"]}',
    )
    objective: MetricName | tuple[MetricName, ...] = Field(
        title="Objective", description="The metric that ranks trials, printed as NAME=0.5; or a list of them."
    )
    direction: Direction | tuple[Direction, ...] = Field(
        title="Direction", description="Whether lower or higher is better, for each objective."
    )
    strategy: Strategy = Field(
        "bayesian",
        title="Strategy",
        description="asha needs the least compute, by stopping bad trials early.",
    )
    first: tuple[Params, ...] = Field(
        (),
        title="Try first",
        description='Such as [{"lr": 0.01}]. What a trial leaves out is drawn at random.',
    )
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
    max_cost: SpendingCap = None
    overflow_after: Duration = Field(
        timedelta(minutes=10),
        title="Overflow after",
        description="A trial that has waited this long moves to the overflow block, if there is one.",
    )
    seed: int | None = Field(
        None, ge=0, lt=2**31, title="Seed", description="Makes the suggestions repeatable."
    )
    early_stopping: bool = Field(
        False, title="Early stopping", description="Stop trials that fall behind the median of earlier ones."
    )
    min_steps: int | None = Field(
        None,
        ge=1,
        title="Fewest steps",
        description="No trial is stopped before it has printed this many values.",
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

    learn_from: Text | None = Field(
        None, title="Learn from", description="An earlier search's key. Its trials that fit are carried over."
    )
    retry_failed: bool = Field(
        False, title="Retry failed trials", description="Run this search's failed trials again, after a fix."
    )

    @field_validator("objective", "direction", mode="before")
    @classmethod
    def _a_list_of_one_is_that_one(cls, given: object, info: ValidationInfo) -> object:
        words = list(given) if isinstance(given, list | tuple) else [given]
        if not words or not all(isinstance(word, str) and word for word in words):
            raise ValueError("give a word, or a list of words")
        if info.field_name == "direction":
            if wrong := [word for word in words if _word(word) not in ("minimize", "maximize")]:
                raise ValueError(f"{wrong[0]!r} is neither 'minimize' nor 'maximize'")
        elif len(set(words)) < len(words):
            raise ValueError("a metric is listed twice; list each once")
        return words if words[1:] else words[0]

    @field_validator("first", mode="before")
    @classmethod
    def _one_trial_is_a_list_of_one(cls, given: object) -> object:
        return [given] if isinstance(given, dict) else given

    @field_validator("max_parallel")
    @classmethod
    def _one_unless_gpus_are_shared(cls, given: int | None, info: ValidationInfo) -> int | None:
        training = info.data.get("training")
        return given or (None if training and training.resources.gpu_share else 1)

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        names, directions = _each(self.objective), _each(self.direction)
        if len(names) != len(directions):
            raise ValueError(f"give one direction for each objective ({', '.join(names)}), in the same order")
        for name in names:
            if self.training.metrics and name not in self.training.metrics:
                raise ValueError(
                    f"objective {name!r} is not among training.metrics "
                    f"({', '.join(self.training.metrics)}); name one of those, or add its pattern"
                )
        if names[1:] and (self.strategy == "hyperband" or self.early_stopping):
            rule = "early_stopping" if self.early_stopping else "hyperband"
            raise ValueError(f"{rule} judges by one objective; keep one, or use strategy: asha in its place")
        if self.training.max_cost:
            raise ValueError("training.max_cost is for a single training; move it up, beside max_trials")
        self.training.check_names("space", self.space)
        if both := sorted(self.space.keys() & self.training.hyperparameters.keys()):
            raise ValueError(f"{both[0]} is in both space and training.hyperparameters; remove it from one")
        self._check_conditions_and_first(Space(self.space))
        floats = [name for name, values in self.space.items() if not values.count]
        if self.strategy == "grid" and floats:
            raise ValueError(
                f"space.{floats[0]} is a float range, which has no grid; list its values or give a step"
            )
        if self.strategy in ("asha", "hyperband") and self.early_stopping:
            raise ValueError(f"{self.strategy} stops trials by itself; remove early_stopping")
        if self.strategy == "asha" and self.max_steps:
            raise ValueError("asha finds out by itself how long a trial is; remove max_steps")
        if self.strategy not in ("asha", "hyperband") and (self.min_steps or self.max_steps):
            raise ValueError("min_steps and max_steps are for the hyperband strategy; remove them")
        if self.max_steps and self.max_steps <= (self.min_steps or 1):
            raise ValueError(f"max_steps must be above min_steps ({self.min_steps or 1})")
        return self

    def _check_conditions_and_first(self, space: Space) -> None:
        training = self.training
        texts = [training.words, training.env, training.hyperparameters] if training.command else []
        named = set(braced_in([texts, [metric.file for metric in training.metric_sources.values()]]))
        for name, values in self.space.items():
            if values.when and f"params.{name}" in named:
                raise ValueError(
                    f"space.{name} has a `when`, so {{params.{name}}} may have no value; use {{args}}"
                )
        for position, given in enumerate(self.first, 1):
            try:
                if not space.own(given):
                    raise ValueError("it names no parameter")
                if point_key(given) in map(point_key, self.first[: position - 1]):
                    raise ValueError("it is listed twice")
            except ValueError as error:
                raise ValueError(f"first, entry {position}: {error}; correct or remove it") from None

    @property
    def objectives(self) -> dict[str, Direction]:
        """Each objective's direction. The first one's values are a trial's steps, and pick the best trial."""
        return dict(zip(_each(self.objective), _each(self.direction), strict=True))

    @property
    def program(self) -> Training:
        return self.trial(0)

    def trial(self, number: int) -> Training:
        """What this trial runs, but for the values that the search chooses."""
        training = self.training
        objectives = {
            name: Metric() if training.command else written_default(name) for name in self.objectives
        }
        measured = training.model_copy(update={"metrics": training.metrics or objectives})
        return measured.as_trial(TrialFacts(number, self.seed or 0, tuple(self.space)))

    @property
    def title(self) -> str:
        """What the search's name on the compute starts with."""
        return "-".join(self.labels if self.labels and self.name == "tune" else (self.name, *self.labels))

    @property
    def label(self) -> str:
        return f"for {' and '.join(self.objectives)}" if self.title == "tune" else self.title

    @property
    def metric_patterns(self) -> dict[str, str]:
        return self.program.metric_patterns

    @property
    def trial_budget(self) -> int:
        return self.budget_after(0)

    def budget_after(self, carried_over: int) -> int:
        """How many trials this search runs itself. A grid, and asha, try no point twice."""
        points = Space(self.space).count() if self.strategy in ("grid", "asha") else 0
        wanted = self.max_trials or (points if self.strategy == "grid" else DEFAULT_TRIALS)
        return min(wanted, points - carried_over) if points else wanted

    def reusing_changed(self) -> Self:
        """This search, keeping its finished trials though the source or data has changed since."""
        retry = self.training.retry.model_copy(update={"reuse_changed": True})
        return self.model_copy(update={"training": self.training.model_copy(update={"retry": retry})})

    def on(self, dataset: Located | str | os.PathLike[str]) -> Self:
        """This search with `dataset` in its training's main channel."""
        return self.model_copy(update={"training": self.training.on(dataset)})
