"""Units as the tools print them, and which way is better."""

import math
import re
import unicodedata
from functools import lru_cache

BYTES = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
BINARY_BYTES = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}
BYTES_PER_SECOND = {
    **{f"{name}/s": size for name, size in (BYTES | BINARY_BYTES).items()},
    "Mbit/s": 10**6 / 8,
    "Gbit/s": 10**9 / 8,
}

_SPELLINGS = {name.lower(): name for name in (*SECONDS, *BYTES_PER_SECOND)}
_SPELLINGS |= {"µs": "us", "μs": "us", "usec": "us", "nsec": "ns", "msec": "ms", "sec": "s", "seconds": "s"}
_BITS = {"Mb/s": "Mbit/s", "Gb/s": "Gbit/s", "Mbps": "Mbit/s", "Gbps": "Gbit/s"}
_SIZES = {name.lower(): size for name, size in (BYTES | BINARY_BYTES).items()}


def spelled(unit: str) -> str:
    """One spelling for each unit. Only a small b after a capital prefix means bits."""
    unit = re.sub(r"(?i)\s*/\s*s(ec)?$", "/s", unit.strip())
    if (narrow := unicodedata.normalize("NFKC", unit)).lower() in _SPELLINGS or narrow in _BITS:
        unit = narrow
    return _BITS.get(unit) or _SPELLINGS.get(unit.lower(), unit)


def direction(unit: str, metric: str) -> int:
    """1 where higher is better, -1 where lower is, 0 where neither the unit nor the metric says."""
    if unit.endswith("/s"):
        return 1
    if unit in SECONDS or re.search(r"(?i)latency|time", metric):
        return -1
    return 1 if re.search(r"(?i)bandwidth|throughput|flops", f"{metric} {unit}") else 0


def conversion(old: str, new: str) -> float:
    """What to multiply a value in `old` by to have it in `new`; NaN if they measure different things."""
    for family in (SECONDS, BYTES_PER_SECOND):
        if old in family and new in family:
            return family[old] / family[new]
    return 1.0 if old == new else math.nan


def readable(unit: str, typical: float) -> tuple[str, float]:
    """A unit to plot in, and the factor that leads to it: 25,000,000 ns reads better as 25 ms."""
    if unit not in SECONDS or typical < 1e4:
        return unit, 1.0
    larger = [name for name in SECONDS if typical * conversion(unit, name) >= 1][-1]
    return larger, conversion(unit, larger)


def axis_label(quantity: str, unit: str) -> str:
    return quantity[:1].upper() + quantity[1:] + (f" ({unit})" if unit else "")


@lru_cache(maxsize=256)
def parse_size(text: str) -> int | None:
    """The bytes in `1gib`, `1.5 MB` or `4096`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]i?b|b)?", text.strip().lower())
    return round(float(match[1]) * _SIZES[match[2] or "b"]) if match else None


def size_label(size: int) -> str:
    exact = [(scale, name) for name, scale in (BYTES | BINARY_BYTES).items() if size % scale == 0]
    scale, name = max(exact) if size else (1, "B")
    return f"{size // scale} {name}"


def number_label(value: float, digits: int = 3) -> str:
    """At least `digits` significant digits, with an exponent only for extremes."""
    if not 1e-4 <= abs(value) < 1e12:
        return f"{value:.{digits}g}"
    return f"{value:.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"
