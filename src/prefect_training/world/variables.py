"""Reads environment variables, with errors that name them. An empty variable counts as unset."""

from __future__ import annotations

from collections.abc import Mapping

from prefect_training.world.model import WorldError


class Variables:
    """An environment to read from."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env

    def get(self, name: str) -> str:
        return self._env.get(name, "").strip()

    def first(self, *names: str) -> str | None:
        """The first of these names that is set."""
        return next((name for name in names if self.get(name)), None)

    def require(self, *names: str, because: str) -> str:
        if name := self.first(*names):
            return name
        raise WorldError(
            f"{' or '.join(names)} is not set, though {because} is. "
            f"Set both, or unset {because} if it is left over from another job."
        )

    def number(self, name: str, least: int = 0) -> int:
        text = self.get(name)
        if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) >= least):
            raise self.error(name, f"it must be a whole number, {least} or more")
        return int(text)

    def index(self, name: str, count: int, source: str) -> int:
        """A number that counts from 0 among `count`, which the variable `source` gave."""
        if (value := self.number(name)) >= count:
            raise self.error(name, f"it must be below {count}, as {source} is {self.get(source)!r}")
        return value

    def part(self, name: str, whole: int, source: str) -> int:
        """A count that cannot exceed `whole`, which the variable `source` gave."""
        if (value := self.number(name, least=1)) > whole:
            raise self.error(name, f"it cannot exceed {source}, which is {whole}")
        return value

    def port(self, name: str) -> int:
        if (value := self.number(name, least=1)) > 65535:
            raise self.error(name, "the last port is 65535")
        return value

    def error(self, name: str, problem: str) -> WorldError:
        value = self.get(name)
        shown = value if len(value) <= 200 else f"{value[:200]}..."
        return WorldError(f"{name} is {shown!r}, but {problem}. Correct it or unset it.")
