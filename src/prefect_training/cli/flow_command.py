"""A flow as a command. Its parameters become the flags, and their form fields the help."""

import inspect
import logging
import secrets
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from contextvars import ContextVar
from importlib import import_module
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from cyclopts import Parameter
from prefect import Flow
from prefect.context import FlowRunContext
from pydantic.fields import FieldInfo

from prefect_training.cli.temporary_server import needs_temporary_server, read_compute, temporary_server
from prefect_training.tasks.console import quiet_console
from prefect_training.tasks.runs import current_run

Arguments = dict[str, Any]
# For a parameter that no single flag can hold. It takes the flow's arguments so far, then flags of its own,
# and returns the arguments that those make.
Translator = Callable[..., Arguments]

# Letters that spell no word, and that no YAML or JSON reader takes for a number.
_KEY_LETTERS = "bcdfghjkmnpqrstvwxz"
# Parameters that take a block, which a command names.
_BLOCKS = {
    "compute": "A saved block, as slurm-cluster/NAME or sagemaker/NAME. This machine if unset.",
    "overflow": "A second saved block. Trials that have waited overflow_after move to it.",
}
_rehearsing = ContextVar("rehearsing", default=False)


class _Rehearsed(Exception):
    """The flow has found no fault, and was about to begin."""


def end_rehearsal() -> None:
    """A flow calls this after its checks and before its first task."""
    if _rehearsing.get():
        raise _Rehearsed


def flow_command(
    flow: Flow[..., Any],
    *translators: Translator,
    without: Collection[str] = (),
    preload: Sequence[str] = (),
    start: Callable[..., object] | None = None,
) -> Callable[..., None]:
    """For a flow that has `compute`, `key` and `dry_run`. Parameters in `without` get no flag.

    `preload` names slow modules of ours, to import while a temporary server starts. `start` is called in
    place of the flow.
    """
    own = {name: flag for name, flag in _flags_of(flow).items() if name not in without}
    translated = {
        translator: [*inspect.signature(translator).parameters.values()][1:] for translator in translators
    }
    others = {flag.name: flag for flags in translated.values() for flag in flags}
    signature = inspect.Signature(sorted((own | others).values(), key=lambda flag: flag.kind))

    def command(*words: str, **flags: Any) -> None:
        given = signature.bind(*words, **flags)
        given.apply_defaults()
        arguments = {name: given.arguments[name] for name in own if name not in others}
        for translator, taken in translated.items():
            values = {
                flag.name: given.arguments[flag.name] for flag in taken if flag.kind is flag.KEYWORD_ONLY
            }
            arguments |= translator(arguments, *(words if len(values) < len(taken) else ()), **values)
        _run(flow, arguments, preload, start or flow)

    command.__signature__ = signature  # type: ignore[attr-defined]
    command.__annotations__ = {name: flag.annotation for name, flag in signature.parameters.items()}
    command.__doc__ = flow.description
    return command


def _flags_of(flow: Flow[..., Any]) -> dict[str, inspect.Parameter]:
    types, flags = get_type_hints(flow.fn) | dict.fromkeys(_BLOCKS, str | None), {}
    for name, parameter in inspect.signature(flow.fn).parameters.items():
        if _can_be_typed(types[name]):
            typed = Annotated[types[name], Parameter(help=_BLOCKS.get(name) or _help(parameter))]  # type: ignore[valid-type]
            flags[name] = parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=typed)
    return flags


def _can_be_typed(kind: object) -> bool:
    if get_origin(kind) in (Union, UnionType, list):
        return all(map(_can_be_typed, get_args(kind)))
    return kind in (str, int, float, bool, NoneType) or get_origin(kind) is Literal


def _help(parameter: inspect.Parameter) -> str:
    for field in get_args(parameter.annotation):
        if isinstance(field, FieldInfo) and isinstance(field.json_schema_extra, dict):
            return f"{field.json_schema_extra['title']}. {field.description or ''}".strip()
    return ""


def _run(
    flow: Flow[..., Any], arguments: Arguments, preload: Sequence[str], start: Callable[..., object]
) -> None:
    offline = {"compute": read_compute(arguments["compute"])}
    if arguments.get("overflow"):
        offline["overflow"] = read_compute(arguments["overflow"], "overflow")
    if arguments["dry_run"]:
        flow.fn(**arguments | offline)
        return
    if arguments["key"] is None and not FlowRunContext.get():
        arguments["key"] = "".join(secrets.choice(_KEY_LETTERS) for _ in range(8))
    arguments["key"] = current_run(arguments["key"]).scope
    _rehearse(lambda: flow.fn(**arguments | offline))
    if needs_temporary_server():
        print("Starting a temporary Prefect server, as PREFECT_API_URL is not set.", file=sys.stderr)
    with (
        quiet_console(),
        temporary_server(lambda: [import_module(f"prefect_training.{name}") for name in preload]),
    ):
        start(**arguments)


def _rehearse(flow_code: Callable[[], object]) -> None:
    """Run the flow's own checks, so that nobody waits for a server to learn of a typing mistake."""
    token, disabled = _rehearsing.set(True), logging.root.manager.disable
    # The real run says it all again.
    logging.disable()
    try:
        with suppress(_Rehearsed):
            flow_code()
    finally:
        logging.disable(disabled)
        _rehearsing.reset(token)
