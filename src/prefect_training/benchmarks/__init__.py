"""Read, judge and plot benchmark results.

Names load on first use: `measure` runs inside jobs, where there is no pandas.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prefect_training.benchmarks.measurement import Measurement
    from prefect_training.benchmarks.reading import BenchmarkWarning, read
    from prefect_training.benchmarks.summary import write_report
    from prefect_training.benchmarks.verdict import BenchmarkRegression, Verdict, judge

__all__ = [
    "BenchmarkRegression",
    "BenchmarkWarning",
    "Measurement",
    "Verdict",
    "judge",
    "read",
    "write_report",
]

_MODULES = {
    "BenchmarkRegression": "verdict",
    "BenchmarkWarning": "reading",
    "Measurement": "measurement",
    "Verdict": "verdict",
    "judge": "verdict",
    "read": "reading",
    "write_report": "summary",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
