"""What an archive may not do: reach outside its folder, expand without bound or fill the disk."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from prefect_training.archive.members import BadArchive, NeedsOption
from prefect_training.archive.progress import readable
from prefect_training.errors import TrainingError

ALWAYS_ALLOWED = 1 << 30
MOST_LINK_HOPS = 40


class NoSpace(TrainingError):
    """The destination's disk or quota is too small."""


class Limits(NamedTuple):
    """The most that one call unpacks. `max_ratio` applies once an archive has expanded to 1 GiB."""

    max_members: int = 2_000_000
    max_bytes: int = 2 * 10**12
    max_ratio: float = 200

    def check(self, name: str, members: int, size: int) -> None:
        if members > self.max_members:
            raise over_limit(name, f"holds more than {self.max_members:,} members", "max_members")
        if size > self.max_bytes:
            raise over_limit(name, f"unpacks to more than {readable(self.max_bytes)}", "max_bytes")

    def check_expansion(self, name: str, size: int, packed: int) -> None:
        if size > ALWAYS_ALLOWED and size > packed * self.max_ratio:
            what = f"expands over {self.max_ratio:g} times, from {readable(packed)} to {readable(size)}"
            raise over_limit(name, what, "max_ratio")


def over_limit(name: str, what: str, limit: str) -> BadArchive:
    flag = limit.replace("_", "-")
    return NeedsOption(f"{name} {what}, which is over the limit. If you trust it, raise {limit} (--{flag}).")


def unsafe(name: str, what: str) -> BadArchive:
    return BadArchive(f"{name} is unsafe to unpack: {what}. Pack it again without that member.")


def inside_path(name: str, path: str) -> str:
    """The path in its plain relative form; empty for the root. A leading slash is dropped, as tar does."""
    framed = f"/{path}/"
    if "/." not in framed and "//" not in framed and "\0" not in path:
        return path
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if ".." in parts or "\0" in path:
        raise unsafe(name, f"{path!r} would be written outside the destination")
    return "/".join(parts)


def leads_outside(path: str, links: Mapping[str, str]) -> bool:
    """Follow a symbolic link as the system would, through the archive's other links."""
    here: list[str] = []
    ahead = path.split("/")[::-1]
    hops = 0
    while ahead and hops <= MOST_LINK_HOPS:
        part = ahead.pop()
        if part == "..":
            if not here:
                return True
            here.pop()
        elif part not in ("", "."):
            target = links.get("/".join([*here, part]))
            if target is None:
                here.append(part)
            elif target.startswith("/"):
                return True
            else:
                hops += 1
                ahead += target.split("/")[::-1]
    return False


class Room:
    """The space that a folder's disk had when the work began, plus what an earlier run already wrote."""

    def __init__(self, folder: str, shown: str, held_bytes: int = 0, held_files: int = 0) -> None:
        disk = os.statvfs(folder)
        self.shown = shown
        # Some network file systems report zeros for what they do not count.
        self.bytes = disk.f_bavail * disk.f_frsize + held_bytes if disk.f_blocks else float("inf")
        self.files = disk.f_favail + held_files if disk.f_files else float("inf")

    def check(self, name: str, size: int, files: int = 1) -> None:
        if size > self.bytes:
            needs = f"{readable(size)} of space, and {self.shown} has {readable(self.bytes)} free"
            missing = readable(size - self.bytes)
        elif files > self.files:
            needs = f"{files:,} inodes, and {self.shown} has {self.files:,} free"
            missing = f"{files - self.files:,}"
        else:
            return
        raise NoSpace(
            f"{name} needs at least {needs}. Free at least {missing} more, or choose another destination."
        )
