"""Where a trial stands: among the others, and in each parameter's range."""

import json
import math
from collections.abc import Sequence

from prefect_training.tuning.result import Trial, TuningResult
from prefect_training.tuning.space import Categorical


def merit(trial: Trial, result: TuningResult) -> tuple[float, ...]:
    """Lower is better. Pruned trials' values are from different steps, so how far they got comes first."""
    if trial.value is None or trial.state == "failed":
        return (2,)
    loss = trial.value if result.direction == "minimize" else -trial.value
    return (0, loss) if trial.state == "completed" else (1, -(trial.steps or 0), loss)


def best_first(result: TuningResult, *states: str) -> list[Trial]:
    return sorted((at for at in result.trials if at.state in states), key=lambda at: merit(at, result))


def evenly(trials: Sequence[Trial], most: int) -> list[Trial]:
    count = min(most, len(trials))
    return [trials[len(trials) * at // count] for at in range(count)]


def positions(result: TuningResult, name: str) -> tuple[dict[int, float], list[str]]:
    """By trial, if it has the parameter: its number, or its place among the choices, which come as JSON."""
    values = result.space[name]
    given = {trial.number: trial.params[name] for trial in result.trials if name in trial.params}
    if not isinstance(values, Categorical):
        numbers = {n: float(value) for n, value in given.items() if isinstance(value, int | float)}
        return {n: value for n, value in numbers.items() if value > 0 or not values.log}, []
    # A warm start's parents may have tried values that this search does not list.
    places = {json.dumps(value): place for place, value in enumerate(values.values)}
    return {n: places.setdefault(json.dumps(value), len(places)) for n, value in given.items()}, list(places)


def share(value: float, low: float, high: float, log: bool) -> float:
    """How far it is from `low` to `high`, from 0 to 1."""
    if low == high:
        return 0.5
    scale = math.log if log else float
    return (scale(min(max(value, low), high)) - scale(low)) / (scale(high) - scale(low))
