"""Durations and memory sizes, as people type them."""

import math
import re
from datetime import timedelta
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer, TypeAdapter, WithJsonSchema

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
_MEGABYTES = {"k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}


def parse_duration(value: object) -> timedelta:
    """Read `90s`, `1h30m`, `11:00:00`, `2-12:00:00` or ISO 8601. A bare number is refused: Slurm would
    take it as minutes and Python as seconds."""
    text = str(value).strip().lower()
    try:
        if isinstance(value, timedelta):
            duration = value
        elif re.fullmatch(f"(?:{_PART})+", text):
            parts = re.findall(_PART, text)
            duration = timedelta(seconds=sum(float(count) * _SECONDS[unit[0]] for count, unit in parts))
        elif clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]?\d):([0-5]?\d)", text):
            counts = map(int, clock.groups("0"))
            duration = timedelta(seconds=sum(n * s for n, s in zip(counts, _SECONDS.values(), strict=True)))
        elif re.fullmatch(r"p[\dt][\d.wdthms]+", text):
            duration = TypeAdapter(timedelta).validate_python(text.upper())
        else:
            raise ValueError(
                f"{value!r} is not a duration with a unit; write it like 90s, 30m, 2h or 11:00:00"
            )
    except OverflowError:
        raise ValueError(f"{value!r} is too long a time") from None
    if duration <= timedelta(0):
        raise ValueError("a duration must be longer than zero")
    return duration


def format_duration(duration: timedelta) -> str:
    """Write `1h30m`. Identities hash this text, so its form is fixed."""
    minutes, seconds = divmod(duration.total_seconds(), 60)
    hours, minutes = divmod(int(minutes), 60)
    exact_seconds = f"{seconds:.6f}".rstrip("0").rstrip(".")
    parts = (f"{hours}h", f"{minutes}m", f"{exact_seconds}s")
    return "".join(part for part in parts if part[:-1] != "0") or "0s"


def format_seconds(seconds: float) -> str:
    return format_duration(timedelta(seconds=round(seconds)))


def megabytes(memory: object) -> int:
    """Read `32G`, `512 MB` or `1.5GiB`. Units are powers of 1024, as in Slurm."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*([kmgt])(?:i?b)?", str(memory).strip().lower())
    if not match:
        raise ValueError(f"{memory!r} is not a size with a unit; write it like 512M or 32G")
    return math.ceil(float(match[1]) * _MEGABYTES[match[2]])


def format_memory(size_in_megabytes: int) -> str:
    gigabytes, rest = divmod(size_in_megabytes, 1024)
    return f"{size_in_megabytes}M" if rest else f"{gigabytes}G"


Duration = Annotated[
    timedelta,
    BeforeValidator(parse_duration),
    PlainSerializer(format_duration, when_used="json"),
    WithJsonSchema({"type": "string", "examples": ["2h", "11:00:00"]}),
]
Memory = Annotated[str, BeforeValidator(lambda memory: format_memory(megabytes(memory)))]
