"""Hyperparameters and folders, handed to a script as SageMaker's training toolkit hands them.

Runs inside jobs, on Python 3.9's standard library.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from prefect_training.training.arguments import STYLES


def arguments(hyperparameters: Mapping[str, Any]) -> list[str]:
    return STYLES["sagemaker"].arguments(hyperparameters)


def _variable(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def environment(
    hyperparameters: Mapping[str, Any], channels: Mapping[str, str], model_dir: str, output_dir: str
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
