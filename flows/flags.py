"""Flags that several flows' commands share, for parameters that no single flag can hold."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

from cyclopts import Parameter
from pydantic import JsonValue

from prefect_training.cli.flow_command import Arguments, Translator
from prefect_training.errors import InvalidInput
from prefect_training.flows.configs import read_config
from prefect_training.flows.inputs import LAST_ZERO, parse_data
from prefect_training.jobs.config import validated
from prefect_training.jobs.resources import Resources
from prefect_training.training.description import Training

Nodes = Annotated[int | None, Parameter(help="How many machines.")]
Gpus = Annotated[float | None, Parameter(help="GPUs on each node, or a share of one such as 0.25.")]
Ranks = Annotated[int | None, Parameter(help="Ranks on each node. One for each GPU if unset, else one.")]
Cpus = Annotated[int | None, Parameter(help="Cores on each node.")]
Memory = Annotated[str | None, Parameter(help="On each node, such as 32G.")]
TimeLimit = Annotated[str | None, Parameter(help="Such as 2h or 11:00:00.")]
Settings = Annotated[
    list[str] | None,
    Parameter(name="--set", negative=(), help="A hyperparameter, as NAME=VALUE. May be repeated."),
]
Channels = Annotated[
    list[str] | None,
    Parameter(
        negative=(), help="A folder, file, archive or URI. Repeat it as NAME=LOCATION for several channels."
    ),
]


def data_flags(training_of: Callable[[Arguments], Training]) -> Translator:
    def translate(arguments: Arguments, *, data: Channels = None) -> Arguments:
        return {"data": parse_data(data, training_of(arguments)) if data else None}

    return translate


def training_flags(
    arguments: Arguments,
    *,
    nodes: Nodes = None,
    gpus: Gpus = None,
    processes_per_node: Ranks = None,
    time_limit: TimeLimit = None,
    settings: Settings = None,
) -> Arguments:
    layout = {
        "nodes": nodes,
        "gpus": gpus,
        "processes_per_node": processes_per_node,
        "time_limit": time_limit,
    }
    return {
        "resources": validated(Resources, layout, "The command line"),
        "hyperparameters": parse_settings(settings, arguments["config"]),
    }


def parse_setting(setting: str, known: dict[str, JsonValue] | None = None) -> tuple[str, JsonValue]:
    """`known` are the config's own hyperparameters."""
    name, equals, text = setting.partition("=")
    if not equals:
        raise InvalidInput(f"--set {setting} has no value. Write it as NAME=VALUE, such as lr=0.01.")
    # As a number, 12.10 would lose its zero. If the config does not say, it is a version, but not 0.10.
    if LAST_ZERO.fullmatch(text):
        own = (known or {}).get(name.strip())
        if isinstance(own, str) or (own is None and float(text) >= 1):
            return name.strip(), text
    with suppress(ValueError):
        # Numbers stay numbers in $SM_HPS; all else reaches the script as it was typed.
        if type(number := json.loads(text)) in (int, float):
            return name.strip(), number
    return name.strip(), text


def parse_settings(settings: list[str] | None, config: str | None) -> dict[str, JsonValue]:
    fields = read_config(config) if config and settings else {}
    training = fields["training"] if isinstance(fields.get("training"), dict) else fields
    # Not validated yet: a command may name a parameter that only --set gives.
    known = training.get("hyperparameters")
    return dict(
        parse_setting(setting, known if isinstance(known, dict) else None) for setting in settings or ()
    )
