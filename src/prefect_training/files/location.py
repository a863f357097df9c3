"""Locations that remember how they were written, so that a checkout's own path decides nothing."""

import os


class Resolved(str):
    """Where data lies that someone named by the relative path `written`."""

    written: str


def relative_path_of(location: str | os.PathLike[str]) -> str:
    """The relative path that was written for this location. Empty for one that means the same everywhere."""
    text = os.fspath(location)
    if isinstance(text, Resolved):
        return text.written
    return "" if not text or "://" in text or text.startswith(("/", "~")) else os.path.normpath(text)


def resolved(location: str | os.PathLike[str], given: str | os.PathLike[str]) -> str:
    """`location`, as what became of `given`."""
    if not (written := relative_path_of(given)):
        return os.fspath(location)
    found = Resolved(os.fspath(location))
    found.written = written
    return found
