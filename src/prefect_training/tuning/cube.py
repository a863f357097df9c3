"""A search space as the unit cube, for a model to learn in."""

import math

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from prefect_training.tuning.space import Categorical, Integer, Params, Range, Space

Points = NDArray[np.float64]

_ALMOST_ONE = 1 - 1e-12


class Cube:
    """One column for each parameter. A value owns an equal share of its column, or a logarithmic one."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._ranges = list(space.ranges.values())
        self._columns = {name: column for column, name in enumerate(space.ranges)}
        self.size = len(self._ranges)
        # Columns whose values have no order.
        self.is_choice = np.array([isinstance(values, Categorical) for values in self._ranges])

    def sample(self, random: np.random.Generator, count: int) -> Points:
        return self.snap(random.random((count, self.size)), random)

    def snap(self, points: Points, random: np.random.Generator | None = None) -> Points:
        """The nearest legal points. A parameter that `when` switches off is NaN; one that it switches on
        and that is NaN gets a random value, or the middle one."""
        spare = random.random(points.shape) if random else 0.5
        snapped = np.clip(np.where(np.isnan(points), spare, points), 0, _ALMOST_ONE)
        for name, column in self._columns.items():
            snapped[:, column] = _snapped(self._ranges[column], snapped[:, column])
            for parent, wanted in self._space.conditions[name].items():
                places = [_place(self._space.ranges[parent], value) for value in wanted]
                is_met = np.isclose(snapped[:, [self._columns[parent]]], places, rtol=1e-12, atol=0)
                snapped[~is_met.any(axis=1), column] = np.nan
        return snapped

    def params(self, point: Points) -> Params:
        places = {name: float(point[column]) for name, column in sorted(self._columns.items())}
        return {
            name: _value(self._space.ranges[name], at) for name, at in places.items() if not math.isnan(at)
        }

    def point(self, params: Params) -> Points:
        ranges = self._space.ranges.items()
        return np.array(
            [_place(values, params[name]) if name in params else np.nan for name, values in ranges]
        )


def _log_bounds(values: Range) -> tuple[float, float] | None:
    if isinstance(values, Categorical) or not values.log:
        return None
    margin = 0.5 * isinstance(values, Integer)
    return math.log(values.low - margin), math.log(values.high + margin)


def _snapped(values: Range, places: Points) -> Points:
    if not values.count:
        return places
    if bounds := _log_bounds(values):
        low, high = bounds
        whole = np.floor(np.exp(low + places * (high - low)) + 0.5)
        return (np.log(np.maximum(whole, 1)) - low) / (high - low)
    return (np.floor(places * float(values.count)) + 0.5) / float(values.count)


def _place(values: Range, value: JsonValue) -> float:
    if isinstance(values, Categorical):
        return (values.position(value) + 0.5) / values.count
    assert isinstance(value, int | float)
    if bounds := _log_bounds(values):
        return (math.log(value) - bounds[0]) / (bounds[1] - bounds[0])
    if values.step:
        return (round((value - values.low) / values.step) + 0.5) / values.count
    return (value - values.low) / (values.high - values.low)


def _value(values: Range, place: float) -> JsonValue:
    if isinstance(values, Categorical) or (values.count and not values.log):
        return values.at(min(int(place * values.count), values.count - 1))
    low, high = _log_bounds(values) or (values.low, values.high)
    value = low + place * (high - low)
    value = math.exp(value) if values.log else value
    return min(max(round(value) if isinstance(values, Integer) else value, values.low), values.high)
