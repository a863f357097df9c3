"""Choosing parameters and pruning, with Optuna.

The Optuna study lives only in memory. Our own records are the truth, and replaying them rebuilds it.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState
from pydantic import JsonValue

from prefect_training.jobs.identity import digest
from prefect_training.tuning.description import Tuning
from prefect_training.tuning.result import Trial
from prefect_training.tuning.space import Categorical, Float, Integer, Range

# Optuna's own ten would make a typical small budget a purely random search.
_RANDOM_TRIALS_FIRST = 5


def _distribution(values: Range) -> BaseDistribution:
    if isinstance(values, Categorical):
        # Positions, so that a value may be anything that JSON holds.
        return CategoricalDistribution(range(len(values.values)))
    if isinstance(values, Integer):
        return IntDistribution(values.low, values.high, log=values.log)
    return FloatDistribution(values.low, values.high, log=values.log)


def _pruner(tuning: Tuning) -> optuna.pruners.BasePruner:
    if tuning.strategy == "hyperband":
        return optuna.pruners.HyperbandPruner(
            min_resource=tuning.min_steps or 1, max_resource=tuning.max_steps or "auto"
        )
    if tuning.early_stopping:
        return optuna.pruners.MedianPruner(n_startup_trials=1)
    return optuna.pruners.NopPruner()


class Search:
    """Trials must be begun in order, from 0."""

    def __init__(self, tuning: Tuning, identity: str) -> None:
        self._tuning = tuning
        self._space = dict(sorted(tuning.space.items()))
        self._distributions = {name: _distribution(values) for name, values in self._space.items()}
        self._seed = identity if tuning.seed is None else tuning.seed
        self._trials: dict[int, optuna.Trial] = {}
        self._steps: dict[int, int] = {}
        # Optuna announces each study; put back whatever level the user's own studies use.
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        # Hyperband draws a trial's bracket from the study's name.
        self._study = optuna.create_study(
            study_name=str(self._seed), direction=tuning.direction, pruner=_pruner(tuning)
        )
        optuna.logging.set_verbosity(verbosity)

    @property
    def prunes(self) -> bool:
        return self._tuning.strategy == "hyperband" or self._tuning.early_stopping

    def suggest(self, number: int) -> dict[str, JsonValue]:
        if self._tuning.strategy == "grid":
            return self.replay(number, self._grid_point(number))
        # A seed for each trial: one for the study would repeat its first suggestions when reopened.
        seed = int(digest([self._seed, number])[:8], 16)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            self._study.sampler = (
                optuna.samplers.TPESampler(
                    seed=seed, n_startup_trials=_RANDOM_TRIALS_FIRST, constant_liar=True
                )
                if self._tuning.strategy == "bayesian"
                else optuna.samplers.RandomSampler(seed=seed)
            )
        drawn = self._begin(number)
        return {
            name: values.values[drawn[name]] if isinstance(values, Categorical) else drawn[name]
            for name, values in self._space.items()
        }

    def replay(self, number: int, params: dict[str, JsonValue]) -> dict[str, JsonValue]:
        self._study.enqueue_trial(
            {
                name: values.position(params[name]) if isinstance(values, Categorical) else params[name]
                for name, values in self._space.items()
            }
        )
        self._begin(number)
        return params

    def should_prune(self, number: int, history: Sequence[float]) -> bool:
        """Take in the values not yet seen. Each printed value is one step."""
        doing_badly = False
        if self.prunes:
            for step in range(self._steps.get(number, 0), len(history)):
                self._trials[number].report(history[step], step + 1)
                self._steps[number] = step + 1
                doing_badly = self._trials[number].should_prune()
        # Until a trial has completed, the script may be broken, and its failures must be seen.
        return doing_badly and bool(self._study.get_trials(deepcopy=False, states=[TrialState.COMPLETE]))

    def tell(self, trial: Trial, history: Sequence[float]) -> None:
        self.should_prune(trial.number, history)
        if trial.state == "completed":
            self._study.tell(self._trials[trial.number], trial.value, skip_if_finished=True)
        else:
            state = TrialState.PRUNED if trial.state == "pruned" else TrialState.FAIL
            self._study.tell(self._trials[trial.number], state=state, skip_if_finished=True)

    def _begin(self, number: int) -> dict[str, Any]:
        self._trials[number] = self._study.ask(self._distributions)
        return self._trials[number].params

    def _grid_point(self, number: int) -> dict[str, JsonValue]:
        point: dict[str, JsonValue] = {}
        for name, values in reversed(self._space.items()):
            assert not isinstance(values, Float)
            number, position = divmod(number, len(values.values))
            point[name] = values.values[position]
        return dict(sorted(point.items()))
