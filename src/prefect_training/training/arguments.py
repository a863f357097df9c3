"""The ways in which scripts take their parameters. Runs inside jobs, on Python 3.9's standard library."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

# By the word for each in `arg_style`.
STYLES: dict[str, Style] = {}


class Style:
    """`none`: parameters reach the script only through placeholders. The other styles build on it."""

    # The parameter names that this style can pass, and the same in words.
    names = r"[A-Za-z_][\w./-]*"
    names_in_words = "letters, digits, '_', '-', '.' and '/'"

    def __init_subclass__(cls, word: str) -> None:
        STYLES[word] = cls()

    def arguments(self, params: Mapping[str, Any]) -> list[str]:
        return [word for name, value in params.items() for word in self.words(name, value)]

    def words(self, name: str, value: Any) -> list[str]:
        return []

    def text(self, value: Any) -> str:
        """A value as one word."""
        if isinstance(value, (list, dict)):
            return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
        if isinstance(value, float) and value < 0:
            # argparse takes -5e-05 for an option, but -0.00005 for a number.
            plain = format(Decimal(repr(value)), "f")
            return plain if "." in plain else f"{plain}.0"
        return str(value)

    def assignment(self, name: str, value: Any) -> str:
        """A word such as `out={model_dir}` that the user wrote, once its value is known."""
        return f"{name}={self.text(value)}"


class Toolkit(Style, word="sagemaker"):
    """As AWS's training toolkit passes them."""

    names = r"[A-Za-z_][\w.-]*"
    names_in_words = "letters, digits, '_', '-' and '.'"

    def arguments(self, params: Mapping[str, Any]) -> list[str]:
        return super().arguments(dict(sorted(params.items())))

    def words(self, name: str, value: Any) -> list[str]:
        if isinstance(value, dict):
            value = ",".join(f"{key}={item}" for key, item in sorted(value.items()))
        elif value is None or isinstance(value, list):
            value = "" if value is None else str(value)
        return [f"--{name}" if len(name) > 1 else f"-{name}", self.text(value)]


class Flags(Style, word="flags"):
    """For argparse and its kin: a switch is there or not, and a list is several words."""

    names = rf"-{{0,2}}{Style.names}"

    def words(self, name: str, value: Any) -> list[str]:
        if value is None or isinstance(value, bool):
            return [_option(name)] if value else []
        if isinstance(value, str) and value.startswith("-"):
            return [self.assignment(_option(name), value)]
        return [_option(name), *map(self.text, value if isinstance(value, list) else [value])]


class Equals(Style, word="equals"):
    """For parsers that want a value for everything, such as transformers', absl's and Fire."""

    names = Flags.names

    def words(self, name: str, value: Any) -> list[str]:
        return [self.assignment(_option(name), value)]


class Hydra(Style, word="hydra"):
    """Hydra's overrides."""

    names = r"(?:\+\+?|~)?[A-Za-z_][\w./@-]*"
    names_in_words = "letters, digits, '_', '-', '.', '/' and '@', after an optional '+', '++' or '~'"

    def words(self, name: str, value: Any) -> list[str]:
        return [name if name.startswith("~") and value is None else self.assignment(name, value)]

    def text(self, value: Any) -> str:
        return value if isinstance(value, str) else self._element(value)

    def assignment(self, name: str, value: Any) -> str:
        return f"{name}={self.text(value) if name.startswith('-') else self._element(value)}"

    def _element(self, value: Any) -> str:
        if isinstance(value, list):
            return f"[{','.join(map(self._element, value))}]"
        if isinstance(value, dict):
            keys = (re.sub(r"[\\()\[\]{}:=, \t]", r"\\\g<0>", key) for key in value)
            return "{" + ",".join(f"{k}:{self._element(v)}" for k, v in zip(keys, value.values())) + "}"
        if not isinstance(value, str):
            return json.dumps(value)
        if re.fullmatch(r"(?!(true|false|null|inf|nan)$)[a-z_/][\w./-]*", value, re.ASCII | re.IGNORECASE):
            return value
        # A backslash is an escape only before a quote, the closing one included.
        escaped = re.sub(r"(?<!\\)(\\+)(?='|\Z)", r"\1\1", value).replace("'", r"\'")
        return f"'{escaped}'"


def _option(name: str) -> str:
    return name if name.startswith("-") else f"--{name}"


STYLES["none"] = Style()
