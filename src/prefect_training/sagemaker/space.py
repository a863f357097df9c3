"""Search spaces and parameter values, to and from SageMaker's strings."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

from pydantic import JsonValue

from prefect_training.errors import InvalidInput
from prefect_training.sagemaker.aws import Json
from prefect_training.sagemaker.limits import definitions, ranges_of
from prefect_training.tuning.space import Categorical, Float, Integer, Range

_MOST_VALUES = 30


def combinations(space: Mapping[str, Range]) -> float:
    return math.prod(values.count or math.inf for values in space.values())


def parameter_ranges(space: Mapping[str, Range], *, grid: bool) -> Json:
    ranges: dict[str, list[Json]] = {}
    for name, values in space.items():
        if isinstance(values, Categorical) or (grid and isinstance(values, Integer)):
            if values.count > _MOST_VALUES:
                raise InvalidInput(
                    f"space.{name} has {values.count} values, and SageMaker takes at most "
                    f"{_MOST_VALUES}. List fewer, or search a range with another strategy than grid."
                )
            kind, entry = "Categorical", {"Values": [json.dumps(value) for value in values.values]}
            ranges.setdefault(f"{kind}ParameterRanges", []).append({"Name": name, **entry})
        else:
            kind = "Integer" if isinstance(values, Integer) else "Continuous"
            bounds = {"MinValue": str(values.low), "MaxValue": str(values.high)}
            scaling = {"ScalingType": "Logarithmic" if values.log else "Linear"}
            ranges.setdefault(f"{kind}ParameterRanges", []).append({"Name": name, **bounds, **scaling})
    return ranges


def space_of(job: Json) -> dict[str, Range]:
    space: dict[str, Range] = {}
    for definition in definitions(job) or [{}]:
        for kind, entries in ranges_of(job, definition).items():
            for entry in entries:
                # What we could not have asked for, such as a range of one value, is left out of the plots.
                with suppress(KeyError, ValueError):
                    space[entry["Name"]] = _range(kind, entry)
    return space


def _range(kind: str, entry: Json) -> Range:
    if "Values" in entry:
        return Categorical(values=tuple(map(_decoded, entry["Values"])))
    low, high, log = (
        float(entry["MinValue"]),
        float(entry["MaxValue"]),
        entry.get("ScalingType") == "Logarithmic",
    )
    if kind.startswith("Integer"):
        return Integer(low=int(low), high=int(high), log=log)
    return Float(low=low, high=high, log=log)


def parameter_value(text: str, values: Range | None) -> JsonValue:
    value = _decoded(text)
    if isinstance(values, Categorical):
        listed = {json.dumps(choice) for choice in values.values}
        # The service may hand a value back with a second layer of quotes.
        return _decoded(value) if isinstance(value, str) and json.dumps(value) not in listed else value
    if values and isinstance(value, int | float):
        return round(value) if isinstance(values, Integer) else float(value)
    return value


def _decoded(text: str) -> JsonValue:
    """As the toolkit reads it: JSON if it can be, else the text itself."""
    try:
        value: JsonValue = json.loads(text, parse_constant=_not_json)
    except ValueError:
        return text
    return value


def _not_json(word: str) -> NoReturn:
    raise ValueError(word)
