"""The record that says an unpacking finished, and what it left."""

from __future__ import annotations

import json
import os
import stat
from typing import Any, NamedTuple

from prefect_training.errors import InvalidInput

FORMAT = 1
FILE, SHARED_FILE, FOLDER, SYMLINK = "f", "h", "d", "l"


# The kind, size and mtime in nanoseconds, as the file system reports them, by relative path.
Entries = dict[str, tuple[str, int, int]]


class Receipt(NamedTuple):
    """The archives that a folder came from, and the entries that they left."""

    archives: list[Any]
    verified: list[str]
    entries: Entries


Record = Receipt  # Its released name.


def read_record(path: str) -> Receipt | None:
    try:
        with open(path, "rb") as file:
            saved = json.load(file)
        if saved["format"] <= FORMAT:
            return Receipt(saved["archives"], saved["verified"], saved["entries"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None
    raise InvalidInput(
        f"{path} was written by a newer prefect-training. Upgrade, or use another destination."
    )


def write_record(path: str, record: Receipt) -> None:
    with open(f"{path}.new", "w") as file:
        file.write(json.dumps({"format": FORMAT, **record._asdict()}, separators=(",", ":")))
    os.replace(f"{path}.new", path)


def totals(entries: Entries) -> tuple[int, int]:
    """How many files, and how many bytes."""
    sizes = [size for kind, size, _ in entries.values() if kind != FOLDER]
    return len(sizes), sum(sizes)


def scan(root: str) -> Entries:
    entries: Entries = {}
    folders = [""]
    while folders:
        prefix = folders.pop()
        fd = os.open(os.path.join(root, prefix), os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in os.listdir(fd):
                found = os.lstat(name, dir_fd=fd)
                if stat.S_ISREG(found.st_mode):
                    kind = FILE if found.st_nlink == 1 else SHARED_FILE
                elif stat.S_ISDIR(found.st_mode):
                    kind = FOLDER
                    folders.append(f"{prefix}{name}/")
                else:
                    kind = SYMLINK
                entries[prefix + name] = kind, 0 if kind == FOLDER else found.st_size, found.st_mtime_ns
        finally:
            os.close(fd)
    return entries


def is_as_recorded(found: os.stat_result, entry: tuple[str, int, int]) -> bool:
    kind, size, mtime_ns = entry
    if kind == FOLDER:
        return stat.S_ISDIR(found.st_mode)
    is_kind = stat.S_ISLNK if kind == SYMLINK else stat.S_ISREG
    return found.st_size == size and found.st_mtime_ns == mtime_ns and is_kind(found.st_mode)


def find_damage(root: str, entries: Entries) -> set[str]:
    """The paths that are gone or changed, with everything below a folder that is."""
    if not os.path.isdir(root):
        return set(entries)
    damage: set[str] = set()
    fd = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for path, entry in entries.items():  # A folder is listed before what it holds.
            try:
                orphan = damage and path.rpartition("/")[0] in damage
                if orphan or not is_as_recorded(os.lstat(path, dir_fd=fd), entry):
                    damage.add(path)
            except FileNotFoundError:
                damage.add(path)
    finally:
        os.close(fd)
    return damage
