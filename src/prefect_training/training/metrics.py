"""Numbers that a script prints."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*(?:[eE][-+]?[0-9]+)?|\.[0-9]+(?:[eE][-+]?[0-9]+)?|[Nn]a[Nn]|[Ii]nf)"


def check_pattern(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression ({error})") from None
    if not groups:
        raise ValueError(f"{pattern!r} captures nothing; put the number in parentheses, as in 'loss=(\\S+)'")
    return pattern


def default_pattern(name: str) -> str:
    """Matches `name=0.5`, `name: 0.5` and `"name": 0.5`, but not `val_name=0.5`."""
    return rf"""(?:^|[^\w/.-]){re.escape(name)}["']?\s*[=:]\s*({NUMBER})"""


class Metrics:
    """Collects every value of each metric, in the order printed. The last one counts."""

    def __init__(self, patterns: Mapping[str, str]) -> None:
        self._patterns = {name: re.compile(pattern) for name, pattern in patterns.items()}
        self.history: dict[str, list[float]] = {name: [] for name in patterns}

    def read(self, lines: Iterable[str]) -> None:
        for line in lines:
            for name, pattern in self._patterns.items():
                for match in pattern.finditer(line):
                    # A loose pattern such as (\S+) also takes the punctuation that follows.
                    with suppress(ValueError):
                        self.history[name].append(float((match[1] or "").rstrip(",;.)]}%")))
