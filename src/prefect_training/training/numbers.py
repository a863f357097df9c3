"""A number as scripts print one. Runs inside jobs, on Python 3.9's standard library.

SageMaker reads logs with these patterns too, so Java must understand them, in at most 500 characters.
"""

from __future__ import annotations

import re

NUMBER = r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?)(?![A-Za-z_]))"
# '0.5', tensor(0.5), np.float32(0.5), tensor([0.5])
_WRAPPING = r"""["']?(?:(?:(?:np|numpy)\.float\d+|[Tt]ensor|[Aa]rray)\((?:\[(?=[^,\]]{1,40}\]))?)?"""
# What follows part of a number: 1,234 or 0,5 or 3/10 or 12:30 or a date; 1..5 or 1.5e- or 1.2k.
_NO_REST = r"(?!\d|[.,/:_x-]\d|[eE](?![A-Za-z])|\.\.\d|\.?\u2026|[kKMGB]\b)"
VALUE = rf"{_WRAPPING}({NUMBER}){_NO_REST}"

_VALUE = re.compile(rf"\s*{VALUE}")


def number_in(text: str) -> str | None:
    """The number that a cell or a captured text consists of, without its wrapping."""
    match = _VALUE.match(text)
    return match[1] if match and not text[match.end() : match.end() + 1].isalpha() else None
