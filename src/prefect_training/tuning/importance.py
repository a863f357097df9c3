"""Which parameters set the best trials apart, by Optuna's PED-ANOVA."""

import math
import warnings

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.importance import PedAnovaImportanceEvaluator

from prefect_training.tuning.result import TuningResult
from prefect_training.tuning.samplers import quiet_optuna
from prefect_training.tuning.space import Categorical
from prefect_training.tuning.standing import best_first, evenly, merit, positions, share

_FEWEST_TRIALS, _FEWEST_GOOD = 20, 5
# More would take longer and say the same.
_MOST_TRIALS = 1000


def importance(result: TuningResult) -> tuple[dict[str, float], str]:
    """Shares that add up to 1, largest first, and what they rest on. Or none, and why."""
    judged = best_first(result, "completed", "pruned", "failed")
    trials = evenly(judged, _MOST_TRIALS)
    if (scored := sum(trial.value is not None for trial in judged)) < _FEWEST_TRIALS:
        needed = f"that takes {_FEWEST_TRIALS} completed or pruned, and there are {scored}"
        return {}, f"Too few trials to tell which parameters matter: {needed}."
    # A fault of the script may have ended most trials, and those are never among the good.
    last_good = min(max(_FEWEST_GOOD, math.ceil(len(trials) / 10)), scored * len(trials) // len(judged))
    bar = merit(trials[max(last_good, 1) - 1], result)
    good = {trial.number for trial in trials if merit(trial, result) <= bar}
    if len(good) == len(trials):
        return {}, "Nearly all trials scored the same, so there is no telling which parameters matter."
    shares = _ped_anova(result.model_copy(update={"trials": trials}), good)
    if not shares:
        return {}, "No parameter sets the best trials apart."
    basis = f"what sets the best {len(good) / len(trials):.0%} of {len(judged):,} trials apart"
    order = " Pruned trials rank by how far they got, then by their last value."
    return shares, (
        f"Importance is {basis} in {result.objective} (PED-ANOVA)."
        + order * any(trial.state == "pruned" for trial in trials)
        + " With so few trials it is a rough guide." * (len(trials) < 100)
    )


def _ped_anova(result: TuningResult, good: set[int]) -> dict[str, float]:
    drawn: dict[int, dict[str, float]] = {trial.number: {} for trial in result.trials}
    ranges: dict[str, BaseDistribution] = {}
    for name, values in result.space.items():
        given, choices = positions(result, name)
        ranges[name] = CategoricalDistribution(range(len(choices))) if choices else FloatDistribution(0, 1)
        for number, at in given.items():
            drawn[number][name] = (
                at if isinstance(values, Categorical) else share(at, values.low, values.high, values.log)
            )
    with quiet_optuna():
        # Of a parameter that few trials have.
        warnings.simplefilter("ignore", UserWarning)
        study = optuna.create_study()
        study.add_trials(
            optuna.trial.create_trial(
                value=float(number not in good),
                params=params,
                distributions={at: ranges[at] for at in params},
            )
            for number, params in drawn.items()
        )
        found = PedAnovaImportanceEvaluator().evaluate(study)
    total = sum(found.values())
    return {name: found[name] / total for name in sorted(found, key=lambda at: (-found[at], at)) if total}
