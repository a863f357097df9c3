"""The ranges that a search draws its parameters from."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, FiniteFloat, JsonValue, model_validator

from prefect_training.jobs.description import Description

_SPELLINGS = {"int": "integer", "continuous": "float", "choice": "categorical"}


def _check_bounds(low: float, high: float, log: bool) -> None:
    if low >= high:
        advice = "put a fixed value in hyperparameters" if low == high else "swap them"
        raise ValueError(f"the range is empty: low ({low:g}) must be below high ({high:g}); {advice}")
    if log and low <= 0:
        raise ValueError(f"a log range must start above 0, not at {low:g}")


class Integer(Description):
    """Whole numbers from `low` to `high`, both included."""

    type: Literal["integer"] = "integer"
    low: int
    high: int
    log: bool = Field(False, description="Give each order of magnitude the same chance.")

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        _check_bounds(self.low, self.high, self.log)
        return self

    @property
    def values(self) -> Sequence[int]:
        return range(self.low, self.high + 1)


class Float(Description):
    """Numbers from `low` to `high`."""

    type: Literal["float"] = "float"
    low: FiniteFloat
    high: FiniteFloat
    log: bool = Field(False, description="Give each order of magnitude the same chance.")

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        _check_bounds(self.low, self.high, self.log)
        return self


class Categorical(Description):
    """One of `values`."""

    type: Literal["categorical"] = "categorical"
    values: tuple[JsonValue, ...]

    @model_validator(mode="after")
    def _distinct_values(self) -> Self:
        if not self.values:
            raise ValueError("the range is empty: list at least one value")
        if len({json.dumps(value) for value in self.values}) < len(self.values):
            raise ValueError("a value is listed twice; list each once")
        return self

    def position(self, value: JsonValue) -> int:
        # As JSON, since Python takes 1, 1.0 and True for equal.
        return [json.dumps(choice) for choice in self.values].index(json.dumps(value))


def _with_type(given: Any) -> Any:
    """A list is its values, and a missing type is read from the other fields."""
    if isinstance(given, list | tuple):
        given = {"values": given}
    if not isinstance(given, dict):
        return given
    bounds = (given.get("low"), given.get("high"))
    if "type" not in given and bounds == (0, 1) and all(type(bound) is int for bound in bounds):
        raise ValueError("0 to 1 could be two whole numbers or a fraction; add type: integer or type: float")
    whole = all(type(bound) is int for bound in bounds)
    kind = str(given.get("type") or ("categorical" if "values" in given else "integer" if whole else "float"))
    kind = kind.strip().lower()
    return {**given, "type": _SPELLINGS.get(kind, kind)}


Range = Annotated[
    Annotated[Integer | Float | Categorical, Field(discriminator="type")], BeforeValidator(_with_type)
]
