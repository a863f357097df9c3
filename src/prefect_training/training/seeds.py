"""One training with several seeds: how each gets its seed, and how far their metrics lie apart."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Self

from pydantic import BaseModel

from prefect_training.errors import InvalidInput
from prefect_training.jobs.records import Record
from prefect_training.jobs.states import JobState
from prefect_training.training.description import Training
from prefect_training.training.placeholders import braced_in
from prefect_training.training.result import TrainingResult

VARIABLE = "PREFECT_TRAINING_SEED"
HOW_TO_PASS_IT = (
    f"If the script takes --seed, add --set seed=0; or put {{seed}} in the command, or read ${VARIABLE}."
)


def _own_seed(training: Training) -> int | None:
    written = str(training.hyperparameters.get("seed"))
    return int(written) if written.isdecimal() else None


def with_seeds(training: Training, count: int) -> dict[int, Training]:
    """The seeds after its own: a search's winner was picked partly for its luck with that one."""
    if count < 1:
        raise InvalidInput(f"seeds is {count}. Give 1 or more, or leave it out.")
    own, copies = _own_seed(training), {}
    first = 1 + (training.trial.seed if own is None else own)
    for seed in range(first, first + count):
        # A trial's facts are outside the identity, so the name and the variable tell the jobs apart.
        changes = {"name": f"{training.name[:26]}-seed-{seed}", "env": training.env | {VARIABLE: str(seed)}}
        copy = training.model_copy(update=changes).as_trial(training.trial._replace(seed=seed))
        copies[seed] = copy if own is None else copy.with_hyperparameters({"seed": seed})
    return copies


def is_handed_its_seed(training: Training) -> bool:
    """Other than by the variable, which only a script that was written for it reads."""
    texts = [training.words, training.env, training.hyperparameters] if training.command else []
    return _own_seed(training) is not None or "seed" in braced_in(texts)


class Spread(BaseModel):
    """One metric, over the seeds that completed with a finite value of it."""

    count: int
    mean: float
    # The sample's. One value has none.
    standard_deviation: float | None
    min: float
    max: float
    # What the search's trial had.
    in_search: float | None


class SeedRun(BaseModel):
    """How the training went with one seed."""

    seed: int
    state: JobState
    metrics: dict[str, float]
    job_id: str
    log: str
    model: str


class Seeds(Record):
    """What seeds.json holds."""

    metrics: dict[str, Spread]
    runs: list[SeedRun]

    @classmethod
    def of(cls, results: Mapping[int, TrainingResult], in_search: Mapping[str, float] = {}) -> Self:
        runs = [
            SeedRun(
                seed=seed, state=at.state, metrics=_finite(at), job_id=at.job_id, log=at.log, model=at.model
            )
            for seed, at in results.items()
        ]
        values: dict[str, list[float]] = {}
        for run in runs:
            for name, value in run.metrics.items() if run.state is JobState.COMPLETED else ():
                values.setdefault(name, []).append(value)
        return cls(metrics={name: _spread(at, in_search.get(name)) for name, at in values.items()}, runs=runs)

    def best(self, objectives: Mapping[str, str]) -> SeedRun:
        """Of those that completed, the best in the first of `objectives`, or else the first."""
        objective, direction = next(iter(objectives.items()), ("", "minimize"))
        sign = 1 if direction == "minimize" else -1
        return min(
            self.runs,
            key=lambda at: (
                at.state is not JobState.COMPLETED,
                sign * at.metrics.get(objective, sign * math.inf),
            ),
        )

    def lines(self) -> list[str]:
        lines = []
        for name, at in self.metrics.items():
            spread = (
                f" ± {at.standard_deviation:.3g}, from {at.min:.6g} to {at.max:.6g}" if at.count > 1 else ""
            )
            searched = "" if at.in_search is None else f"; the search had {at.in_search:.6g}"
            lines.append(f"{name} {at.mean:.6g}{spread} ({at.count} of {len(self.runs)} seeds){searched}")
        if self.metrics and all(at.count > 1 and at.min == at.max for at in self.metrics.values()):
            lines.append(f"Every seed gave the same values, so the script may not use it. {HOW_TO_PASS_IT}")
        elif same := [name for name, at in self.metrics.items() if at.count > 1 and at.min == at.max]:
            lines.append(f"Every seed gave the same {', '.join(same)}.")
        return lines or ["No seed that completed reported a metric."]


def _finite(result: TrainingResult) -> dict[str, float]:
    return {name: value for name, value in result.metrics.items() if math.isfinite(value)}


def _spread(values: Sequence[float], in_search: float | None) -> Spread:
    return Spread(
        count=len(values),
        mean=statistics.mean(values),
        standard_deviation=statistics.stdev(values) if values[1:] else None,
        min=min(values),
        max=max(values),
        in_search=in_search,
    )
