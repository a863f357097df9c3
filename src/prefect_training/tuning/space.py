"""The ranges that a search draws its parameters from, and the conditions between them."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, FiniteFloat, JsonValue, model_validator

from prefect_training.jobs.description import Description

Params = dict[str, JsonValue]

_SPELLINGS = {"int": "integer", "continuous": "float", "choice": "categorical"}
_LOG = "Give each order of magnitude the same chance."
_STEP = "Only low, low + step and so on."


def _text(value: JsonValue) -> str:
    """Values are compared as JSON, since Python takes 1, 1.0 and True for equal."""
    return json.dumps(value)


def _number(value: JsonValue) -> float:
    """It may be in quotes, as a range's bounds may. Raises `ValueError` if it is no number."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError
    return float(value) if isinstance(value, str) else value


def point_key(params: Mapping[str, JsonValue]) -> str:
    """Equal for equal trials."""
    return json.dumps(params, sort_keys=True)


def _check_bounds(low: float, high: float, log: bool, step: float | None) -> None:
    if low >= high:
        advice = "put a fixed value in hyperparameters" if low == high else "swap them"
        raise ValueError(f"the range is empty: low ({low:g}) must be below high ({high:g}); {advice}")
    if log and low <= 0:
        raise ValueError(f"a log range must start above 0, not at {low:g}")
    if step and log:
        raise ValueError("a range cannot have both step and log; remove one, or list the values")
    if step and Decimal(repr(step)) > Decimal(repr(high)) - Decimal(repr(low)):
        raise ValueError(f"step ({step:g}) is larger than the range, which leaves one value; lower it")


class _Conditional(Description):
    """What all ranges share."""

    when: dict[str, JsonValue] = Field(
        {}, description='Pass it only when other parameters have these values: {"optimizer": "sgd"}'
    )


class Integer(_Conditional):
    """Whole numbers from `low` to `high`, both included."""

    type: Literal["integer"] = "integer"
    low: int
    high: int
    log: bool = Field(False, description=_LOG)
    step: int = Field(1, ge=1, description=_STEP)

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        _check_bounds(self.low, self.high, self.log, self.step if self.step > 1 else None)
        return self

    @property
    def values(self) -> Sequence[int]:
        return range(self.low, self.high + 1, self.step)

    @property
    def count(self) -> int:
        return (self.high - self.low) // self.step + 1

    def at(self, position: int) -> int:
        return self.low + position * self.step

    def own(self, value: JsonValue) -> JsonValue:
        """The value as a trial would have it. Raises `ValueError` if it is not in the range."""
        if (number := _number(value)) % 1 == 0:
            return self.at(self.values.index(int(number)))
        raise ValueError


class Float(_Conditional):
    """Numbers from `low` to `high`."""

    type: Literal["float"] = "float"
    low: FiniteFloat
    high: FiniteFloat
    log: bool = Field(False, description=_LOG)
    step: FiniteFloat | None = Field(None, gt=0, description=_STEP)

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        _check_bounds(self.low, self.high, self.log, self.step)
        return self

    @property
    def count(self) -> int:
        """0 where there is no step."""
        width = Decimal(repr(self.high)) - Decimal(repr(self.low))
        return int(width / Decimal(repr(self.step))) + 1 if self.step else 0

    def at(self, position: int) -> float:
        # In decimals, so that the third step of 0.1 is 0.3.
        return float(Decimal(repr(self.low)) + position * Decimal(repr(self.step)))

    def own(self, value: JsonValue) -> JsonValue:
        if self.low <= (value := _number(value)) <= self.high:
            nearest = self.at(round((value - self.low) / self.step)) if self.step else float(value)
            if math.isclose(nearest, value):
                return nearest
        raise ValueError


class Categorical(_Conditional):
    """One of `values`."""

    type: Literal["categorical"] = "categorical"
    values: tuple[JsonValue, ...]

    @model_validator(mode="after")
    def _distinct_values(self) -> Self:
        if not self.values:
            raise ValueError("the range is empty: list at least one value")
        if len(set(map(_text, self.values))) < len(self.values):
            raise ValueError("a value is listed twice; list each once")
        return self

    @property
    def count(self) -> int:
        return len(self.values)

    def at(self, position: int) -> JsonValue:
        return self.values[position]

    def position(self, value: JsonValue) -> int:
        return list(map(_text, self.values)).index(_text(value))

    def own(self, value: JsonValue) -> JsonValue:
        # Someone who lists 0.0 may well write 0 elsewhere.
        equal = [at for at in self.values if at == value and isinstance(at, bool) == isinstance(value, bool)]
        return equal[0] if len(equal) == 1 else self.values[self.position(value)]


def _with_type(given: Any) -> Any:
    """A list is its values, and a missing type is read from the other fields."""
    if isinstance(given, list | tuple):
        given = {"values": given}
    if not isinstance(given, dict):
        return given
    bounds = (given.get("low"), given.get("high"))
    whole = all(type(number) is int for number in bounds) and str(given.get("step") or 1).isdecimal()
    if "type" not in given and bounds == (0, 1) and whole:
        raise ValueError("0 to 1 could be two whole numbers or a fraction; add type: integer or type: float")
    kind = str(given.get("type") or ("categorical" if "values" in given else "integer" if whole else "float"))
    kind = kind.strip().lower()
    return {**given, "type": _SPELLINGS.get(kind, kind)}


