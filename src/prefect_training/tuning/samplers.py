"""Choosing a trial's parameters with Optuna's samplers, which read our records and keep none of their own."""

import heapq
import threading
import warnings
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from prefect_training.tuning.space import Categorical, Params, Range, Space, has_step

# Optuna's own ten would make a typical small budget a purely random search.
_RANDOM_TRIALS_FIRST = 5
# TPE learns from the best and the latest, so that choosing takes no longer as a search grows.
_BEST_TRIALS, _LATEST_TRIALS = 50, 350
_ONE_AT_A_TIME = threading.RLock()
_STATES = {"running": TrialState.RUNNING, "completed": TrialState.COMPLETE, "pruned": TrialState.PRUNED}


@contextmanager
def quiet_optuna() -> Iterator[None]:
    """Optuna announces each study. Whatever level the user's own studies use is put back."""
    with _ONE_AT_A_TIME, warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            yield
        finally:
            optuna.logging.set_verbosity(verbosity)


def distribution(values: Range) -> BaseDistribution:
    """Listed and stepped values go by position, so they are exact and may be anything that JSON holds."""
    if isinstance(values, Categorical):
        return CategoricalDistribution(range(values.count))
    if _goes_by_position(values):
        return IntDistribution(0, values.count - 1)
    if values.type == "integer":
        return IntDistribution(values.low, values.high, log=values.log)
    return FloatDistribution(values.low, values.high, log=values.log)


def _goes_by_position(values: Range) -> bool:
    return isinstance(values, Categorical) or has_step(values)


class _Past(optuna.storages.InMemoryStorage):
    """Shows a sampler earlier trials without the cost of storing them."""

    def __init__(self, trials: list[FrozenTrial]) -> None:
        super().__init__()
        self._past = trials

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        return [trial for trial in self._past if states is None or trial.state in states]


class Sampler:
    """Draws at random, or by TPE from the trials that it is told of. Lower is better."""

    def __init__(self, space: Space, objectives: int) -> None:
        self._space, self._directions = space, [optuna.study.StudyDirection.MINIMIZE] * objectives
        self._distributions = {name: distribution(values) for name, values in space.ranges.items()}
        self._trials: dict[int, FrozenTrial] = {}

    def note(
        self,
        number: int,
        params: Params,
        state: str,
        losses: Sequence[float] = (),
        curve: Sequence[float] = (),
    ) -> None:
        if state not in _STATES:
            self._trials.pop(number, None)
            return
        trial = self._trials[number] = optuna.trial.create_trial(
            state=_STATES[state],
            values=list(losses) if state == "completed" else None,
            params={name: self._drawn(name, params) for name in params},
            distributions={name: self._distributions[name] for name in params},
            intermediate_values={len(curve): curve[-1]} if curve and not self._directions[1:] else {},
        )
        # The trial that is being chosen is number 0.
        trial.number = trial._trial_id = number + 1

    def at_random(self, seed: int, fixed: Params) -> Params:
        return self._choose(optuna.samplers.RandomSampler(seed=seed), [], fixed)

    def by_tpe(self, seed: int) -> Params:
        past = list(self._trials.values())
        older = [trial for trial in past[:-_LATEST_TRIALS] if trial.values]
        best = {
            trial.number: trial
            for column in range(len(self._directions))
            for trial in heapq.nsmallest(_BEST_TRIALS, older, key=lambda trial: trial.values[column])
        }
        with quiet_optuna():
            tpe = optuna.samplers.TPESampler(
                seed=seed, n_startup_trials=_RANDOM_TRIALS_FIRST, constant_liar=True
            )
        return self._choose(tpe, [*(best[number] for number in sorted(best)), *past[-_LATEST_TRIALS:]], {})

    def _choose(self, sampler: optuna.samplers.BaseSampler, past: list[FrozenTrial], fixed: Params) -> Params:
        storage = _Past(past)
        with quiet_optuna():
            study = optuna.create_study(storage=storage, sampler=sampler, directions=self._directions)
        trial, params = study.ask(), dict(fixed)
        for name, values in self._space.ranges.items():
            if name not in params and self._space.is_passed(name, params):
                match self._distributions[name]:
                    case CategoricalDistribution(choices=choices):
                        drawn: float = choices.index(trial.suggest_categorical(name, choices))
                    case IntDistribution(low=low, high=high, log=log):
                        drawn = trial.suggest_int(name, low, high, log=log)
                    case FloatDistribution(low=least, high=most, log=log):
                        drawn = trial.suggest_float(name, least, most, log=log)
                params[name] = values.at(int(drawn)) if _goes_by_position(values) else drawn
        return dict(sorted(params.items()))

    def _drawn(self, name: str, params: Params) -> float:
        values, value = self._space.ranges[name], params[name]
        if isinstance(values, Categorical):
            return values.position(value)
        assert isinstance(value, int | float)
        return round((value - values.low) / (values.step or 1)) if _goes_by_position(values) else value
