"""A search's strategy: what to try next, and what to stop. Replaying the ledger rebuilds it."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from prefect_training.jobs.identity import digest
from prefect_training.tuning.asha import Asha
from prefect_training.tuning.cube import Cube
from prefect_training.tuning.description import Tuning
from prefect_training.tuning.pruners import Hyperband, Median, Pruner
from prefect_training.tuning.result import Trial
from prefect_training.tuning.samplers import Sampler
from prefect_training.tuning.space import Params, Space, point_key

# How often the rest of a `first` trial is drawn, to find a point that has not been tried.
_DRAWS = 30


class Search:
    """What to try next and what to prune.

    Trials must be begun in order, from 0. Steps are the values of the first objective.
    """

    def __init__(self, tuning: Tuning, identity: str) -> None:
        self._strategy, self._space = tuning.strategy, Space(tuning.space)
        self._seed = identity if tuning.seed is None else tuning.seed
        self._signs = {name: 1 if to == "minimize" else -1 for name, to in tuning.objectives.items()}
        self._sign, *self._other_signs = self._signs.values()
        self._sampler = Sampler(self._space, len(self._signs))
        self._asha = Asha(Cube(self._space), tuning.min_steps or 1) if tuning.strategy == "asha" else None
        self._uses_tpe = tuning.strategy == "bayesian" or bool(self._asha and self._other_signs)
        self._pruner: Pruner | None = self._asha
        if tuning.strategy == "hyperband":
            self._pruner = Hyperband(str(self._seed), tuning.min_steps or 1, tuning.max_steps)
        elif tuning.early_stopping:
            self._pruner = Median()
        self._first = [self._space.own(given) for given in tuning.first]
        self._grid = self._space.grid({})
        self._tried: set[str] = set()
        self._curves: dict[int, list[float]] = {}
        # For each trial: the latest rung that it has reached, and the last step at which it was judged.
        self._reached: dict[int, int] = {}
        self._judged: dict[int, int] = {}
        # Each trial's latest losses in the objectives after the first.
        self._other_losses: dict[int, list[float]] = {}

    @property
    def prunes(self) -> bool:
        return self._pruner is not None

    def follow(self, source: str, first: Sequence[Params]) -> None:
        """For a search that carries on from another, whose seeds it must not repeat."""
        self._seed = f"{self._seed} after {source}"
        self._first += first

    def suggest(self, number: int) -> Params:
        # A seed for each trial: one for the study would repeat its first suggestions when reopened.
        seed = int(digest([self._seed, number])[:8], 16)
        while self._first and not (params := self._untried(self._like(self._first[0], seed))):
            del self._first[0]
        if self._first:
            return self.replay(number, params)
        if self._strategy == "grid":
            params = self._untried(self._grid)
        elif self._uses_tpe:
            params = self._untried([self._sampler.by_tpe(seed)])
        else:
            params = {} if self._asha else self._sampler.at_random(seed, {})
        if self._asha and not params:
            params = self._asha.choose(np.random.default_rng(seed))
        return self.replay(number, params)

    def _like(self, fixed: Params, seed: int) -> Iterable[Params]:
        if self._strategy == "grid":
            return self._space.grid(fixed)
        return (self._sampler.at_random(seed ^ draw, fixed) for draw in range(_DRAWS))

    def _untried(self, points: Iterable[Params]) -> Params:
        """The first point that this strategy would try; none is empty."""
        repeats = self._strategy not in ("grid", "asha")
        return next((point for point in points if repeats or point_key(point) not in self._tried), {})

    def replay(self, number: int, params: Params) -> Params:
        for given in self._first:
            if point_key(params | given) == point_key(params):
                self._first.remove(given)
                break
        self._tried.add(point_key(params))
        if self._uses_tpe:
            self._sampler.note(number, params, "running")
        if self._asha:
            self._asha.begin(number, params)
        return params

    def observe(self, number: int, history: Sequence[float], metrics: Mapping[str, float] = {}) -> None:
        """Take in the first objective's values that are new, and the latest of the others."""
        if not self._pruner:
            return
        if len(history) > len(curve := self._curves.setdefault(number, [])):
            if rung := next(filter(self._pruner.is_rung, range(len(history), len(curve), -1)), 0):
                self._reached[number] = rung
            curve += [self._sign * value for value in history[len(curve) :]]
            self._pruner.observe(number, curve)
        if self._other_signs:
            self._other_losses[number] = self._losses(metrics)[1:]

    def rung_reached(self, number: int) -> int:
        """The latest rung that a trial has reached since its last verdict; 0 if there is none."""
        rung = self._reached.get(number, 0)
        return rung if rung > self._judged.get(number, 0) else 0

    def is_behind(self, number: int, rung: int) -> bool:
        assert self._pruner
        return self._pruner.is_behind(number, rung) and (
            not self._other_signs or self._is_beaten(number, rung)
        )

    def let_pass(self, number: int, step: int) -> None:
        """The trial is not judged again on the steps up to this one."""
        self._judged[number] = step

    def should_prune(self, number: int, history: Sequence[float]) -> bool:
        self.observe(number, history)
        if not (rung := self.rung_reached(number)):
            return False
        self.let_pass(number, rung)
        return self.is_behind(number, rung)

    def tell(self, trial: Trial, history: Sequence[float]) -> None:
        first, *_ = self._signs
        metrics = trial.metrics | ({} if trial.value is None else {first: trial.value})
        self.observe(trial.number, history, metrics)
        losses = self._losses(metrics)
        if self._uses_tpe:
            curve = self._curves.get(trial.number, ())
            self._sampler.note(trial.number, trial.params, trial.state, losses, curve)
        if self._pruner:
            diverged = trial.state == "failed" and history and not math.isfinite(history[-1])
            loss = None if trial.value is None else losses[0]
            self._pruner.end(trial.number, "diverged" if diverged else trial.state, loss)
        if trial.state == "failed":
            self._other_losses.pop(trial.number, None)

    def _losses(self, metrics: Mapping[str, float]) -> list[float]:
        return [sign * metrics.get(name, math.nan) for name, sign in self._signs.items()]

    def _is_beaten(self, number: int, step: int) -> bool:
        """Whether a trial that was ahead at this step is also no worse in any other objective."""
        own, loss = self._other_losses[number], self._curves[number][step - 1]
        return not math.isfinite(loss) or any(
            len(curve := self._curves[other]) >= step
            and curve[step - 1] < loss
            and all(theirs <= ours for theirs, ours in zip(losses, own, strict=True))
            for other, losses in self._other_losses.items()
        )
