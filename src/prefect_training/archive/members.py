"""What the tar and zip readers have in common."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from prefect_training.errors import InvalidInput

FILE, FOLDER, SYMLINK, HARD_LINK, SPECIAL = "file", "folder", "symlink", "hard link", "special"
CHUNK = 1 << 20
NANOSECONDS = 10**9
# How the first release read a zip's names.
UTF8_OR_CP437 = "utf-8, or else cp437"
BUFFERS = threading.local()


class BadArchive(InvalidInput):
    """The file is not an archive, is damaged, or holds something that is unsafe to unpack.

    The message starts with the archive's name, which is how the one at fault is known among several.
    """


class CutShort(BadArchive):
    """The archive's end is missing."""


class NeedsOption(BadArchive):
    """The archive may be sound: an option would let it be unpacked."""


class Member(NamedTuple):
    """A file, folder or link as an archive lists it."""

    path: str
    kind: str
    size: int
    mode: int
    mtime_ns: int
    link: str
    offset: int
    # What the reader needs to copy the content: a zip's method and CRC, or a tar's sparse map.
    detail: Any = None


class Reader(Protocol):
    """An open archive of any format."""

    name: str
    size: int
    # If false, members can be listed once, and each must be loaded or copied before the next is asked for.
    seekable: bool

    def members(self) -> Iterator[Member]: ...

    def load(self, member: Member) -> Member:
        """Return the member in a form that any thread can copy later."""

    def copy(self, member: Member, output: int) -> None: ...

    def position(self, member: Member) -> int:
        """How far into the archive's own bytes the member just listed lies."""


def cut_short(name: str, where: str) -> BadArchive:
    return CutShort(f"{name} is cut short: {where}. Download or copy it again.")


def damaged(name: str, how: str) -> BadArchive:
    return BadArchive(f"{name} is damaged: {how}. Download or copy it again.")


def missing_library(name: str, feature: str, package: str) -> InvalidInput:
    return InvalidInput(f"{name} uses {feature}, which this Python cannot read. Run `pip install {package}`.")


def read_reusing_memory(fd: int, size: int, offset: int) -> memoryview:
    """Read up to two chunks into this thread's buffer, which the next call overwrites."""
    try:
        buffer: memoryview = BUFFERS.view
    except AttributeError:
        buffer = BUFFERS.view = memoryview(bytearray(2 * CHUNK))
    return buffer[: os.preadv(fd, [buffer[:size]], offset)]


def write_all(output: int, data: bytes | memoryview) -> None:
    written = os.write(output, data)
    while written < len(data):
        written += os.write(output, data[written:])