Range = Annotated[
    Annotated[Integer | Float | Categorical, Field(discriminator="type")], BeforeValidator(_with_type)
]


def has_step(values: Range) -> bool:
    return not isinstance(values, Categorical) and values.step != (1 if isinstance(values, Integer) else None)


def describe_value(value: JsonValue) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def describe_range(values: Range) -> str:
    conditions = [
        f"{name} is {' or '.join(map(describe_value, at if isinstance(at, list) else [at]))}"
        for name, at in values.when.items()
    ]
    when = f", when {' and '.join(conditions)}" if conditions else ""
    if isinstance(values, Categorical):
        return "one of " + ", ".join(map(describe_value, values.values)) + when
    scale = ", log scale" if values.log else f" in steps of {values.step:g}" if has_step(values) else ""
    return f"{values.type} from {values.low:g} to {values.high:g}{scale}{when}"


class Space:
    """Ranges by name, each after those that its `when` names. Raises `ValueError` if that cannot be."""

    def __init__(self, ranges: Mapping[str, Range]) -> None:
        # For each parameter: the values of other parameters with which it is passed.
        self.conditions = {
            name: {parent: _wanted(name, parent, ranges) for parent in values.when}
            for name, values in sorted(ranges.items())
        }
        try:
            self.ranges = {name: ranges[name] for name in TopologicalSorter(self.conditions).static_order()}
        except CycleError as error:
            circle = " needs ".join(reversed(error.args[1]))
            raise ValueError(f"space: `when` makes a circle ({circle}); remove one condition") from None

    def is_passed(self, name: str, chosen: Params) -> bool:
        return all(
            parent in chosen and _text(chosen[parent]) in map(_text, wanted)
            for parent, wanted in self.conditions[name].items()
        )

    def own(self, given: Params) -> Params:
        """Some or all of a trial's parameters, as it would have them. Raises `ValueError` with the fault."""
        if unknown := given.keys() - self.ranges.keys():
            raise ValueError(f"{min(unknown)} is not in the space, which has {', '.join(self.conditions)}")
        params: Params = {}
        for name in filter(given.__contains__, self.ranges):
            try:
                params[name] = self.ranges[name].own(given[name])
            except ValueError:
                outside = f"{name} is {_text(given[name])}, which is outside the space"
                raise ValueError(f"{outside} ({describe_range(self.ranges[name])})") from None
            if not self.is_passed(name, params):
                raise ValueError(
                    f"{name} is given without its condition ({describe_range(self.ranges[name])})"
                )
        return params

    def grid(self, fixed: Params) -> Iterator[Params]:
        """Every point that has the `fixed` values, the last parameter changing fastest."""

        def points(names: Sequence[str], chosen: Params) -> Iterator[Params]:
            if not names:
                yield dict(sorted(chosen.items()))
            elif not self.is_passed(name := names[0], chosen):
                yield from points(names[1:], chosen)
            else:
                values = self.ranges[name]
                for value in [fixed[name]] if name in fixed else map(values.at, range(values.count)):
                    yield from points(names[1:], chosen | {name: value})

        return points(list(self.ranges), {})

    def count(self) -> int:
        """How many points the grid has, without going through them. 0 if they are endless."""
        if not all(values.count for values in self.ranges.values()):
            return 0
        named: dict[str, dict[str, JsonValue]] = {name: {} for name in self.ranges}
        for condition in self.conditions.values():
            for parent, wanted in condition.items():
                named[parent] |= {_text(value): value for value in wanted}
        # How many ways there are to each choice of the values that a later condition still asks about.
        ways, later = {"{}": 1}, list(self.ranges)
        for name, values in self.ranges.items():
            later.remove(name)
            asked = {parent for other in later for parent in self.conditions[other]}
            before, ways = ways, {}
            for key, count in before.items():
                chosen: Params = json.loads(key)
                branches = [(chosen | {name: value}, 1) for value in named[name].values()]
                branches.append((chosen, values.count - len(branches)))
                for branch, times in branches if self.is_passed(name, chosen) else [(chosen, 1)]:
                    key = point_key({parent: branch[parent] for parent in asked & branch.keys()})
                    ways[key] = ways.get(key, 0) + count * times
        return sum(ways.values())


def _wanted(name: str, parent: str, ranges: Mapping[str, Range]) -> list[JsonValue]:
    where = f"space.{name}.when"
    if parent not in ranges:
        raise ValueError(f"{where} names {parent!r}, which is not in the space; use {', '.join(ranges)}")
    values, given = ranges[parent], ranges[name].when[parent]
    if not values.count:
        raise ValueError(f"{where}: {parent} is a float range, which never hits a value; list its values")
    is_one_value = not isinstance(given, list) or (isinstance(values, Categorical) and given in values.values)
    try:
        if wanted := list(
            map(values.own, given if isinstance(given, list) and not is_one_value else [given])
        ):
            return wanted
    except ValueError:
        pass
    raise ValueError(f"{where}: {parent} is never {_text(given)}; it is {describe_range(values)}")
