"""Hyperparameters and folders, handed to a script exactly as SageMaker's training toolkit hands them."""

import json
from collections.abc import Mapping

from pydantic import JsonValue


def _argument(value: JsonValue) -> str:
    if isinstance(value, dict):
        return ",".join(f"{key}={item}" for key, item in sorted(value.items()))
    return "" if value is None else str(value)


def _variable(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def arguments(hyperparameters: Mapping[str, JsonValue]) -> list[str]:
    return [
        word
        for name, value in sorted(hyperparameters.items())
        for word in (f"--{name}" if len(name) > 1 else f"-{name}", _argument(value))
    ]


def environment(
    hyperparameters: Mapping[str, JsonValue], channels: Mapping[str, str], model_dir: str, output_dir: str
) -> dict[str, str]:
    values = {
        "hps": dict(hyperparameters),
        "user_args": arguments(hyperparameters),
        "channels": sorted(channels),
        "model_dir": model_dir,
        "output_dir": output_dir,
        "output_data_dir": output_dir,
        **{f"hp_{name}": value for name, value in hyperparameters.items()},
        **{f"channel_{name}": location for name, location in channels.items()},
    }
    return {f"SM_{name.upper()}": _variable(value) for name, value in values.items()}
